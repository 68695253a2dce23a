"""A simulated LLM API on a real socket. Each answer is a checksum of its input, so swaps show."""

import asyncio
import base64
import json
import struct
import time
import zlib
from dataclasses import dataclass

from aiohttp import web


def vector_of(item):
    seed = zlib.crc32(repr(item).encode())
    return [(seed >> shift & 255) / 256 for shift in (0, 8, 16, 24)]


def packed_vector_of(item):
    return base64.b64encode(struct.pack("<4f", *vector_of(item))).decode()


def text_for(prompt):
    return f"answer-{zlib.crc32(repr(prompt).encode()):08x}"


def listed(value):
    is_one = isinstance(value, str) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def refusal(status, message="refused", code=None, headers=None):
    error = {"message": message, "type": "error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status, headers=headers)


def always(status, *details, **named):
    """A behaviour that refuses every call."""

    async def behave(call):
        return refusal(status, *details, **named)

    return behave


def sse(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


@dataclass
class Seen:
    """One call that reached the upstream."""

    http: web.BaseRequest
    raw: bytes
    body: dict
    at_s: float
    cancelled: bool = False
    tokens: int = 0

    @property
    def composite(self):
        """The items by id, if this is a composite prompt."""
        try:
            items = json.loads(self.body["messages"][-1]["content"])
        except (KeyError, TypeError, ValueError):
            return None
        return items if isinstance(items, dict) and "1" in items else None

    @property
    def items(self):
        if self.composite:
            return list(self.composite.values())
        if self.http.path.endswith("/batch"):
            return [messages[-1]["content"] for messages in self.body["messages"]]
        if "messages" in self.body:
            return [self.body["messages"][-1]["content"]]
        return listed(self.body.get("input") or self.body.get("prompt") or [])

    async def open_stream(self):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.http)
        return response

    def document(self):
        """The ordinary reply."""
        items, path = self.items, self.http.path
        self.tokens = 1 + sum(len(item) for item in items)
        if path.endswith("/embeddings"):
            encode = packed_vector_of if self.body.get("encoding_format") == "base64" else vector_of
            data = [
                {"object": "embedding", "index": index, "embedding": encode(item)}
                for index, item in enumerate(items)
            ]
            usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
            return {"object": "list", "model": "m", "data": data[::-1], "usage": usage}
        if "/completions" not in path:
            return {"path": self.http.raw_path}
        texts = list(map(text_for, items))
        if self.composite:
            texts = [json.dumps(dict(zip(self.composite, texts, strict=True)))]
        choices = [
            {"index": index, "finish_reason": "stop"}
            | (
                {"message": {"role": "assistant", "content": t}}
                if "/chat/" in path
                else {"text": t}
            )
            for index, t in enumerate(texts)
        ]
        usage = {"prompt_tokens": self.tokens, "completion_tokens": len(items)}
        usage["total_tokens"] = self.tokens + len(items)
        return {"id": "cmpl-0", "created": 1, "model": "m", "choices": choices, "usage": usage}

    async def respond(self):
        document = self.document()
        if not self.body.get("stream"):
            return web.json_response(document)
        response, usage = await self.open_stream(), document.pop("usage")
        for choice in document["choices"]:
            if "message" in choice:
                choice["delta"] = choice.pop("message")
            await response.write(sse(document | {"choices": [choice]}))
        if self.body.get("stream_options", {}).get("include_usage"):
            await response.write(sse(document | {"choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response


class SimulatedUpstream:
    def __init__(self, tls=None, host="127.0.0.1", port=0):
        self.calls, self._host, self.port = [], host, port
        # An async function of a Seen. It returns a response, or None for the ordinary one.
        self.behave = None
        self._tls, self._flowing = tls, asyncio.Event()
        self._flowing.set()

    async def __aenter__(self):
        server = web.Server(self._handle, handler_cancellation=True, max_field_size=2**17)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        site = web.TCPSite(self._runner, self._host, self.port, ssl_context=self._tls, backlog=1024)
        await site.start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http{'s' if self._tls else ''}://{self._host}:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @property
    def items(self):
        return [item for call in self.calls for item in call.items]

    def hold(self):
        self._flowing.clear()

    def release(self):
        self._flowing.set()

    async def _handle(self, http):
        raw = await http.content.read()
        try:
            body = json.loads(raw)
        except ValueError:
            body = None
        call = Seen(http, raw, body if isinstance(body, dict) else {}, time.monotonic())
        self.calls.append(call)
        try:
            await self._flowing.wait()
            response = await self.behave(call) if self.behave else None
            return await call.respond() if response is None else response
        except asyncio.CancelledError:
            call.cancelled = True
            raise
