"""A composite call once it is sent: turning its reply into one for each member."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.batching import raw_json
from gateway.batching.base import Demux, Json, MergedCall, Part, SplitError
from gateway.batching.composite import budget
from gateway.batching.composite.answers import Expected, read_answers
from gateway.batching.usage import read_usage, share_usage

_ABOUT_SCHEMAS = re.compile(
    rb"schema|response.?format|text.format|output.?(?:config|format)|structured.?output|grammar"
    rb"|guided",
    re.IGNORECASE,
)
_ABOUT_TOOLS = re.compile(rb"tool|function", re.IGNORECASE)
# Self-hosted servers report a schema that they cannot compile as their own failure.
_REFUSAL_STATUSES = (400, 422, 500, 501)


class ReplyContext(NamedTuple):
    """What the readers of a reply need to know about the members of its call."""

    # Each one's request without its item.
    requests: list[Json]
    # The name of the tool that they force, if any.
    tool: str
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


class ReplyShape(ABC):
    """How one API writes its replies."""

    @abstractmethod
    def content(self, reply: Json, tool: str) -> str:
        """The model's text, or its arguments to the forced tool.

        Raises SplitError if it refused, was filtered, stopped oddly or did anything else.
        """

    @abstractmethod
    def reply_for(self, reply: Json, answer: str, request: Json, tool: str) -> Json:
        """One member's reply without its usage. Unknown fields may tell of others: none is kept."""

    def demux(self, context: ReplyContext) -> Demux:
        raise SplitError("this API's streams do not merge")


class CompositeCall(MergedCall):
    def __init__(
        self, shape: ReplyShape, body: bytes, context: ReplyContext, *, constrained: bool
    ) -> None:
        self.body = body
        self._shape = shape
        self._context = context
        self._constrained = constrained

    def split(self, raw: bytes, headers: Mapping[str, str]) -> list[Part | None]:
        reply, context = as_object(raw_json.decode(raw_json.VALUE, raw)), self._context
        answers = read_answers(self._shape.content(reply, context.tool), context.expected)
        lengths = {member: len(answer) for member, answer in answers.items()}
        parts: list[Part | None] = [None] * len(context.input_weights)
        for member, usage in context.share(reply.get("usage"), lengths).items():
            own = self._shape.reply_for(
                reply, answers[member], context.requests[member], context.tool
            )
            if usage is not None:
                own["usage"] = usage
            parts[member] = Part(msgspec.json.encode(own), read_usage(usage))
        return parts

    def demux(self) -> Demux:
        return self._shape.demux(self._context)

    def refuses_optional_fields(self, status: int, error: bytes) -> bool:
        if not self._constrained or status not in _REFUSAL_STATUSES:
            return False
        is_about_tool = self._context.tool and _ABOUT_TOOLS.search(error)
        return bool(is_about_tool or _ABOUT_SCHEMAS.search(error))


def unfinished(arguments: str) -> str:
    """A tool's arguments that the output limit cut off, with their last member left incomplete.

    Servers close the JSON of such a call, so an answer that was cut short can look whole.
    """
    return arguments.rstrip().removesuffix("}")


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


def own_id(upstream_id: Any, usual_prefix: str) -> str:
    """A new id in the upstream's style."""
    prefix = raw_json.id_prefix(upstream_id) if type(upstream_id) is str else usual_prefix
    return raw_json.new_id(prefix)


def own_head(reply: Json, kept: Sequence[str], usual_prefix: str) -> Json:
    """A new id, and those of the `kept` fields that the reply has."""
    head = {"id": own_id(reply.get("id"), usual_prefix)}
    return head | {name: reply[name] for name in kept if name in reply}
