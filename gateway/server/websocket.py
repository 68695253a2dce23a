"""Tunnelling a WebSocket: messages, pings and the close code cross unchanged."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSMsgType, web

from gateway.pipeline.request import Request
from gateway.server.respond import break_off
from gateway.upstream.client import Client

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_NORMAL_CLOSE = 1000
_CLOSE_S = 10


def is_upgrade(http: web.BaseRequest) -> bool:
    return http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket"


async def tunnel(
    http: web.BaseRequest, request: Request, client: Client, most_bytes: int
) -> web.StreamResponse:
    """Raises GatewayError if the upstream does not accept it."""
    offered = ",".join(http.headers.getall("Sec-WebSocket-Protocol", ())).split(",")
    protocols = [name.strip() for name in offered if name.strip()]
    headers = [
        header
        for header in (*request.route.headers, *request.noise)
        if not header[0].lower().startswith("sec-websocket-")
    ]
    far = await client.websocket(request.route.url, headers, protocols, most_bytes)
    try:
        near = web.WebSocketResponse(
            protocols=[far.protocol] if far.protocol else (),
            autoping=False,
            autoclose=False,
            compress=False,
            max_msg_size=most_bytes,
        )
        await near.prepare(http)
        pumps = [asyncio.create_task(_pump(*ends)) for ends in ((near, far), (far, near))]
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
        return near
    finally:
        await far.close(code=aiohttp.WSCloseCode.GOING_AWAY)


async def _pump(source: Socket, sink: Socket) -> bool:
    """Returns whether it ended with a close frame."""
    with contextlib.suppress(ConnectionError):
        while True:
            message = await source.receive()
            match message.type:
                case WSMsgType.TEXT:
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
