"""Tunnelling a WebSocket: messages, pings and the close code cross unchanged."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import aiohttp
import orjson
import structlog
from aiohttp import WSMsgType, web

from gateway.errors import GatewayError
from gateway.pipeline.budget import RESPONSE, Claim
from gateway.pipeline.request import Request
from gateway.pipeline.submit import Pipeline
from gateway.server.respond import break_off

log = structlog.get_logger()

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_NORMAL_CLOSE = 1000
_CLOSE_S = 10
_FRAME_BYTES = 14
# A message is held as fragments, as a whole, and as the frame that passes it on.
_COPIES = 4
# An ordinary message passes however full the budget is.
_ALWAYS_BYTES = 2**16


class _Counted:
    """Stands in for a socket's protocol, to count the messages that aiohttp is collecting."""

    def __init__(self, transport: asyncio.Transport, claim: Claim) -> None:
        self._transport, self._protocol, self._claim = transport, transport.get_protocol(), claim
        transport.set_protocol(cast("asyncio.Protocol", self))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    def data_received(self, data: bytes) -> None:
        if self._count(_COPIES * len(data)):
            cast("asyncio.Protocol", self._protocol).data_received(data)

    def buffer_updated(self, nbytes: int) -> None:
        if self._count(_COPIES * nbytes):
            cast("asyncio.BufferedProtocol", self._protocol).buffer_updated(nbytes)

    def _count(self, size: int) -> bool:
        if self._claim.size + size <= _ALWAYS_BYTES:
            self._claim.add(size)
        elif not self._claim.take(size, RESPONSE):
            log.warning("socket_over_budget")
            self._transport.abort()
            # Now, or other sockets that are read in this turn of the loop would be cut off too.
            self._claim.release()
            return False
        return True

    def passed_on(self, data: object) -> None:
        if isinstance(data, str) and not data.isascii():
            data = data.encode()
        size = len(data) if isinstance(data, str | bytes | bytearray) else 0
        # A message's fragments each have a header.
        self._claim.add(-min(_COPIES * (size + size // 16 + _FRAME_BYTES), self._claim.size))


def is_upgrade(http: web.BaseRequest) -> bool:
    return http.method == "GET" and http.headers.get("Upgrade", "").lower() == "websocket"


async def tunnel(
    http: web.BaseRequest, request: Request, claim: Claim, pipeline: Pipeline, max_bytes: int
) -> web.StreamResponse:
    """Raises GatewayError if the upstream does not accept it."""
    offered = ",".join(http.headers.getall("Sec-WebSocket-Protocol", ())).split(",")
    protocols = [name.strip() for name in offered if name.strip()]
    request.model = http.query.get("model", "")
    metered = await pipeline.open_socket(request, protocols, max_bytes)
    upstream = metered.socket

    async def refuse(error: GatewayError) -> None:
        event = request.head.route.api.error_shape(error.code, f"batchgate: {error}")
        event |= {"type": "error", "status": error.status, "headers": dict(error.headers[1:])}
        await client.send_str(orjson.dumps(event).decode())

    async def send_binary(message: bytes) -> None:
        try:
            metered.check_binary()
        except GatewayError as error:
            await refuse(error)
        else:
            await upstream.send_bytes(message)

    async def admit(check: Callable[[str], Awaitable[None]], message: str) -> str | None:
        """The message to pass on. If there is none, the client is told why."""
        try:
            await check(message)
        except GatewayError as error:
            await refuse(error)
            if check == metered.from_upstream:
                # The upstream is already at work, and only hanging up stops it.
                raise ConnectionAbortedError from None
            return None
        return metered.renamed(message) if check == metered.from_client else message

    claims = claim.another(), claim.another()
    try:
        client = web.WebSocketResponse(
            protocols=[upstream.protocol] if upstream.protocol else (),
            autoping=False,
            autoclose=False,
            compress=False,
            max_msg_size=max_bytes,
        )
        await client.prepare(http)
        # aiohttp has no public way to a client socket's transport.
        transports = http.transport, upstream._writer.transport
        sent, received = (
            _Counted(transport, own) if transport and not transport.is_closing() else None
            for transport, own in zip(transports, claims, strict=True)
        )
        from_client, from_upstream = (
            partial(admit, each) for each in (metered.from_client, metered.from_upstream)
        )
        pumps = [
            asyncio.create_task(_pump(client, upstream, from_client, send_binary, sent)),
            asyncio.create_task(
                _pump(upstream, client, from_upstream, client.send_bytes, received)
            ),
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
        for each in claims:
            each.release()
        await metered.close()


async def _pump(
    source: Socket,
    sink: Socket,
    admit: Callable[[str], Awaitable[str | None]],
    send_binary: Callable[[bytes], Awaitable[None]],
    counted: _Counted | None,
) -> bool:
    """Returns whether it ended with a close frame."""
    with contextlib.suppress(ConnectionError):
        while True:
            message = await source.receive()
            match message.type:
                case WSMsgType.TEXT:
                    if (text := await admit(message.data)) is not None:
                        await sink.send_str(text)
                    del text
                case WSMsgType.BINARY:
                    await send_binary(message.data)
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
            if counted:
                counted.passed_on(message.data)
            # Or it would be held for as long as the socket is quiet.
            del message
    return False
