"""Wiring: start the listeners, follow the config file, drain, and stop."""

import asyncio
import contextlib
import os
from collections.abc import Mapping

import structlog
from aiohttp import web

from gateway import __version__
from gateway.admin.history import History
from gateway.admin.routes import admin_app
from gateway.config.file import DEFAULT, Config, load_config
from gateway.config.settings import PREFIX, SettingError, Settings
from gateway.config.values import Address
from gateway.pipeline.submit import Pipeline
from gateway.server.handler import Handler
from gateway.telemetry.recorder import Recorder
from gateway.upstream.client import MAX_HEADER_BYTES
from gateway.upstream.endpoint import BaseUrl

log = structlog.get_logger()

_BACKLOG = 4096
_POLL_S = 0.5
# Requests that were already on their way when readiness dropped get this long to arrive.
_QUIET_S = 0.5


class Gateway:
    def __init__(self, settings: Settings, config: Config, environ: Mapping[str, str]) -> None:
        self.settings, self.config, self._environ = settings, config, environ
        self.recorder = Recorder(debug=settings.log_level == "debug")
        self.pipeline = Pipeline(settings, self.recorder)
        self.history = History(self.recorder.metrics, self.pipeline.admission)
        self.handler = Handler(settings, self.pipeline, self.recorder)
        self.ready = False
        self._tasks: list[asyncio.Task[None]] = []
        self._server = web.Server(
            self.handler,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._proxy = web.ServerRunner(self._server, shutdown_timeout=0.1)
        self._admin = web.AppRunner(admin_app(self), access_log=None, shutdown_timeout=0.1)

    @property
    def healthy(self) -> bool:
        return self.pipeline.healthy and not any(task.done() for task in self._tasks)

    @property
    def addresses(self) -> tuple[Address, Address]:
        """Where the proxy and the admin routes are, with the ports that were really bound."""
        return Address(*self._proxy.addresses[0][:2]), Address(*self._admin.addresses[0][:2])

    async def start(self) -> None:
        """Raises SettingError. Call `stop` either way."""
        settings = self.settings
        await self._apply(self.config)
        await _listen(self._proxy, settings.listen, "LISTEN")
        await _listen(self._admin, settings.admin_listen, "ADMIN_LISTEN")
        self._tasks.append(asyncio.create_task(self.history.run()))
        if settings.config:
            self._tasks.append(asyncio.create_task(self._follow_config(settings.config)))
        self.ready = True
        default, (listen, admin) = self.config.upstreams[DEFAULT], self.addresses
        log.info(
            "started",
            version=__version__,
            listen=f"http://{listen}",
            admin=f"http://{admin}",
            upstream=str(BaseUrl(default.shown_url).join("/v1/...")),
            kind=default.profile.kind,
            queue=str(settings.redis_url or "in process"),
        )

    async def drain(self) -> None:
        """Returns when nothing is open, or the time is up."""
        self.ready, self.handler.draining = False, True
        log.info("draining", open=self.handler.open)
        self.pipeline.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout_s):
                seen = None
                while seen != self.handler.begun or self._is_busy():
                    seen = self.handler.begun
                    await asyncio.sleep(_QUIET_S if seen else 0)
                    while self._is_busy():  # noqa: ASYNC110
                        await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self.ready = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._proxy.cleanup()
        await self.pipeline.stop()
        await self._admin.cleanup()

    def _is_busy(self) -> bool:
        transports = (connection.transport for connection in self._server.connections)
        return bool(
            self.handler.open
            or self.pipeline.is_busy
            or any(transport and transport.get_write_buffer_size() for transport in transports)
        )

    async def _apply(self, config: Config) -> None:
        await self.pipeline.configure(config)
        # Before callers' own names use up the label's values.
        for name in config.tenants:
            self.recorder.metrics.tenant.admit(name)
        self.config = config
        self.handler.configure(config)

    async def _follow_config(self, path: str) -> None:
        # Unknown at first: the file may have changed since it was read.
        applied, last = None, _stamp(path)
        while True:
            await asyncio.sleep(_POLL_S)
            stamp, settled = _stamp(path), last
            last = stamp
            # Not while it is still being written.
            if stamp == settled and stamp != applied and self.ready:
                applied = stamp
                await self._reload()
            await self.pipeline.stop_retired()

    async def _reload(self) -> None:
        try:
            config = await asyncio.to_thread(load_config, self.settings, self._environ)
            if self.config.has_keys and not config.has_keys:
                raise SettingError("it has no tenant keys left: restart to open the gateway to all")
        except SettingError as error:
            log.error("config_rejected", problem=str(error))
            self.recorder.reloaded("rejected")
            return
        if config != self.config or list(config.upstreams) != list(self.config.upstreams):
            await self._apply(config)
            self.recorder.reloaded("applied")
            log.info(
                "config_reloaded", tenants=len(config.tenants), upstreams=len(config.upstreams)
            )


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


async def _listen(runner: web.BaseRunner, address: Address, setting: str) -> None:
    await runner.setup()
    try:
        await web.TCPSite(runner, address.host, address.port, backlog=_BACKLOG).start()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SettingError(
            f"{PREFIX}{setting}={address} cannot be used ({why}): it must be a free local address"
        ) from None
