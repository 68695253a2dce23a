"""Writing a response to the client."""

import asyncio
import socket
import struct

import orjson
import structlog
from aiohttp import web
from multidict import istr

from gateway.apis.registry import find_route
from gateway.errors import GatewayError
from gateway.pipeline.response import Response, Stream

log = structlog.get_logger()

_MODE, _BATCH_SIZE, _REASON, _BATCH_ID, _QUEUE_MS = (
    istr(f"X-Batchgate-{name}") for name in ("Mode", "Batch-Size", "Reason", "Batch-Id", "Queue-Ms")
)


def to_http(http: web.BaseRequest, response: Response) -> web.StreamResponse:
    outgoing: web.StreamResponse
    if response.stream:
        outgoing = web.StreamResponse(status=response.status, headers=response.headers)
    else:
        body = _error_body(http, response.error) if response.error else response.body
        outgoing = web.Response(status=response.status, body=body, headers=response.headers)
    headers = outgoing.headers
    # Set, not added: the upstream may be another gateway.
    if response.reason:
        headers[_MODE] = str(response.mode)
        headers[_BATCH_SIZE] = str(response.batch_size)
        headers[_REASON] = str(response.reason)
    if response.batch_id:
        headers[_BATCH_ID] = response.batch_id
    headers[_QUEUE_MS] = str(round(response.queue_ms))
    return outgoing


def _error_body(http: web.BaseRequest, error: GatewayError) -> bytes:
    shape = find_route(http.method, http.rel_url.raw_path).api.error_shape
    return orjson.dumps(shape(error.code, f"batchgate: {error}"))


async def relay(
    http: web.BaseRequest,
    response: web.StreamResponse,
    stream: Stream,
    batch_id: str,
    stall_s: float,
) -> None:
    """Each chunk goes out as it comes, and the next is not read until the client has room."""
    if http.version < (1, 1) and response.content_length is None:
        # Only the connection's end can mark this response's.
        response.force_close()
    await response.prepare(http)
    try:
        while chunk := await stream.read():
            transport = http.transport
            if transport and transport.get_write_buffer_size() + len(chunk) > 2**15:
                # A client that has stopped reading would keep its slot for ever.
                async with asyncio.timeout(stall_s):
                    await response.write(chunk)
            else:
                await response.write(chunk)
        await response.write_eof()
    except (GatewayError, TimeoutError) as error:
        side = error.code.name if isinstance(error, GatewayError) else "client_stalled"
        log.warning("stream_broken", batch_id=batch_id, error=side)
        break_off(http, discard=isinstance(error, TimeoutError))


def break_off(http: web.BaseRequest, *, discard: bool = False) -> None:
    """End the connection without ending the response, so that it cannot pass for a whole one."""
    transport = http.transport
    if transport is None:
        return
    if http.version < (1, 1):
        # With no chunks to be left unfinished, only a reset shows it.
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    if discard:
        transport.abort()
    else:
        transport.close()
