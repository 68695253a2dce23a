"""Writing a reply to the client."""

import asyncio
import socket
import struct

import structlog
from aiohttp import web
from multidict import CIMultiDict

from gateway.errors import GatewayError
from gateway.pipeline.request import Response

log = structlog.get_logger()


def _headers(reply: Response) -> CIMultiDict[str]:
    headers = CIMultiDict(reply.headers)
    # Set, not added: the upstream may be another gateway.
    if reply.reason:
        headers["X-Batchgate-Mode"] = reply.mode
        headers["X-Batchgate-Batch-Size"] = str(reply.batch_size)
        headers["X-Batchgate-Reason"] = reply.reason
    if reply.batch_id:
        headers["X-Batchgate-Batch-Id"] = reply.batch_id
    headers["X-Batchgate-Queue-Ms"] = str(round(reply.queue_ms))
    return headers


def whole_response(reply: Response, path: str) -> web.Response:
    if reply.error:
        error = reply.as_error()
        reply.headers, reply.body = error.headers, error.body(path.partition("?")[0])
    return web.Response(status=reply.status, body=reply.body, headers=_headers(reply))


def streamed_response(reply: Response) -> web.StreamResponse:
    return web.StreamResponse(status=reply.status, headers=_headers(reply))


async def relay(
    http: web.BaseRequest, response: web.StreamResponse, reply: Response, stall_s: float
) -> None:
    """Each chunk goes out as it comes, and the next is not read until the client has room."""
    if http.version < (1, 1) and response.content_length is None:
        # Only the connection's end can mark this reply's.
        response.force_close()
    await response.prepare(http)
    try:
        while chunk := await reply.stream.read():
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
        log.warning("stream_broken", batch_id=reply.batch_id, error=side)
        break_off(http, discard=isinstance(error, TimeoutError))


def break_off(http: web.BaseRequest, *, discard: bool = False) -> None:
    """End the connection without ending the reply, so that the client cannot take it for whole."""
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
