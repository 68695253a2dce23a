"""Composite calls through OpenAI's /chat/completions, which most providers and servers speak."""

from collections.abc import Sequence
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
from gateway.batching.composite.streams import CompositeDemux
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.sse import DONE, Event, encode_event
from gateway.config.profiles import Profile

_KEPT = ("object", "created", "model", "system_fingerprint", "service_tier")
_CUT_OFF = ("length", "model_length")
# After any other finish reason, such as a filter's, no answer is trusted.
_USABLE_ENDS = (None, "", "stop", "eos", "eos_token", *_CUT_OFF)
_JSON_MODE = {"type": "json_object"}
# Mistral takes a tool call's id back only if it has exactly this many letters and digits.
_SHORT_ID_CHARS = 9


class Chat(CompositeBatcher):
    name = "chat"
    limit_fields = ("max_tokens", "max_completion_tokens")
    harmless = frozenset(
        {"model", "messages", "response_format", "verbosity"}
        | {"tools", "tool_choice", "parallel_tool_calls"}
        | {"temperature", "top_p", "top_k", "min_p"}
        | {"reasoning", "reasoning_effort", "chat_template_kwargs"}
        | {"user", "safety_identifier", "metadata", "service_tier", "provider", "keep_alive"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"cache_prompt", "cache_salt"}
    )
    neutral: ClassVar[Json] = {
        "n": 1,
        "stop": [],
        "logit_bias": {},
        "logprobs": False,
        "store": False,
        "modalities": ["text"],
        # A penalty would push each answer away from those written before it.
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "repetition_penalty": 1,
    }

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        # Callers merge whether or not they ask for usage.
        body = dict(body)
        options = body.pop("stream_options", None)
        if options is not None and not (body.get("stream") and _only_asks_for_usage(options)):
            raise Unbatchable(Obstacle.FIELD, "stream_options")
        batch_input = super().to_input(body, profile)
        batch_input.extra.wants_usage = bool(options and options.get("include_usage"))
        return batch_input

    def shared_body(self, inputs: Sequence[BatchInput]) -> Json:
        body = super().shared_body(inputs)
        if any(batch_input.extra.wants_usage for batch_input in inputs):
            body["stream_options"] = {"include_usage": True}
        return body

    def answer_format(self, body: Json) -> AnswerFormat:
        wanted, tool = body.get("response_format"), formats.only_tool(body)
        if wanted in (None, {"type": "text"}):
            return formats.TEXT if tool is None else _forced_tool(tool, body)
        if tool is not None:
            raise Unbatchable(Obstacle.FIELD, "tools")
        if wanted == _JSON_MODE:
            return formats.ANY_OBJECT
        if type(wanted) is not dict or wanted.get("type") != "json_schema":
            raise Unbatchable(Obstacle.FIELD, "response_format")
        if type(spec := wanted.get("json_schema")) is not dict:
            raise Unbatchable(Obstacle.FIELD, "response_format.json_schema")
        return formats.structured(
            spec.get("schema"),
            "response_format.json_schema.schema",
            strict=spec.get("strict") is True,
            description=spec.get("description"),
        )

    def reasons(self, body: Json) -> bool:
        if (effort := body.get("reasoning_effort")) is not None:
            return bool(effort != "none")
        # Models that reason unasked take their limit only in the newer field.
        return bool(body.get("reasoning") or body.get("max_completion_tokens"))

    def constrain(self, body: Json, schema: Json | None, answer_format: AnswerFormat) -> None:
        if answer_format.tool:
            [tool] = body["tools"]
            body["tools"] = [tool | {"function": tool["function"] | {"parameters": schema}}]
        elif schema is not None:
            spec = {"name": "answers", "strict": answer_format.strict, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": spec}
        elif body.get("response_format") != _JSON_MODE:
            body.pop("response_format", None)

    def content(self, reply: Json, tool: str) -> str:
        if tool:
            return _arguments(reply.get("choices"), tool)
        return _choice_text(reply.get("choices"), "message")

    def reply_for(self, reply: Json, answer: str, request: Json, tool: str) -> Json:
        message: Json = {"role": "assistant", "content": answer, "refusal": None}
        reason = "stop"
        if tool:
            [theirs] = reply["choices"]
            call_id = _own_call_id(theirs["message"]["tool_calls"][0].get("id"))
            function = {"name": tool, "arguments": answer}
            message["content"] = None
            message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
            # OpenAI ends a call of a named tool with "stop", where others say "tool_calls".
            reason = "stop" if theirs.get("finish_reason") == "stop" else "tool_calls"
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        return own_head(reply, _KEPT, "chatcmpl-") | {"choices": [choice]}

    def demux(self, context: ReplyContext) -> Demux:
        return _ChatDemux(context)


def _only_asks_for_usage(options: Any) -> bool:
    return type(options) is dict and all(
        value is None or value is False or (name == "include_usage" and value is True)
        for name, value in options.items()
    )


def _forced_tool(tool: Json, body: Json) -> AnswerFormat:
    if known_object(tool, "tools", {"type", "function"}).get("type") != "function":
        raise Unbatchable(Obstacle.FIELD, "tools.type")
    choice, parallel = body.get("tool_choice"), body.get("parallel_tool_calls")
    keys = {"name", "description", "parameters", "strict"}
    function = known_object(tool.get("function"), "tools.function", keys)
    if choice not in ("required", {"type": "function", "function": {"name": function.get("name")}}):
        raise Unbatchable(Obstacle.FIELD, "tool_choice")
    # Otherwise the caller may count on several calls, such as one for each name in its text.
    if choice == "required" and parallel is not False:
        raise Unbatchable(Obstacle.FIELD, "parallel_tool_calls")
    return formats.tool_arguments(function, "tools.function", "parameters")


def _message(choices: Any, field: str, usable_ends: Sequence[str | None]) -> Json:
    if type(choices) is not list or len(choices) != 1:
        raise SplitError("wanted one choice")
    choice = as_object(choices[0])
    # Azure's annotation chunks have no delta.
    message = as_object(choice.get(field) or {})
    if choice.get("finish_reason") not in usable_ends or message.get("refusal"):
        raise SplitError("the reply was refused or filtered")
    return message


def _choice_text(choices: Any, field: str) -> str:
    message = _message(choices, field, _USABLE_ENDS)
    if message.get("tool_calls"):
        raise SplitError("the reply calls a tool")
    return visible_text(message.get("content"))


def _arguments(choices: Any, tool: str) -> str:
    calls = _message(choices, "message", (*_USABLE_ENDS, "tool_calls")).get("tool_calls")
    if type(calls) is not list or len(calls) != 1:
        raise SplitError("wanted one tool call")
    function = as_object(as_object(calls[0]).get("function"))
    arguments = function.get("arguments")
    if function.get("name") != tool or type(arguments) is not str:
        raise SplitError("the reply does not call the tool")
    return unfinished(arguments) if choices[0].get("finish_reason") in _CUT_OFF else arguments


def _own_call_id(upstream_id: Any) -> str:
    is_short = type(upstream_id) is str and len(upstream_id) == _SHORT_ID_CHARS
    if is_short and upstream_id.isalnum():
        return raw_json.new_id("")[:_SHORT_ID_CHARS]
    return own_id(upstream_id, "call_")


class _ChatDemux(CompositeDemux):
    def __init__(self, context: ReplyContext) -> None:
        super().__init__(context)
        self._chunk: Json = {}
        self._heads: dict[int, Json] = {}
        self._usage: Any = None

    def read(self, event: Event) -> None:
        if event.data.strip() == b"[DONE]":
            self.release()
            return
        self._chunk = as_object(raw_json.decode(raw_json.VALUE, event.data))
        if self._chunk.get("error"):
            raise SplitError("the stream reports an error")
        self._usage = self._chunk.get("usage") or self._usage
        if self._chunk.get("choices"):
            self.write(_choice_text(self._chunk["choices"], "delta"))
            if self._chunk["choices"][0].get("finish_reason") == "length":
                self.hit_limit()

    def opening(self, member: int) -> bytes:
        self._heads[member] = own_head(self._chunk, _KEPT, "chatcmpl-")
        return self._choice(member, {"role": "assistant", "content": ""})

    def delta(self, member: int, text: str) -> bytes:
        return self._choice(member, {"content": text})

    def finish(self, member: int) -> StreamChunk:
        data = self._choice(member, {}, "length" if self.answered[member] else "stop")
        # The upstream counts tokens only at its end, so whoever asked for them has to wait.
        if self.context.wants_usage[member]:
            return StreamChunk(member, data)
        return StreamChunk(member, data + DONE, last=True)

    def closings(self, members: list[int]) -> list[bytes]:
        if self._usage is None:
            return [DONE] * len(members)
        lengths = {member: self.sent_chars[member] for member in self.answered}
        shares = self.context.share(self._usage, lengths)
        return [self._event(member, choices=[], usage=shares[member]) + DONE for member in members]

    def _choice(self, member: int, delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return self._event(member, choices=[choice])

    def _event(self, member: int, **fields: Any) -> bytes:
        return encode_event(msgspec.json.encode(self._heads[member] | fields))
