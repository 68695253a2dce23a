"""Writing a response to the client."""

import socket
import struct
from collections.abc import Awaitable

import orjson
import structlog
from aiohttp import hdrs, web
from aiohttp.helpers import rfc822_formatted_time
from aiohttp.http import SERVER_SOFTWARE, HttpVersion11
from multidict import CIMultiDict, istr

from gateway.apis.registry import find_route
from gateway.errors import GatewayError
from gateway.pipeline.budget import ClientWatch
from gateway.pipeline.response import Response, Stream
from gateway.pipeline.streams import CHUNK_BYTES, SOCKET_BYTES, in_chunks

log = structlog.get_logger()

# A write that leaves no more than this in the socket's buffer never waits.
_UNWATCHED_BYTES = 2**15
_MODE, _BATCH_SIZE, _REASON, _BATCH_ID, _QUEUE_MS = (
    istr(f"X-Batchgate-{name}") for name in ("Mode", "Batch-Size", "Reason", "Batch-Id", "Queue-Ms")
)


class _Success(web.StreamResponse):
    """A whole 200 on a connection that stays open: what `web.Response` sends, in fewer steps."""

    def __init__(self, response: Response) -> None:
        super().__init__(headers=response.headers)
        self._keep_alive, self._unsent = True, response.body
        headers = self._headers
        _add_own_headers(headers, response)
        headers.setdefault(hdrs.CONTENT_LENGTH, str(len(response.body)))
        headers.setdefault(hdrs.CONTENT_TYPE, "application/octet-stream")
        headers.setdefault(hdrs.DATE, rfc822_formatted_time())
        headers.setdefault(hdrs.SERVER, SERVER_SOFTWARE)

    async def prepare(self, request: web.BaseRequest) -> None:
        # aiohttp keeps a response until the next one on its connection has ended.
        body, self._unsent, writer = self._unsent, b"", request.writer
        await writer.write_headers("HTTP/1.1 200 OK", self._headers)
        await writer.write_eof(body)

    async def write_eof(self, data: bytes = b"") -> None:
        pass


def for_aiohttp(http: web.BaseRequest, response: Response, *, is_last: bool) -> web.StreamResponse:
    """For a small, whole response, which aiohttp writes once the handler has returned."""
    stays_open = http.keep_alive and http.version == HttpVersion11 and not is_last
    if stays_open and response.status == 200 and response.body and http.method == "POST":
        return _Success(response)
    return to_http(http, response, is_last=is_last)


def to_http(http: web.BaseRequest, response: Response, *, is_last: bool) -> web.StreamResponse:
    outgoing: web.StreamResponse
    if response.stream:
        outgoing = web.StreamResponse(status=response.status, headers=response.headers)
    elif len(response.body) > CHUNK_BYTES:
        # Written at once, it would be copied into the socket's buffer.
        outgoing = web.StreamResponse(status=response.status, headers=response.headers)
        outgoing.content_length = len(response.body)
    else:
        body = _error_body(http, response.error) if response.error else response.body
        outgoing = web.Response(status=response.status, body=body, headers=response.headers)
    _add_own_headers(outgoing.headers, response)
    if is_last:
        outgoing.force_close()
    return outgoing


def _add_own_headers(headers: CIMultiDict[str], response: Response) -> None:
    # Set, not added: the upstream may be another gateway.
    if response.reason:
        headers[_MODE] = str(response.mode)
        headers[_BATCH_SIZE] = str(response.batch_size)
        headers[_REASON] = str(response.reason)
    if response.batch_id:
        headers[_BATCH_ID] = response.batch_id
    headers[_QUEUE_MS] = str(round(response.queue_ms))


def _error_body(http: web.BaseRequest, error: GatewayError) -> bytes:
    shape = find_route(http.method, http.rel_url.raw_path).api.error_shape
    return orjson.dumps(shape(error.code, f"batchgate: {error}"))


async def write(
    http: web.BaseRequest, outgoing: web.StreamResponse, response: Response, watch: ClientWatch
) -> None:
    """Returns once nothing of it is left in this process. Raises ConnectionError."""
    try:
        if response.stream:
            await _relay(http, outgoing, response.stream, watch)
        else:
            await outgoing.prepare(http)
            for chunk in () if isinstance(outgoing, web.Response) else in_chunks(response.body):
                await _send(http, outgoing.write(chunk), len(chunk), watch)
        await _send(http, outgoing.write_eof(), min(len(response.body), CHUNK_BYTES), watch)
        if (transport := http.transport) and (left := transport.get_write_buffer_size()):
            low, high = transport.get_write_buffer_limits()
            transport.set_write_buffer_limits(0, 0)
            await _send(http, http.writer.drain(), left, watch)
            transport.set_write_buffer_limits(high, low)
    except (GatewayError, TimeoutError) as error:
        side = error.code.name if isinstance(error, GatewayError) else "client_stalled"
        log.warning("stream_broken", batch_id=response.batch_id, error=side)
        break_off(http, discard=isinstance(error, TimeoutError))
    finally:
        if isinstance(outgoing, web.Response):
            # aiohttp keeps a connection's last response until its next request.
            outgoing.body = None


async def _relay(
    http: web.BaseRequest, outgoing: web.StreamResponse, stream: Stream, watch: ClientWatch
) -> None:
    """Each chunk goes out as it comes, and the next is not read until the client has room."""
    if http.version < (1, 1) and outgoing.content_length is None:
        # Only the connection's end can mark this response's.
        outgoing.force_close()
    await outgoing.prepare(http)
    while chunk := await stream.read():
        transport = http.transport
        if transport and transport.get_write_buffer_size() + len(chunk) > _UNWATCHED_BYTES:
            # The socket's buffer has a copy, and the upstream's fills up meanwhile.
            held = SOCKET_BYTES + len(chunk)
            watch.claim.add(held)
            for part in in_chunks(chunk):
                await _send(http, outgoing.write(part), len(part), watch)
            watch.claim.add(-held)
        else:
            await outgoing.write(chunk)


async def _send(
    http: web.BaseRequest, writing: Awaitable[object], size: int, watch: ClientWatch
) -> None:
    transport = http.transport
    if transport and (transport.get_write_buffer_size() or size > _UNWATCHED_BYTES):
        await watch.wait(writing)
        watch.moved(size)
    else:
        await writing


def break_off(http: web.BaseRequest, *, discard: bool = False) -> None:
    """End the connection without ending the response, so that it cannot pass for a whole one."""
    transport = http.transport
    if transport is None:
        return
    if needs_reset := http.version < (1, 1):
        # With no chunks to be left unfinished, only a reset shows it. TLS must not close either.
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    if discard or needs_reset:
        transport.abort()
    else:
        transport.close()
