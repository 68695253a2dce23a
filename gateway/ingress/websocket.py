"""Tunnelling a WebSocket: messages, pings and the close code cross unchanged."""

import asyncio

import aiohttp
from aiohttp import WSMsgType, web

from gateway.dispatch.request import Request
from gateway.ingress.respond import break_off
from gateway.upstream.client import Client

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_NORMAL_CLOSE = 1000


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
        closing = asyncio.Event()
        async with asyncio.TaskGroup() as pumps:
            pumps.create_task(_pump(http, near, far, closing))
            pumps.create_task(_pump(http, far, near, closing))
        return near
    finally:
        await far.close(code=aiohttp.WSCloseCode.GOING_AWAY)


async def _pump(
    http: web.BaseRequest, source: Socket, sink: Socket, closing: asyncio.Event
) -> None:
    try:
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
                    # Passed on before it is answered: a client that has its answer hangs up,
                    # and that cancels this.
                    closing.set()
                    reason = (message.extra or "").encode()
                    for socket in (sink, source):
                        await socket.close(code=message.data or _NORMAL_CLOSE, message=reason)
                    return
                case _:
                    break
    except ConnectionError:
        pass
    # One side vanished without a close frame, and the other must not be told otherwise.
    if not closing.is_set():
        break_off(http)
