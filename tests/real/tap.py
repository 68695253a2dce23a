"""A relay between the gateway and a real server that records each call and changes no body."""

import contextlib
import json
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

JSON = {"Content-Type": "application/json"}


@dataclass
class Call:
    request: dict
    status: int
    reply: bytes = b""

    def events(self):
        """The JSON events that were relayed whole, if the reply is a stream."""
        lines = self.reply.split(b"\n")[:-1]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


@dataclass
class Tap:
    url: str
    calls: list[Call]


@contextlib.asynccontextmanager
async def tapped(upstream_url):
    calls = []

    async def relay(request):
        body = await request.read()
        async with session.post(upstream_url + request.path, data=body, headers=JSON) as upstream:
            call = Call(json.loads(body), upstream.status)
            calls.append(call)
            headers = {"Content-Type": upstream.headers["Content-Type"]}
            response = web.StreamResponse(status=upstream.status, headers=headers)
            # The gateway hangs up once every member of a call has its answer.
            with contextlib.suppress(ConnectionResetError):
                await response.prepare(request)
                async for piece in upstream.content.iter_any():
                    call.reply += piece
                    await response.write(piece)
            return response

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/{path:.*}", relay)
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session, TestServer(app) as server:
        yield Tap(f"http://127.0.0.1:{server.port}", calls)
