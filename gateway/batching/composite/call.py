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
from gateway.batching.composite.prompt import AnswerFormat
from gateway.batching.items import is_text_part, output_limit, read_items
from gateway.batching.tokens import estimate_tokens
from gateway.batching.usage import read_usage, share_usage
from gateway.config.profiles import Profile

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_ABOUT_SCHEMAS = re.compile(
    rb"schema|response.?format|output.?(?:config|format)|structured.?output|grammar|guided",
    re.IGNORECASE,
)
# Self-hosted servers report a schema that they cannot compile as their own failure.
_REFUSAL_STATUSES = (400, 422, 500, 501)
_REPLY_FRAME_BYTES = 512


class ReplyContext(NamedTuple):
    """What the readers of a reply need to know about the members of its call."""

    expected: Expected
    # By these the call's input tokens are shared out.
    input_weights: list[int]
    wants_usage: list[bool]

    def share(self, usage: Any, answer_chars: Mapping[int, int]) -> dict[int, Any]:
        """Shares for the members who were answered. The others pay for their own second call."""
        input_weights = [self.input_weights[member] for member in answer_chars]
        output_weights = [chars + budget.ITEM_FRAMING_TOKENS for chars in answer_chars.values()]
        return dict(
            zip(answer_chars, share_usage(usage, input_weights, output_weights), strict=True)
        )


class CompositeBatcher(Batcher):
    mode = "composite"
    # Fields that mean the same for many items as for one. Any other field keeps a request alone,
    # unless it is null or has the value given in `neutral`.
    harmless: ClassVar[frozenset[str]]
    neutral: ClassVar[Json]

    @abstractmethod
    def answer_format(self, body: Json) -> AnswerFormat | None:
        """What the caller's answer must look like; None if that could not be checked."""

    @abstractmethod
    def reasons(self, body: Json) -> bool:
        """Whether the model may spend output tokens on reasoning."""

    @abstractmethod
    def constrain(self, body: Json, schema: Json | None, answer_format: AnswerFormat) -> None:
        """Put this schema, or none, in place of the caller's."""

    @abstractmethod
    def content(self, reply: Json) -> str:
        """The model's text. Raises SplitError if it refused, was filtered or stopped oddly."""

    @abstractmethod
    def reply_for(self, reply: Json, answer: str) -> Json:
        """One member's reply without its usage. Unknown fields may tell of others: none is kept."""

    @abstractmethod
    def demux(self, context: ReplyContext) -> Demux: ...

    def recognise(self, body: Json, profile: Profile) -> BatchInput | None:
        messages = body.get("messages")
        if type(messages) is not list or not messages or not self._keeps_meaning(body):
            return None
        item = read_items(_user_text(messages[-1]), tokens=False)
        if item is None or (answer_format := self.answer_format(body)) is None:
            return None
        shared = body | {"messages": messages[:-1]}
        try:
            prefix = prompt.as_json([shared, prompt.preamble(answer_format)])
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

    def token_budget(self, batch_input: BatchInput, profile: Profile) -> int:
        return budget.items_budget(batch_input, profile)

    def shared_body(self, inputs: Sequence[BatchInput]) -> Json:
        """A new body, so far without items."""
        return dict(inputs[0].shared)

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        if len(set(tenants)) > 1:
            raise ValueError("a composite prompt never crosses tenants")
        body = self.shared_body(inputs)
        answer_format = self.answer_format(body) or AnswerFormat()
        texts = [batch_input.items[0] for batch_input in inputs]
        own_limit = output_limit(body)
        body["messages"] = [
            *body["messages"],
            *prompt.preamble(answer_format),
            prompt.items_message(texts),
        ]
        reasons = self.reasons(body)
        for field in _LIMIT_FIELDS:
            if body.get(field) is not None:
                body[field] = budget.call_limit(body[field], inputs, profile, reasons=reasons)
        schema = nest(answer_format.schema, prompt.ids_for(len(inputs)))
        constrained = not minimal and fits(schema, profile.kind)
        self.constrain(body, schema if constrained else None, answer_format)
        weights = [
            batch_input.sizes[0] + batch_input.base_tokens // len(inputs) for batch_input in inputs
        ]
        expected = Expected(texts, answer_format.schema, own_limit, output_limit(body))
        context = ReplyContext(
            expected, weights, [bool(batch_input.extra) for batch_input in inputs]
        )
        return _Call(self, msgspec.json.encode(body), context, constrained=constrained)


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
        self, batcher: CompositeBatcher, body: bytes, context: ReplyContext, *, constrained: bool
    ) -> None:
        self.body = body
        self._batcher = batcher
        self._context = context
        self._constrained = constrained

    def split(self, raw: bytes, headers: Mapping[str, str]) -> list[Part | None]:
        reply = as_object(raw_json.decode(raw_json.VALUE, raw))
        answers = read_answers(self._batcher.content(reply), self._context.expected)
        lengths = {member: len(answer) for member, answer in answers.items()}
        parts: list[Part | None] = [None] * len(self._context.input_weights)
        for member, usage in self._context.share(reply.get("usage"), lengths).items():
            own = self._batcher.reply_for(reply, answers[member])
            if usage is not None:
                own["usage"] = usage
            parts[member] = Part(msgspec.json.encode(own), read_usage(usage))
        return parts

    def demux(self) -> Demux:
        return self._batcher.demux(self._context)

    def refuses_optional_fields(self, status: int, error: bytes) -> bool:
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
