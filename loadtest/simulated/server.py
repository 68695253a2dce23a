"""The simulated upstream's HTTP side: limits, faults and timing.

It is a bare asyncio protocol, so that it is never the bottleneck of a run.
"""

import asyncio
import random
import socket
import struct
from contextlib import nullcontext
from functools import lru_cache
from http import HTTPStatus
from time import monotonic
from typing import cast

import orjson

from loadtest.client import header_value
from loadtest.simulated.behaviour import HANGING, REFUSED, Behaviour
from loadtest.simulated.ledger import Ledger
from loadtest.simulated.limiter import SlidingWindow
from loadtest.simulated.replies import ChatModel, Work, complete_prompts, embed, error_body, unread

MAX_REQUEST_BYTES = 64 * 2**20
_LONG_LIST_BYTES = 2**11
_MODELS = orjson.dumps({"object": "list", "data": [{"id": "m", "object": "model"}]})
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n%b\r\n"
)


@lru_cache(maxsize=32)
def _embed_once(body: bytes) -> Work:
    """Writing the reply to a long list holds up every other call, as a real API's would not."""
    return embed(orjson.loads(body))


class Exchange(asyncio.Protocol):
    """One connection. Requests are framed by Content-Length and come one at a time."""

    transport: asyncio.Transport

    def __init__(self, upstream: "Upstream") -> None:
        self._upstream = upstream
        self._buffer = bytearray()
        self.task: asyncio.Task[None] | None = None
        self.items: list[str] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._upstream.exchanges.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._upstream.exchanges.discard(self)
        if self.task:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) > MAX_REQUEST_BYTES:
            self.reset()
        elif (head_end := self._buffer.find(b"\r\n\r\n")) >= 0:
            head = bytes(self._buffer[: head_end + 2]).lower()
            end = head_end + 4 + int(header_value(head, b"content-length") or 0)
            if len(self._buffer) >= end:
                body = bytes(self._buffer[head_end + 4 : end])
                del self._buffer[:end]
                self._upstream.handle(self, head.split(b" ", 2)[1], body)

    def respond(self, status: int, body: bytes, headers: bytes = b"") -> None:
        self.transport.write(
            b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%b\r\n%b"
            % (status, HTTPStatus(status).phrase.encode(), len(body), headers, body)
        )

    def reset(self) -> None:
        linger_never = struct.pack("ii", 1, 0)
        raw = self.transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger_never)
        self.transport.abort()


def _fault_in(work: Work) -> str | None:
    for item in work.items:
        if item.startswith((REFUSED, HANGING)):
            return "bad_inputs" if item.startswith(REFUSED) else "hangs"
    return None


class Upstream:
    def __init__(self, behaviour: Behaviour) -> None:
        self.exchanges: set[Exchange] = set()
        self._ledger = Ledger()
        self._chat = ChatModel()
        self._rng = random.Random(1)
        self._behave(behaviour)

    def _behave(self, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._workers = asyncio.Semaphore(behaviour.workers) if behaviour.workers else nullcontext()
        self._window = SlidingWindow(behaviour.calls_per_s) if behaviour.calls_per_s else None

    def handle(self, exchange: Exchange, path: bytes, body: bytes) -> None:
        try:
            if 0 < self._behaviour.max_parsed_bytes < len(body):
                self._call(exchange, unread())
            elif path.endswith(b"/embeddings"):
                is_long = self._behaviour.max_parsed_bytes and len(body) > _LONG_LIST_BYTES
                self._call(exchange, _embed_once(body) if is_long else embed(orjson.loads(body)))
            elif path.endswith(b"/chat/completions"):
                self._call(exchange, self._chat.complete(orjson.loads(body), self._behaviour))
            elif path.endswith(b"/completions"):
                self._call(exchange, complete_prompts(orjson.loads(body), self._behaviour))
            elif path.endswith(b"/models"):
                exchange.respond(200, _MODELS)
            elif path == b"/counts":
                exchange.respond(200, orjson.dumps(self._ledger.counts))
            elif path == b"/faulted":
                exchange.respond(200, orjson.dumps(list(self._ledger.faulted)))
            elif path == b"/open":
                exchange.respond(200, orjson.dumps(self._open_calls()))
            elif path == b"/behaviour":
                self._behave(Behaviour(**orjson.loads(body)))
                exchange.respond(200, b"{}")
            else:
                exchange.respond(404, error_body("No such route", "invalid_request_error"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            exchange.respond(400, error_body(repr(error), "invalid_request_error"))

    def _open_calls(self) -> list[tuple[int, list[str]]]:
        """The caller's port and the items of each call that is being worked on."""
        return [
            (exchange.transport.get_extra_info("peername")[1], exchange.items)
            for exchange in self.exchanges
            if exchange.task and not exchange.task.done()
        ]

    def _call(self, exchange: Exchange, work: Work) -> None:
        behaviour, now_s = self._behaviour, monotonic()
        admitted = self._window is None or self._window.admit(now_s)
        headers = self._window.headers(now_s) if self._window and behaviour.reports_limit else b""
        if fault := (_fault_in(work) or self._draw_fault()) if admitted else "refused":
            self._ledger.fail(work, fault, behaviour.track_items)
            self._fail(exchange, fault, headers)
            return
        self._ledger.accept(work, behaviour.track_items)
        prefill_ms = (
            behaviour.call_ms
            + behaviour.item_ms * len(work.items)
            + behaviour.prefill_ms_per_token * (work.prompt_tokens - work.cached_tokens)
        )
        if behaviour.jitter:
            prefill_ms *= 1 + behaviour.jitter * self._rng.uniform(-1, 1)
        if prefill_ms or behaviour.decode_ms_per_token or work.events:
            exchange.items = work.items
            exchange.task = asyncio.create_task(self._work(exchange, work, prefill_ms, headers))
        else:
            exchange.respond(200, work.body, headers)

    def _draw_fault(self) -> str | None:
        behaviour, draw = self._behaviour, self._rng.random()
        for fault, share in (
            ("refused", behaviour.refused_share),
            ("errors", behaviour.error_share),
            ("resets", behaviour.reset_share),
        ):
            if draw < share:
                return fault
            draw -= share
        return None

    def _fail(self, exchange: Exchange, fault: str, headers: bytes) -> None:
        if fault == "refused":
            body = error_body("Rate limit reached for requests", "requests", "rate_limit_exceeded")
            exchange.respond(429, body, headers + b"Retry-After: 1\r\n")
        elif fault == "errors":
            status = self._rng.choice((500, 502, 503))
            exchange.respond(status, error_body("Simulated failure", "server_error"), headers)
        elif fault == "bad_inputs":
            exchange.respond(400, error_body("Invalid input", "invalid_request_error"), headers)
        elif fault == "resets":
            exchange.reset()

    async def _work(
        self, exchange: Exchange, work: Work, prefill_ms: float, headers: bytes
    ) -> None:
        token_s = self._behaviour.decode_ms_per_token / 1000
        async with self._workers:
            if not work.events:
                await asyncio.sleep(prefill_ms / 1000 + token_s * work.output_tokens)
                exchange.respond(200, work.body, headers)
                return
            await asyncio.sleep(prefill_ms / 1000)
            exchange.transport.write(_STREAM_HEAD % headers)
            *tokens, ending = work.events
            is_cut = self._behaviour.cut_share and self._rng.random() < self._behaviour.cut_share
            cut_at = self._rng.randrange(len(tokens)) if is_cut else None
            for number, event in enumerate(tokens):
                await asyncio.sleep(token_s)
                if number == cut_at:
                    self._ledger.note_fault(work, "cuts", self._behaviour.track_items)
                    exchange.reset()
                    return
                exchange.transport.write(b"%x\r\n%b\r\n" % (len(event), event))
            exchange.transport.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(ending), ending))
