"""The admin port."""

from typing import TYPE_CHECKING

from aiohttp import web

if TYPE_CHECKING:
    from gateway.app import Gateway


def admin_app(gateway: "Gateway") -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return _verdict(gateway.healthy, "a background duty has stopped")

    async def readyz(_: web.Request) -> web.Response:
        # Redis has no say: its outage would take every replica out of rotation at once.
        return _verdict(gateway.ready, "starting or draining")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app


def _verdict(good: bool, otherwise: str) -> web.Response:
    return web.Response(status=200 if good else 503, text=("ok" if good else otherwise) + "\n")
