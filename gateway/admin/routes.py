"""The admin port."""

import asyncio
import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

import orjson
from aiohttp import web

from gateway.admin.collect import collect
from gateway.admin.state import GatewayState
from gateway.admin.stats import stats
from gateway.telemetry import prometheus

_ALWAYS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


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

    async def page(_: web.Request) -> web.Response:
        html, policy = _page()
        headers = _ALWAYS | {"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
        return web.Response(text=html, content_type="text/html", headers=headers)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    app.add_routes([web.get("/metrics", metrics), web.get("/stats", document), web.get("/", page)])
    return app


def _verdict(good: bool, otherwise: str) -> web.Response:
    return web.Response(status=200 if good else 503, text=("ok" if good else otherwise) + "\n")


@cache
def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own style and script can run."""
    html = files("gateway.admin").joinpath("status.html").read_text(encoding="utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:"]
    for tag, source in re.findall(r"<(style|script)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    rules += ["base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"]
    return html, "; ".join([*rules, "require-trusted-types-for 'script'"])
