"""Tunnelling a WebSocket: messages, pings and the close code cross unchanged."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp
import orjson
from aiohttp import WSMsgType, web

from gateway.errors import GatewayError
from gateway.pipeline.request import Request
from gateway.pipeline.submit import Pipeline
from gateway.server.respond import break_off

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_NORMAL_CLOSE = 1000
_CLOSE_S = 10


def is_upgrade(http: web.BaseRequest) -> bool:
    return http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket"


async def tunnel(
    http: web.BaseRequest, request: Request, pipeline: Pipeline, max_bytes: int
) -> web.StreamResponse:
    """Raises GatewayError if the upstream does not accept it."""
    offered = ",".join(http.headers.getall("Sec-WebSocket-Protocol", ())).split(",")
    protocols = [name.strip() for name in offered if name.strip()]
    request.model = http.query.get("model", "")
    metered = await pipeline.open_socket(request, protocols, max_bytes)
    upstream = metered.socket

    async def admit(check: Callable[[str], Awaitable[None]], message: str) -> bool:
        """Whether the message may be passed on. If not, the client is told why."""
        try:
            await check(message)
        except GatewayError as error:
            event = request.head.route.api.error_shape(error.code, f"batchgate: {error}")
            event |= {"type": "error", "status": error.status, "headers": dict(error.headers[1:])}
            await client.send_str(orjson.dumps(event).decode())
            if check == metered.from_upstream:
                # The upstream is already at work, and only hanging up stops it.
                raise ConnectionAbortedError from None
            return False
        return True

    try:
        client = web.WebSocketResponse(
            protocols=[upstream.protocol] if upstream.protocol else (),
            autoping=False,
            autoclose=False,
            compress=False,
            max_msg_size=max_bytes,
        )
        await client.prepare(http)
        pumps = [
            asyncio.create_task(_pump(client, upstream, partial(admit, metered.from_client))),
            asyncio.create_task(_pump(upstream, client, partial(admit, metered.from_upstream))),
        ]
        try:
            done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            if done.pop().result():
                # The other side may have more to say before it answers the close.
                await asyncio.wait(pumps, timeout=_CLOSE_S)
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)
        # The only close frames are the peers' own: if one vanished, the other must see that.
        break_off(http)
        return client
    finally:
        await metered.close()


async def _pump(source: Socket, sink: Socket, admit: Callable[[str], Awaitable[bool]]) -> bool:
    """Returns whether it ended with a close frame."""
    with contextlib.suppress(ConnectionError):
        while True:
            message = await source.receive()
            match message.type:
                case WSMsgType.TEXT:
                    if await admit(message.data):
                        await sink.send_str(message.data)
                case WSMsgType.BINARY:
                    await sink.send_bytes(message.data)
                case WSMsgType.PING:
                    await sink.ping(message.data)
                case WSMsgType.PONG:
                    await sink.pong(message.data)
                case WSMsgType.CLOSE:
                    # Not `close`, which would discard what the sink has yet to say.
                    code, reason = message.data or _NORMAL_CLOSE, (message.extra or "").encode()
                    await sink.send_frame(code.to_bytes(2) + reason, WSMsgType.CLOSE)
                    return True
                case _:
                    break
    return False
