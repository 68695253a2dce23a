"""Composite calls through Anthropic's /v1/messages."""

from collections import Counter
from typing import Any, ClassVar

import msgspec

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, Demux, Json, SplitError, StreamChunk
from gateway.batching.composite import formats
from gateway.batching.composite.batcher import CompositeBatcher
from gateway.batching.composite.call import (
    ReplyContext,
    as_object,
    own_head,
    own_id,
    unfinished,
    visible_text,
)
from gateway.batching.composite.formats import AnswerFormat, known_object
from gateway.batching.composite.prompt import as_json
from gateway.batching.composite.streams import CompositeDemux
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.sse import Event, encode_event
from gateway.batching.usage import share_usage
from gateway.config.profiles import Profile

_KEPT = ("type", "role", "model")
_CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_USABLE_ENDS = (None, "end_turn", *_CUT_OFF)
# Not `input_examples`, which would not fit the composite schema.
_TOOL_KEYS = {"type", "name", "description", "input_schema", "strict", "cache_control"}


class Messages(CompositeBatcher):
    name = "messages"
    limit_fields = ("max_tokens",)
    # Not a top-level `cache_control`: it would pay to cache items that never come again.
    harmless = frozenset(
        {"model", "messages", "system", "thinking", "output_config", "tools", "tool_choice"}
        | {"temperature", "top_p", "top_k"}
        | {"metadata", "service_tier", "speed", "inference_geo"}
    )
    neutral: ClassVar[Json] = {"stop_sequences": []}

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        if body.get("max_tokens") is None:
            raise Unbatchable(Obstacle.FIELD, "max_tokens")
        return super().to_input(body, profile)

    def answer_format(self, body: Json) -> AnswerFormat:
        config = body.get("output_config") or {}
        wanted = known_object(config, "output_config", {"format", "effort"}).get("format")
        tool = formats.only_tool(body)
        if wanted is None:
            return formats.TEXT if tool is None else _forced_tool(tool, body.get("tool_choice"))
        if tool is not None:
            raise Unbatchable(Obstacle.FIELD, "tools")
        if type(wanted) is not dict or wanted.get("type") != "json_schema":
            raise Unbatchable(Obstacle.FIELD, "output_config.format")
        return formats.structured(wanted.get("schema"), "output_config.format.schema", strict=True)

    def reasons(self, body: Json) -> bool:
        return body.get("thinking") not in (None, {"type": "disabled"})

    def constrain(self, body: Json, schema: Json | None, answer_format: AnswerFormat) -> None:
        if answer_format.tool:
            body["tools"] = [body["tools"][0] | {"input_schema": schema}]
            return
        config = dict(body.pop("output_config", None) or {})
        config.pop("format", None)
        if schema is not None:
            config["format"] = {"type": "json_schema", "schema": schema}
        if config:
            body["output_config"] = config

    def content(self, reply: Json, tool: str) -> str:
        if not tool:
            _check_end(reply)
            return visible_text(reply.get("content"))
        if reply.get("stop_reason") != "tool_use":
            _check_end(reply)
        arguments = as_json(_tool_use(reply, tool).get("input"))
        return unfinished(arguments) if reply.get("stop_reason") in _CUT_OFF else arguments

    def reply_for(self, reply: Json, answer: str, request: Json, tool: str) -> Json:
        if not tool:
            return _message(reply, [{"type": "text", "text": answer}], "end_turn")
        call_id = own_id(_tool_use(reply, tool).get("id"), "toolu_")
        block = {"type": "tool_use", "id": call_id, "name": tool}
        return _message(reply, [block | {"input": msgspec.Raw(answer)}], "tool_use")

    def demux(self, context: ReplyContext) -> Demux:
        return _MessagesDemux(context)


def _forced_tool(tool: Json, choice: Any) -> AnswerFormat:
    if tool.get("type") not in (None, "custom"):
        raise Unbatchable(Obstacle.FIELD, "tools.type")
    known_object(tool, "tools", _TOOL_KEYS)
    choice = known_object(choice, "tool_choice", {"type", "name", "disable_parallel_tool_use"})
    if choice.get("type") == "any":
        # Otherwise the caller may count on several calls, such as one for each name in its text.
        if choice.get("disable_parallel_tool_use") is not True:
            raise Unbatchable(Obstacle.FIELD, "tool_choice.disable_parallel_tool_use")
    elif (choice.get("type"), choice.get("name")) != ("tool", tool.get("name")):
        raise Unbatchable(Obstacle.FIELD, "tool_choice")
    return formats.tool_arguments(tool, "tools", "input_schema")


def _tool_use(reply: Json, tool: str) -> Json:
    content = reply.get("content")
    blocks = map(as_object, content if type(content) is list else ())
    uses = [block for block in blocks if block.get("type") == "tool_use"]
    if len(uses) != 1 or uses[0].get("name") != tool:
        raise SplitError("wanted one call of the tool")
    return uses[0]


def _check_end(message: Json) -> None:
    if message.get("stop_reason") not in _USABLE_ENDS:
        raise SplitError("the reply was refused or stopped oddly")


def _message(reply: Json, content: list[Json], reason: str | None) -> Json:
    rest = {"content": content, "stop_reason": reason, "stop_sequence": None}
    return own_head(reply, _KEPT, "msg_") | rest


def _event(kind: str, **fields: Any) -> bytes:
    return encode_event(msgspec.json.encode({"type": kind, **fields}), kind.encode())


def _counts(usage: Any) -> dict[str, int]:
    fields = usage.items() if type(usage) is dict else ()
    return {name: value for name, value in fields if type(value) is int}


class _MessagesDemux(CompositeDemux):
    """Every stream must end with a count of output tokens, which the upstream gives only last.

    So a stream that ends early gets a low estimate, and the last one gets the rest of the total.
    """

    def __init__(self, context: ReplyContext) -> None:
        super().__init__(context)
        self._start: Json = {}
        self._start_shares: list[Any] = [None] * len(context.input_weights)
        self._totals: dict[str, int] = {}
        self._charged: Counter[str] = Counter()
        self._thought = False

    def read(self, event: Event) -> None:
        data = as_object(raw_json.decode(raw_json.VALUE, event.data))
        match data.get("type"):
            case "message_start":
                self._start = as_object(data.get("message"))
                usage = self._start.get("usage")
                self._start_shares = share_usage(usage, self.context.input_weights)
            case "content_block_start":
                block = as_object(data.get("content_block"))
                self._thought |= block.get("type") != "text"
                self.write(visible_text([block]))
            case "content_block_delta":
                delta = as_object(data.get("delta"))
                if delta.get("type") == "text_delta":
                    self.write(visible_text(delta.get("text")))
            case "message_delta":
                self._totals |= _counts(data.get("usage"))
                _check_end(as_object(data.get("delta")))
                if data["delta"].get("stop_reason") == "max_tokens":
                    self.hit_limit()
            case "message_stop":
                self.release()
            case "error":
                raise SplitError("the stream reports an error")

    def opening(self, member: int) -> bytes:
        message = _message(self._start, [], None)
        if self._start_shares[member] is not None:
            message["usage"] = self._start_shares[member]
        block = _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        return _event("message_start", message=message) + block

    def delta(self, member: int, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def finish(self, member: int) -> StreamChunk:
        data = _event("content_block_stop", index=0)
        is_last = self.answers.closed or len(self.answered) == len(self._start_shares)
        # Thinking cannot be estimated from an answer, and is too much to leave to one member.
        if is_last or self._totals or self._thought:
            return StreamChunk(member, data)
        usage = self._estimate(member)
        self._charged.update(_counts(self._start_shares[member]) | usage)
        return StreamChunk(member, data + self._closing(member, usage), last=True)

    def closings(self, members: list[int]) -> list[bytes]:
        rest = {name: max(0, total - self._charged[name]) for name, total in self._totals.items()}
        shares = self.context.share(rest, {member: self.sent_chars[member] for member in members})
        return [self._closing(one, self._estimate(one) | shares[one]) for one in members]

    def _estimate(self, member: int) -> dict[str, int]:
        return {"output_tokens": self.sent_chars[member] // 5 + 1}

    def _closing(self, member: int, usage: Json) -> bytes:
        reason = "max_tokens" if self.answered[member] else "end_turn"
        delta = {"stop_reason": reason, "stop_sequence": None}
        return _event("message_delta", delta=delta, usage=usage) + _event("message_stop")
