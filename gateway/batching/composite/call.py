"""What composite calls have in common, whichever API carries them."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from gateway.batching import raw_json
from gateway.batching.base import (
    SHORT_TOKENS,
    Batcher,
    BatchInput,
    Demux,
    Json,
    MergedCall,
    Part,
    SplitError,
)
from gateway.batching.composite import budget, prompt
from gateway.batching.composite.answers import Expected, read_answers
from gateway.batching.composite.nesting import fits, nest
from gateway.batching.composite.prompt import Shape
from gateway.batching.items import estimate_tokens, is_text_part, output_limit, read_items
from gateway.batching.usage import count_tokens, share_usage
from gateway.config.profiles import Profile

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_ABOUT_SCHEMAS = re.compile(
    rb"schema|response.?format|output.?(?:config|format)|structured.?output|grammar|guided",
    re.IGNORECASE,
)
# Self-hosted servers report a schema that they cannot compile as their own failure.
_REFUSAL_STATUSES = (400, 422, 500, 501)
_REPLY_FRAME_BYTES = 512


class Roster(NamedTuple):
    """The members of one call, as those who read its reply need to know them."""

    expected: Expected
    # By these the call's input tokens are shared out.
    input_weights: list[int]
    wants_usage: list[bool]

    def share(self, usage: Any, answer_chars: Mapping[int, int]) -> dict[int, Any]:
        """Shares for the members who were answered. The others pay for their own second call."""
        inputs = [self.input_weights[member] for member in answer_chars]
        outputs = [chars + budget.ITEM_FRAMING_TOKENS for chars in answer_chars.values()]
        return dict(zip(answer_chars, share_usage(usage, inputs, outputs), strict=True))


class CompositeBatcher(Batcher):
    mode = "composite"
    # Fields that mean the same for many items as for one. Any other field keeps a request alone,
    # unless it is null or has the value given in `neutral`.
    harmless: ClassVar[frozenset[str]]
    neutral: ClassVar[Json]

    @abstractmethod
    def shape(self, body: Json) -> Shape | None:
        """What the caller's answer must look like; None if that could not be checked."""

    @abstractmethod
    def reasons(self, body: Json) -> bool:
        """Whether the model may spend output tokens on reasoning."""

    @abstractmethod
    def constrain(self, body: Json, schema: Json | None, shape: Shape) -> None:
        """Put this schema, or none, in place of the caller's."""

    @abstractmethod
    def content(self, reply: Json) -> str:
        """The model's text. Raises SplitError if it refused, was filtered or stopped oddly."""

    @abstractmethod
    def reply_for(self, reply: Json, answer: str) -> Json:
        """One member's reply without its usage. Unknown fields may tell of others: none is kept."""

    @abstractmethod
    def demux(self, roster: Roster) -> Demux: ...

    def recognise(self, body: Json, profile: Profile) -> BatchInput | None:
        messages = body.get("messages")
        if type(messages) is not list or not messages or not self._keeps_meaning(body):
            return None
        item = read_items(_user_text(messages[-1]), tokens=False)
        if item is None or (shape := self.shape(body)) is None:
            return None
        shared = body | {"messages": messages[:-1]}
        try:
            prefix = prompt.as_json([shared, prompt.preamble(shape)])
        except (ValueError, RecursionError):
            return None
        limit = output_limit(body)
        size = item.sizes[0] + budget.ITEM_FRAMING_TOKENS
        reserved = budget.reserved_tokens(limit)
        return BatchInput(
            items=item.values,
            shared=shared,
            variant=f"size-{budget.size_class(size)}",
            sizes=[size],
            tokens=size + reserved,
            reply_bytes=_REPLY_FRAME_BYTES + 4 * reserved,
            base_tokens=estimate_tokens(prefix) + budget.call_overhead(reasons=self.reasons(body)),
            stream=body.get("stream") is True,
            short=limit is not None and limit <= SHORT_TOKENS,
        )

    def _keeps_meaning(self, body: Json) -> bool:
        for name, value in body.items():
            if value is None:
                continue
            if name in _LIMIT_FIELDS:
                fine = type(value) is int and value > 0
            elif name == "stream":
                fine = type(value) is bool
            else:
                fine = name in self.harmless or value == self.neutral.get(name)
            if not fine:
                return False
        return True

    def token_budget(self, job: BatchInput, profile: Profile) -> int:
        return budget.room_for_items(job, profile)

    def shared_body(self, jobs: Sequence[BatchInput]) -> Json:
        """A new body, so far without items."""
        return dict(jobs[0].shared)

    def merge(
        self,
        jobs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        plain: bool = False,
    ) -> MergedCall:
        if len(set(tenants)) > 1:
            raise ValueError("a composite prompt never crosses tenants")
        body = self.shared_body(jobs)
        shape = self.shape(body) or Shape()
        texts = [job.items[0] for job in jobs]
        own_limit = output_limit(body)
        body["messages"] = [*body["messages"], *prompt.preamble(shape), prompt.items_message(texts)]
        reasons = self.reasons(body)
        for field in _LIMIT_FIELDS:
            if body.get(field) is not None:
                body[field] = budget.call_limit(body[field], jobs, profile, reasons=reasons)
        schema = nest(shape.schema, prompt.ids_for(len(jobs)))
        constrained = not plain and fits(schema, profile.kind)
        self.constrain(body, schema if constrained else None, shape)
        weights = [job.sizes[0] + job.base_tokens // len(jobs) for job in jobs]
        expected = Expected(texts, shape.schema, own_limit, output_limit(body))
        roster = Roster(expected, weights, [bool(job.extra) for job in jobs])
        return _Call(self, msgspec.json.encode(body), roster, constrained=constrained)


def _user_text(message: Any) -> str | None:
    """The text of a user's message that has nothing else to it."""
    if type(message) is not dict or message.get("role") != "user":
        return None
    if any(message[name] is not None for name in message.keys() - {"role", "content"}):
        return None
    content = message.get("content")
    if type(content) is list and all(map(is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    return content if type(content) is str else None


class _Call(MergedCall):
    def __init__(
        self, form: CompositeBatcher, body: bytes, roster: Roster, *, constrained: bool
    ) -> None:
        self.body = body
        self._form = form
        self._roster = roster
        self._constrained = constrained

    def split(self, raw: bytes, headers: Mapping[str, str]) -> list[Part | None]:
        reply = as_object(raw_json.decode(raw_json.VALUE, raw))
        answers = read_answers(self._form.content(reply), self._roster.expected)
        lengths = {member: len(answer) for member, answer in answers.items()}
        parts: list[Part | None] = [None] * len(self._roster.input_weights)
        for member, usage in self._roster.share(reply.get("usage"), lengths).items():
            own = self._form.reply_for(reply, answers[member])
            if usage is not None:
                own["usage"] = usage
            parts[member] = Part(msgspec.json.encode(own), *count_tokens(usage))
        return parts

    def demux(self) -> Demux:
        return self._form.demux(self._roster)

    def plain(self, status: int, error: bytes) -> bool:
        return (
            self._constrained and status in _REFUSAL_STATUSES and bool(_ABOUT_SCHEMAS.search(error))
        )


def as_object(value: Any) -> Json:
    if type(value) is not dict:
        raise SplitError("the reply is not the JSON that was expected")
    return value


def visible_text(content: Any) -> str:
    """The text in a message's content, which may be a list of blocks, without any reasoning."""
    if content is None or type(content) is str:
        return content or ""
    if type(content) is not list:
        raise SplitError("the reply's content is not text")
    texts = []
    for block in map(as_object, content):
        if block.get("type") == "text" and type(block.get("text")) is str:
            texts.append(block["text"])
        elif block.get("type") not in ("thinking", "redacted_thinking"):
            raise SplitError("the reply's content is not text")
    return "".join(texts)


def own_head(reply: Json, kept: Sequence[str], usual_prefix: str) -> Json:
    """A new id in the upstream's style, and those of the `kept` fields that the reply has."""
    upstream_id = reply.get("id")
    prefix = raw_json.id_prefix(upstream_id) if type(upstream_id) is str else usual_prefix
    return {"id": raw_json.new_id(prefix)} | {name: reply[name] for name in kept if name in reply}
