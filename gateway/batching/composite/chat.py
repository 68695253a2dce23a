"""Composite calls through OpenAI's /chat/completions, which most providers and servers speak."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, Demux, Json, SplitError, StreamChunk
from gateway.batching.composite.call import (
    CompositeBatcher,
    ReplyContext,
    as_object,
    own_head,
    visible_text,
)
from gateway.batching.composite.prompt import AnswerFormat
from gateway.batching.composite.streams import CompositeDemux
from gateway.batching.composite.validation import checkable
from gateway.batching.sse import DONE, Event, encode_event
from gateway.config.profiles import Profile

_KEPT = ("object", "created", "model", "system_fingerprint", "service_tier")
# After any other finish reason, such as a filter's, no answer is trusted.
_USABLE_ENDS = (None, "", "stop", "length", "eos", "eos_token", "model_length")
_JSON_MODE = {"type": "json_object"}


class Chat(CompositeBatcher):
    name = "chat"
    harmless = frozenset(
        {"model", "messages", "response_format", "verbosity"}
        | {"temperature", "top_p", "top_k", "min_p"}
        | {"reasoning", "reasoning_effort", "chat_template_kwargs"}
        | {"user", "safety_identifier", "metadata", "service_tier", "provider", "keep_alive"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"cache_prompt", "cache_salt"}
    )
    neutral: ClassVar[Json] = {
        "n": 1,
        "tools": [],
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

    def recognise(self, body: Json, profile: Profile) -> BatchInput | None:
        # Callers merge whether or not they ask for usage.
        body = dict(body)
        options = body.pop("stream_options", None)
        if options is not None and not (body.get("stream") and _only_asks_for_usage(options)):
            return None
        batch_input = super().recognise(body, profile)
        if batch_input is not None:
            batch_input.extra = bool(options and options.get("include_usage"))
        return batch_input

    def shared_body(self, inputs: Sequence[BatchInput]) -> Json:
        body = super().shared_body(inputs)
        if any(batch_input.extra for batch_input in inputs):
            body["stream_options"] = {"include_usage": True}
        return body

    def answer_format(self, body: Json) -> AnswerFormat | None:
        wanted = body.get("response_format")
        if wanted in (None, {"type": "text"}):
            return AnswerFormat()
        if wanted == _JSON_MODE:
            # Strict mode has no way to say "any object".
            return AnswerFormat({"type": "object"}, strict=False)
        if type(wanted) is not dict or wanted.get("type") != "json_schema":
            return None
        spec = wanted.get("json_schema")
        if type(spec) is not dict or not checkable(spec.get("schema")):
            return None
        return AnswerFormat(
            spec["schema"], spec.get("strict") is True, str(spec.get("description") or "")
        )

    def reasons(self, body: Json) -> bool:
        if (effort := body.get("reasoning_effort")) is not None:
            return bool(effort != "none")
        # Models that reason unasked take their limit only in the newer field.
        return bool(body.get("reasoning") or body.get("max_completion_tokens"))

    def constrain(self, body: Json, schema: Json | None, answer_format: AnswerFormat) -> None:
        if schema is not None:
            spec = {"name": "answers", "strict": answer_format.strict, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": spec}
        elif body.get("response_format") != _JSON_MODE:
            body.pop("response_format", None)

    def content(self, reply: Json) -> str:
        return _choice_text(reply.get("choices"), "message")

    def reply_for(self, reply: Json, answer: str) -> Json:
        message = {"role": "assistant", "content": answer, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return own_head(reply, _KEPT, "chatcmpl-") | {"choices": [choice]}

    def demux(self, context: ReplyContext) -> Demux:
        return _ChatDemux(context)


def _only_asks_for_usage(options: Any) -> bool:
    return type(options) is dict and all(
        value is None or value is False or (name == "include_usage" and value is True)
        for name, value in options.items()
    )


def _choice_text(choices: Any, field: str) -> str:
    if type(choices) is not list or len(choices) != 1:
        raise SplitError("wanted one choice")
    choice = as_object(choices[0])
    # Azure's annotation chunks have no delta.
    message = as_object(choice.get(field) or {})
    if choice.get("finish_reason") not in _USABLE_ENDS or message.get("refusal"):
        raise SplitError("the reply was refused or filtered")
    if message.get("tool_calls"):
        raise SplitError("the reply calls a tool")
    return visible_text(message.get("content"))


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
