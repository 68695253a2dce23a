"""The composite engine: who may join a prompt, and what is sent, whichever API carries it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from gateway.batching.base import SHORT_TOKENS, Batcher, BatchInput, Json, MergedCall
from gateway.batching.composite import budget, prompt
from gateway.batching.composite.answers import Expected
from gateway.batching.composite.call import CompositeCall, ReplyContext, ReplyShape
from gateway.batching.composite.formats import AnswerFormat, known_object
from gateway.batching.composite.nesting import fits, nest
from gateway.batching.composite.savings import Caller
from gateway.batching.composite.template import find_template
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.items import output_limit, require_encodable
from gateway.batching.tokens import estimate_tokens
from gateway.config.profiles import Profile

_REPLY_FRAME_BYTES = 512
# Beside the conversation, these are billed as input.
_PROMPT_FIELDS = ("system", "instructions", "tools")


class CompositeBatcher(Batcher, ReplyShape):
    """A subclass reads and writes one API's shapes, and decides nothing else."""

    mode = "composite"
    # The field that holds the conversation, and the type of a part of a message that is text.
    turns_field: ClassVar[str] = "messages"
    text_part: ClassVar[str] = "text"
    assistant_turn: ClassVar[Json] = {"role": "assistant"}
    limit_fields: ClassVar[tuple[str, ...]]
    streams: ClassVar[bool] = True
    # Fields that mean the same for many items as for one. Any other field keeps a request alone,
    # unless it is null or has the value given in `neutral`.
    harmless: ClassVar[frozenset[str]]
    neutral: ClassVar[Json]

    @abstractmethod
    def answer_format(self, body: Json) -> AnswerFormat:
        """What the caller's answer must look like. Raises Unbatchable if that cannot be kept."""

    @abstractmethod
    def reasons(self, body: Json) -> bool:
        """Whether the model may spend output tokens on reasoning."""

    @abstractmethod
    def constrain(self, body: Json, schema: Json | None, answer_format: AnswerFormat) -> None:
        """Put this schema, or none, in place of the caller's. Only the top level is a copy."""

    def shared_body(self, inputs: Sequence[BatchInput]) -> Json:
        """A new body, so far without items."""
        return dict(inputs[0].shared)

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        for name, value in body.items():
            if value is not None and not self._keeps_meaning(name, value):
                raise Unbatchable(Obstacle.FIELD, name)
        turns = body.get(self.turns_field)
        text = self._user_text(turns[-1] if type(turns) is list and turns else None)
        shared = body | {self.turns_field: body[self.turns_field][:-1]}
        require_encodable(shared)
        wanted, stream = self.answer_format(body), body.get("stream") is True
        if stream and (wanted.tool or not self.streams):
            raise Unbatchable(Obstacle.FIELD, "stream")
        caller, limit = self._caller(shared, wanted, profile), output_limit(body)
        size, reserved = _framed_size(text), budget.reserved_tokens(limit)
        overhead = caller.instruction_tokens + budget.call_overhead(reasons=self.reasons(body))
        return BatchInput(
            items=[text],
            shared=shared,
            variant=f"size-{budget.size_class(size)}",
            sizes=[size],
            tokens=size + reserved,
            reply_bytes=_REPLY_FRAME_BYTES + 4 * reserved,
            base_tokens=caller.prompt_tokens + overhead,
            stream=stream,
            short=limit is not None and limit <= SHORT_TOKENS,
            extra=caller,
        )

    def _keeps_meaning(self, name: str, value: Any) -> bool:
        if name in self.limit_fields:
            return type(value) is int and value > 0
        if name == "stream":
            return type(value) is bool
        return name in self.harmless or bool(value == self.neutral.get(name))

    def _user_text(self, turn: Any) -> str:
        """The text of a user's message that has nothing else to it. Raises Unbatchable."""
        field = self.turns_field
        if type(turn) is not dict or turn.get("role") != "user":
            raise Unbatchable(Obstacle.ITEMS, field)
        content = known_object(turn, field, {"role", "content"}).get("content")
        if type(content) is list and all(map(self._is_text, content)):
            parts = (known_object(part, f"{field}.content", {"type", "text"}) for part in content)
            content = "\n".join(part["text"] for part in parts)
        if type(content) is not str or not content or content.isspace():
            raise Unbatchable(Obstacle.ITEMS, field)
        return content

    def _is_text(self, part: Any) -> bool:
        is_text_part = type(part) is dict and part.get("type") == self.text_part
        return is_text_part and type(part.get("text")) is str

    def _caller(self, shared: Json, wanted: AnswerFormat, profile: Profile) -> Caller:
        billed = [shared[name] for name in (*_PROMPT_FIELDS, self.turns_field) if shared.get(name)]
        # Providers show the model a reply's schema. Self-hosted servers only make a grammar of it.
        if wanted.schema and not (wanted.tool or profile.self_hosted):
            billed.append(wanted.schema)
        encoded = msgspec.json.encode(billed)
        instruction_tokens = estimate_tokens(prompt.instruction(wanted))
        return Caller(wanted, estimate_tokens(encoded), len(encoded), instruction_tokens)

    def token_budget(self, batch_input: BatchInput, profile: Profile) -> int:
        return budget.batch_budget(batch_input.sizes[0], batch_input.base_tokens, profile)

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        """A schema that the answers need is never left out: `partition` sends those alone."""
        if len(set(tenants)) > 1:
            raise ValueError("a composite prompt never crosses tenants")
        shared, wanted = inputs[0].shared, inputs[0].extra.answer_format
        template = find_template([each.items[0] for each in inputs])
        parts = [template.part_of(each.items[0]) for each in inputs]
        sizes = list(map(_framed_size, parts))
        base_tokens = inputs[0].base_tokens + estimate_tokens(prompt.template_text(template))

        body, reasons = self.shared_body(inputs), self.reasons(shared)
        added = prompt.turns(wanted, template, parts, self.assistant_turn)
        body[self.turns_field] = [*body[self.turns_field], *added]
        for field in self.limit_fields:
            if (limit := body.get(field)) is not None:
                body[field] = budget.call_limit(limit, sizes, base_tokens, profile, reasons=reasons)
        schema = nest(wanted.schema, prompt.ids_for(len(inputs)))
        constrained = wanted.needs_schema or (not minimal and fits(schema, profile.kind))
        self.constrain(body, schema if constrained else None, wanted)

        context = ReplyContext(
            [(each.ignored or {}) | shared for each in inputs],
            wanted.tool,
            Expected(parts, wanted.schema, output_limit(shared), output_limit(body)),
            [size + base_tokens // len(inputs) for size in sizes],
            [each.extra.wants_usage for each in inputs],
        )
        return CompositeCall(self, msgspec.json.encode(body), context, constrained=constrained)


def _framed_size(text: str) -> int:
    return estimate_tokens(text) + budget.ITEM_FRAMING_TOKENS
