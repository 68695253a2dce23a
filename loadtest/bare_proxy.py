"""The yardstick: the least that an aiohttp and uvloop pass-through proxy can do.

It uses the low-level server and kept-alive connections, and neither parses, logs, counts nor
streams. Run it as `python -m loadtest.bare_proxy PORT UPSTREAM_URL`.
"""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import hdrs, web

from loadtest.client import HOST


async def serve(port: int, upstream_url: str) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
    ) as session:

        async def forward(request: web.BaseRequest) -> web.Response:
            headers = request.headers.copy()
            headers.popall(hdrs.HOST, None)
            url, body = upstream_url + request.raw_path, await request.read()
            async with session.request(request.method, url, data=body, headers=headers) as reply:
                kind = {hdrs.CONTENT_TYPE: reply.headers[hdrs.CONTENT_TYPE]}
                return web.Response(status=reply.status, body=await reply.read(), headers=kind)

        loop = asyncio.get_running_loop()
        handler = web.Server(forward, access_log=None)
        server = await loop.create_server(handler, HOST, port, backlog=4096)
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
