"""The admin port."""

import asyncio
from functools import cache
from importlib.resources import files
from pathlib import PurePath

import orjson
from aiohttp import web

from gateway.admin.collect import collect
from gateway.admin.state import GatewayState
from gateway.admin.stats import stats
from gateway.telemetry import prometheus

_ALWAYS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# Only the page's own files can run, and no string can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_PAGE_HEADERS = _ALWAYS | {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def admin_app(gateway: GatewayState) -> web.Application:
    # Each scrape copies every series, so they take turns.
    scraping = asyncio.Lock()

    async def healthz(_: web.Request) -> web.Response:
        return _verdict(gateway.healthy, "a background task has stopped")

    async def readyz(_: web.Request) -> web.Response:
        # Redis has no say: its outage would take every replica out of rotation at once.
        return _verdict(gateway.ready, "starting or draining")

    async def metrics(_: web.Request) -> web.Response:
        # With every label set full, writing the text would hold up requests.
        async with scraping:
            body = await asyncio.to_thread(prometheus.render, collect(gateway))
        return web.Response(body=body, headers=_ALWAYS | {"Content-Type": prometheus.CONTENT_TYPE})

    async def document(_: web.Request) -> web.Response:
        body = orjson.dumps(stats(gateway))
        return web.Response(body=body, content_type="application/json", headers=_ALWAYS)

    async def page(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in _page_files():
            raise web.HTTPNotFound
        body, kind = _page_files()[name], _TYPES[PurePath(name).suffix]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    app.add_routes([web.get("/metrics", metrics), web.get("/stats", document)])
    app.add_routes([web.get("/", page), web.get("/page/{name}", page)])
    return app


def _verdict(good: bool, otherwise: str) -> web.Response:
    return web.Response(status=200 if good else 503, text=("ok" if good else otherwise) + "\n")


@cache
def _page_files() -> dict[str, bytes]:
    """By name. A request only ever chooses among these, and never makes a path."""
    found = files("gateway.admin").joinpath("page").iterdir()
    return {each.name: each.read_bytes() for each in found if PurePath(each.name).suffix in _TYPES}
