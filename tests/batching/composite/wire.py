"""Requests and scripted replies of each API, and what a caller makes of its stream."""

import json
import re
from contextlib import suppress

import pytest

from gateway.apis.registry import find_route
from gateway.batching.base import SplitError
from gateway.batching.details import Unbatchable
from gateway.config.profiles import PROFILES


def composite_batcher(path):
    return find_route("POST", path).api.composite


GENERIC = PROFILES["generic"]
LABEL = {"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}
RULES = " ".join(f"Rule {n}: weigh what the buyer says about point {n}." for n in range(40))


def data_of(stream):
    lines = [line[6:] for line in stream.split(b"\n") if line.startswith(b"data: ")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def cut_up(sequence, cuts):
    edges = [0, *sorted(cut % (len(sequence) + 1) for cut in cuts), len(sequence)]
    return [sequence[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


def whole_messages(body):
    """What a composite call asks under each id, with any template filled in as it says."""
    instruction, _, items = (
        turn["content"] for turn in (body.get("messages") or body["input"])[-3:]
    )
    found = re.match(
        r"Several [^\n]* in place of (\S+):\n<(\w+)>\n(.*)\n</\2>\n", instruction, re.S
    )
    start, end = found[3].split(found[1]) if found else ("", "")
    return {key: start + part + end for key, part in json.loads(items).items()}


class Api:
    def detail(self, item="a", profile=GENERIC, **fields):
        """Why this request goes alone."""
        with pytest.raises(Unbatchable) as refusal:
            self.batcher.read_request(self.request(item, **fields), profile)
        return str(refusal.value.detail)

    def batch_input(self, item, profile=GENERIC, **fields):
        return self.batcher.recognise(self.request(item, **fields), profile)

    def merge(self, texts, profile=GENERIC, minimal=False, **fields):
        inputs = [self.batch_input(text, profile, **fields) for text in texts]
        return self.batcher.merge(inputs, ["t"] * len(inputs), profile, minimal=minimal)

    def answers(self, merged, content, **options):
        parts = merged.split(json.dumps(self.reply(content, **options)).encode(), {})
        return [part and self.text(json.loads(part.body)) for part in parts]


class ChatApi(Api):
    batcher = composite_batcher("/v1/chat/completions")
    cut_off, filtered = "length", "content_filter"

    def request(self, text, schema=None, **fields):
        messages = [{"role": "system", "content": "Label it."}, {"role": "user", "content": text}]
        if schema is not None:
            spec = {"name": "own", "strict": True, "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": spec}
        return {"model": "m", "messages": messages, "max_tokens": 100} | fields

    def schema(self, body):
        return body.get("response_format", {}).get("json_schema", {}).get("schema")

    def usage(self):
        counts = {"prompt_tokens": 1001, "completion_tokens": 503, "total_tokens": 1504}
        return counts | {"prompt_tokens_details": {"cached_tokens": 400}}

    def reply(self, content, end="stop", thought=None):
        message = {"role": "assistant", "content": content, "reasoning_content": thought}
        choices = [{"index": 0, "message": message, "finish_reason": end}]
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m"}
        return head | {"choices": choices, "usage": self.usage(), "trace": thought}

    def text(self, reply):
        return reply["choices"][0]["message"]["content"]

    def events(self, texts, end="stop", thought=None):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        deltas = [{"role": "assistant", "content": None, "reasoning_content": thought}]
        deltas += [{"content": text} for text in texts]
        chunks = [{"id": "", "model": "", "choices": []}]
        chunks += [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks += [head | {"choices": [{"index": 0, "delta": {}, "finish_reason": end}]}]
        chunks += [head | {"choices": [], "usage": self.usage()}]
        events = [f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks]
        return [event.encode() for event in [*events, "data: [DONE]\n\n"]]

    def streamed_text(self, stream):
        choices = [choice for chunk in data_of(stream) for choice in chunk["choices"]]
        return "".join(choice["delta"].get("content", "") for choice in choices)


class MessagesApi(Api):
    batcher = composite_batcher("/v1/messages")
    cut_off, filtered = "max_tokens", "refusal"

    def request(self, text, schema=None, **fields):
        if schema is not None:
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        messages = [{"role": "user", "content": text}]
        return {
            "model": "m",
            "system": "Label it.",
            "messages": messages,
            "max_tokens": 100,
        } | fields

    def schema(self, body):
        return body.get("output_config", {}).get("format", {}).get("schema")

    def reply(self, content, end="end_turn", thought=None):
        blocks = [{"type": "thinking", "thinking": thought, "signature": "s"}] if thought else []
        usage = {"input_tokens": 601, "cache_read_input_tokens": 400, "output_tokens": 503}
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
        blocks.append({"type": "text", "text": content})
        return head | {"content": blocks, "stop_reason": end, "usage": usage}

    def text(self, reply):
        [block] = reply["content"]
        return block["text"]

    def events(self, texts, end="end_turn", thought=None):
        start = self.reply("", None) | {"content": []}
        start["usage"]["output_tokens"] = 1
        events = [("message_start", {"message": start}), ("ping", {})]
        if thought:
            events += [
                ("content_block_start", {"content_block": {"type": "thinking", "thinking": ""}}),
                ("content_block_delta", {"delta": {"type": "thinking_delta", "thinking": thought}}),
                ("content_block_stop", {}),
            ]
        events += [
            ("content_block_start", {"content_block": {"type": "text", "text": ""}}),
            *(("content_block_delta", {"delta": {"type": "text_delta", "text": t}}) for t in texts),
            ("content_block_stop", {}),
            ("message_delta", {"delta": {"stop_reason": end}, "usage": {"output_tokens": 503}}),
            ("message_stop", {}),
        ]
        return [
            f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n".encode()
            for kind, fields in events
        ]

    def streamed_text(self, stream):
        deltas = [event for event in data_of(stream) if event["type"] == "content_block_delta"]
        return "".join(event["delta"]["text"] for event in deltas)


class ResponsesApi(Api):
    batcher = composite_batcher("/v1/responses")
    cut_off, filtered = "max_output_tokens", "content_filter"

    def request(self, item, schema=None, **fields):
        if schema is not None:
            spec = {"type": "json_schema", "name": "own", "strict": True, "schema": schema}
            fields["text"] = {"format": spec}
        head = {"model": "m", "instructions": "Label it.", "store": False, "max_output_tokens": 100}
        return head | {"input": item} | fields

    def schema(self, body):
        return body.get("text", {}).get("format", {}).get("schema")

    def reply(self, content, end=None, thought=None):
        summary = [{"type": "summary_text", "text": thought}]
        part = {"type": "output_text", "text": content, "annotations": []}
        message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
        usage = {"input_tokens": 1001, "output_tokens": 503, "total_tokens": 1504}
        usage["input_tokens_details"] = {"cached_tokens": 400, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 100}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "usage": usage}
        return head | {
            "status": "incomplete" if end else "completed",
            "incomplete_details": end and {"reason": end},
            "output": [{"type": "reasoning", "id": "rs_1", "summary": summary}, message],
            "output_text": thought,
            "text": {"format": {"type": "json_schema", "name": "answers", "schema": {}}},
            "max_output_tokens": 5000,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }

    def text(self, reply):
        [message] = reply["output"]
        [part] = message["content"]
        return part["text"]


class ChatToolApi(ChatApi):
    def request(self, text, schema=LABEL, tool=(), **fields):
        function = {"name": "own", "description": "Note it.", "parameters": schema} | dict(tool)
        forced = {"tool_choice": {"type": "function", "function": {"name": "own"}}}
        forced["tools"] = [{"type": "function", "function": function}]
        return super().request(text, **forced | fields)

    def schema(self, body):
        return body["tools"][0]["function"]["parameters"]

    def reply(self, content, end="tool_calls", thought=None, names=("own",), call_id="call_1"):
        reply = super().reply(thought, end, thought)
        reply["choices"][0]["message"]["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": content}}
            for name in names
        ]
        return reply

    def call(self, reply):
        [call] = reply["choices"][0]["message"]["tool_calls"]
        return call["id"], call["function"]["name"]

    def text(self, reply):
        return reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]


class MessagesToolApi(MessagesApi):
    def request(self, text, schema=LABEL, tool=(), **fields):
        own = {"name": "own", "description": "Note it.", "input_schema": schema} | dict(tool)
        forced = {"tools": [own], "tool_choice": {"type": "tool", "name": "own"}}
        return super().request(text, **forced | fields)

    def schema(self, body):
        return body["tools"][0]["input_schema"]

    def reply(self, content, end="tool_use", thought=None, names=("own",)):
        reply = super().reply(thought or "", end, thought)
        use = {"type": "tool_use", "id": "toolu_1", "input": json.loads(content)}
        reply["content"] += [use | {"name": name} for name in names]
        return reply

    def call(self, reply):
        [block] = reply["content"]
        return block["id"], block["name"]

    def text(self, reply):
        return json.dumps(reply["content"][0]["input"])


CHAT, MESSAGES, RESPONSES = ChatApi(), MessagesApi(), ResponsesApi()
CHAT_TOOL, MESSAGES_TOOL = ChatToolApi(), MessagesToolApi()
# Those that stream.
APIS = [CHAT, MESSAGES]


class Callers:
    """Each member's bytes so far, kept as the dispatcher would keep them."""

    def __init__(self, merged):
        self.demux = merged.demux()
        self.streams, self.ended = {}, set()

    def feed(self, chunks):
        for chunk in chunks:
            self._take(self.demux.feed(chunk))
        return self

    def play(self, chunks):
        with suppress(SplitError):
            self.feed(chunks)
            self._take(self.demux.end())
        return self

    def _take(self, pieces):
        for member, data, last in pieces:
            assert member not in self.ended
            self.streams[member] = self.streams.get(member, b"") + data
            if last:
                self.ended.add(member)
