"""Reading a merged stream into its members' pipes, and keeping their connections alive."""

import asyncio
from collections.abc import Callable

import orjson

from gateway.apis.error_shapes import ErrorShape
from gateway.apis.usage import UsageReader
from gateway.batching.base import MergedCall, SplitError, StreamChunk
from gateway.batching.sse import encode_event
from gateway.clock import now_ms
from gateway.config.profiles import Profile
from gateway.errors import Code, GatewayError
from gateway.pipeline.call import Call, Result
from gateway.pipeline.response import Response, Stream
from gateway.upstream.client import UpstreamResponse
from gateway.upstream.headers import for_rebuilt_body

# The upstream's own comments may be about any member, so the gateway sends one of its own.
KEEP_ALIVE = b": keep-alive\n\n"
_KEEP_ALIVE_MS = 1000


async def demultiplex(
    call: Call, merged: MergedCall, source: UpstreamResponse, profile: Profile, result: Result
) -> None:
    demux, pipes = merged.demux(), call.pipes
    reader = UsageReader(call.target.api.usage, source.headers)
    headers = for_rebuilt_body(source.relayed_headers)

    def write(chunks: list[StreamChunk]) -> None:
        for member, data, last in chunks:
            pipes[member].write(headers, data, last=last)

    kept_alive_ms = now_ms()
    try:
        while chunk := await source.read():
            reader.feed(chunk)
            write(demux.feed(chunk))
            # Alone, each member would have had bytes from an upstream that is at work.
            if call.keep_alive and now_ms() - kept_alive_ms >= _KEEP_ALIVE_MS:
                kept_alive_ms = now_ms()
                call.keep_alive(headers)
            # With every stream ended there is only the usage left to read. But the upstream
            # should not go on writing for callers who have gone.
            if any(pipe.abandoned for pipe in pipes) and all(pipe.ended for pipe in pipes):
                return
        write(demux.end())
    except RecursionError:
        raise SplitError("an event is nested too deeply") from None
    finally:
        for pipe in pipes:
            if pipe.opened:
                pipe.abort()
    result.accepted, result.total = True, None if profile.choice_usage else reader.finish()


class PendingStream:
    """A stream that was opened with comments before the request had its response.

    The request can still be retried. An error then comes as an event, since a status was sent.
    """

    def __init__(self, error_shape: ErrorShape, on_hang_up: Callable[[], None]) -> None:
        self._error_shape, self._on_hang_up = error_shape, on_hang_up
        self._text, self._changed = KEEP_ALIVE, asyncio.Event()
        self._rest: Stream | None = None
        self._is_resolved = False

    def keep_alive(self) -> None:
        self._text = KEEP_ALIVE
        self._changed.set()

    def resolve(self, response: Response) -> None:
        self._is_resolved, self._text = True, b""
        self._changed.set()
        is_plain = response.header("content-encoding") in ("", "identity")
        if response.status == 200 and is_plain:
            self._text = response.body
            self._rest = response.stream or _ENDED
            return
        if response.stream:
            response.stream.close()
        error = response.error or GatewayError(Code.upstream_error)
        body = response.decoded() or orjson.dumps(
            self._error_shape(error.code, f"batchgate: {error}")
        )
        self._text = encode_event(body, b"error")

    async def read(self) -> bytes:
        while not (self._text or self._is_resolved):
            self._changed.clear()
            await self._changed.wait()
        text, self._text = self._text, b""
        if text:
            return text
        if self._rest is None:
            raise GatewayError(Code.upstream_error)
        return await self._rest.read()

    def close(self) -> None:
        if self._rest:
            self._rest.close()
        elif not self._is_resolved:
            self._on_hang_up()


class _Ended:
    async def read(self) -> bytes:
        return b""

    def close(self) -> None:
        pass


_ENDED = _Ended()
