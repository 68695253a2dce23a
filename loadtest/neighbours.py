"""What a bad neighbour sends, and the harmless traffic that each kind is compared with."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from time import monotonic
from typing import Any, NamedTuple

import orjson

from loadtest.client import HOST, post_head
from loadtest.questions import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, MODEL, unique_text
from loadtest.simulated.behaviour import HANGING, REFUSED

# Those of the well-behaved tenant, so that the two may share calls.
DIMENSIONS = 32
LARGE_BYTES, FILE_BYTES = 8 * 2**20, 2 * 2**20
SLOW_READ_BYTES, SLOW_READ_S = 4096, 0.1


class Request(NamedTuple):
    path: str
    body: bytes
    content_type: str = "application/json"
    # The end of the body never comes.
    stalls: bool = False
    reads_slowly: bool = False


class Traffic(NamedTuple):
    per_s: float
    # Sent in turn. They are made beforehand, so that making them delays nobody's answer.
    requests: Callable[[], Sequence[Request]]


class Kind(NamedTuple):
    description: str
    bad: Traffic
    harmless: Traffic
    settle_s: float = 2


def _json(path: str, **fields: Any) -> Request:
    return Request(path, orjson.dumps({"model": MODEL, **fields}))


def _embed(texts: Any, dimensions: int, encoding: str = "base64") -> Request:
    return _json(EMBEDDINGS_PATH, input=texts, encoding_format=encoding, dimensions=dimensions)


def _chat(content: Any, **fields: Any) -> Request:
    return _json(CHAT_PATH, messages=[{"role": "user", "content": content}], **fields)


def _texts(count: int, tokens: int) -> list[str]:
    return [unique_text("list", tokens) for _ in range(count)]


def _inputs(label: str) -> list[Request]:
    return [_embed(unique_text(label), DIMENSIONS) for _ in range(100)]


def _list(count: int, tokens: int, dimensions: int) -> list[Request]:
    return [_embed(_texts(count, tokens), dimensions)]


def _generations(limit: int) -> list[Request]:
    return [
        _chat(unique_text(), max_tokens=limit),
        _json(COMPLETIONS_PATH, prompt=_texts(8, 12), max_tokens=limit),
    ]


def _dense() -> list[Request]:
    def repeated(value: bytes) -> orjson.Fragment:
        return orjson.Fragment(
            b"[%b%b]" % ((value + b",") * (LARGE_BYTES // (len(value) + 1)), value)
        )

    return [_chat(unique_text(), tools=repeated(b"[]")), _embed(repeated(b"[1]"), DIMENSIONS)]


@cache
def _image() -> list[Request]:
    url = "data:image/png;base64," + "A" * LARGE_BYTES
    return [_chat([{"type": "image_url", "image_url": {"url": url}}])]


def _uploads(stalls: bool) -> list[Request]:
    """A form is streamed to the upstream and so takes a slot. A JSON body takes memory."""
    part = b'--part\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    body = part % (b"model", MODEL.encode()) + part % (b"file", bytes(FILE_BYTES)) + b"--part--"
    form = Request("/v1/audio/transcriptions", body, "multipart/form-data; boundary=part")
    return [request._replace(stalls=stalls) for request in (form, form, *_image())]


def _large_replies(reads_slowly: bool) -> list[Request]:
    """One list is short enough to merge, and the other passes through."""
    lists = (_embed(_texts(count, 4), 3072, "float") for count in (150, 300))
    return [request._replace(reads_slowly=reads_slowly) for request in lists]


_ORDINARY = Traffic(8, partial(_inputs, "ordinary"))

KINDS = {
    "refused": Kind("refused inputs", Traffic(8, partial(_inputs, REFUSED)), _ORDINARY, 3),
    # Finding whose input hangs takes several of the upstream's timeouts.
    "hanging": Kind("hanging inputs", Traffic(8, partial(_inputs, HANGING)), _ORDINARY, 6),
    # Equal in tokens and in the size of the reply, but only one is over the cap of 2,048 items.
    "lists": Kind(
        "oversized lists",
        Traffic(1, partial(_list, 5120, 4, 768)),
        Traffic(1, partial(_list, 2048, 10, 1920)),
    ),
    "limits": Kind(
        "huge output limits",
        Traffic(4, partial(_generations, 100_000)),
        Traffic(4, partial(_generations, 16)),
    ),
    "dense": Kind("dense bodies", Traffic(1, _dense), Traffic(1, _image)),
    "stalled": Kind(
        "stalled uploads", Traffic(6, partial(_uploads, True)), Traffic(6, partial(_uploads, False))
    ),
    "slow": Kind(
        "slow reading",
        Traffic(4, partial(_large_replies, True)),
        Traffic(4, partial(_large_replies, False)),
    ),
}


class Neighbour:
    """Sends at even intervals, each request on a connection of its own, and keeps no reply."""

    def __init__(self, tenant: str, traffic: Traffic) -> None:
        self._headers = {"X-Batchgate-Tenant": tenant, "Connection": "close"}
        self._per_s, self._requests = traffic.per_s, traffic.requests()
        # How each request has ended so far: its status, "broken" or "unanswered".
        self._endings: list[str] = []

    @property
    def endings(self) -> dict[str, int]:
        return dict(Counter(self._endings))

    async def run(self, ports: Sequence[int], duration_s: float) -> None:
        """Returns when every request has ended, which some never do. Cancelling it hangs up."""
        start_s, turns = monotonic(), itertools.cycle(itertools.product(ports, self._requests))
        async with asyncio.TaskGroup() as group:
            for number in range(round(duration_s * self._per_s)):
                await asyncio.sleep(start_s + number / self._per_s - monotonic())
                self._endings.append("unanswered")
                group.create_task(self._send(number, *next(turns)))

    async def _send(self, number: int, port: int, request: Request) -> None:
        writer = None
        try:
            reader, writer = await asyncio.open_connection(HOST, port)
            size = len(request.body)
            writer.write(post_head(request.path, size, self._headers, request.content_type))
            writer.write(memoryview(request.body)[: size - 100 * request.stalls])
            self._endings[number] = (await reader.readexactly(12))[9:].decode()
            while await reader.read(SLOW_READ_BYTES if request.reads_slowly else 2**20):
                if request.reads_slowly:
                    await asyncio.sleep(SLOW_READ_S)
        except (OSError, EOFError):
            if self._endings[number] in ("unanswered", "200"):
                self._endings[number] = "broken"
        finally:
            if writer:
                writer.transport.abort()
