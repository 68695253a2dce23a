"""Wiring: start the listeners, follow the config, key and certificate files, drain, and stop."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import structlog
from aiohttp import web

from gateway import __version__
from gateway.admin.history import History
from gateway.admin.routes import admin_app
from gateway.admin.token import require_token
from gateway.config.certificate import Certificate, load_certificate, shown_time
from gateway.config.file import DEFAULT, Config
from gateway.config.memory import connection_bytes
from gateway.config.reloading import Reloader, Stamp
from gateway.config.settings import MB, PREFIX, SettingError, Settings, as_variables
from gateway.config.values import Address
from gateway.jobs.engine import Engine
from gateway.pipeline.submit import Pipeline
from gateway.server.handler import Handler
from gateway.server.listener import Listener, admin_cap, proxy_cap
from gateway.telemetry.recorder import Recorder
from gateway.upstream.endpoint import BaseUrl

log = structlog.get_logger()

_ADMIN_BYTES = 4 * MB
_POLL_S = 0.5
# Requests that were already on their way when readiness dropped get this long to arrive.
_QUIET_S = 0.5


class Gateway:
    def __init__(
        self,
        settings: Settings,
        config: Config,
        environ: Mapping[str, str],
        flags: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings, self.config = settings, config
        self._reloader = Reloader(settings, environ, as_variables(flags or {}), config)
        self._reload_asked = asyncio.Event()
        self.recorder = Recorder(debug=settings.log_level == "debug")
        self.pipeline = Pipeline(settings, self.recorder)
        self.history = History(self.recorder, self.pipeline)
        self.jobs = Engine(settings, self.pipeline, self.recorder) if settings.job_store else None
        self.handler = Handler(settings, self.pipeline, self.recorder, self.jobs)
        self.ready = False
        self._tasks: list[asyncio.Task[None]] = []
        self._certificate: Certificate | None = None
        admin = admin_app(self)
        admin.middlewares.append(require_token(lambda: self.config.admin_token))
        self._runners = (
            web.ServerRunner(
                web.Server(self.handler.__call__, handler_cancellation=True), shutdown_timeout=0.1
            ),
            web.AppRunner(admin, handler_cancellation=True, shutdown_timeout=0.1),
        )
        metrics, proxy_bytes = self.recorder.metrics, connection_bytes(settings) - _ADMIN_BYTES
        self.proxy = Listener("proxy", metrics, proxy_bytes, self._proxy_cap)
        self.admin = Listener("admin", metrics, _ADMIN_BYTES, admin_cap, always_admits=True)

    @property
    def healthy(self) -> bool:
        parts_are = self.pipeline.healthy and (not self.jobs or self.jobs.healthy)
        return parts_are and not any(task.done() for task in self._tasks)

    @property
    def addresses(self) -> tuple[Address, Address]:
        """Where the proxy and the admin routes are, with the ports that were really bound."""
        return self.proxy.address, self.admin.address

    async def start(self) -> None:
        """Raises SettingError. Call `stop` either way."""
        settings = self.settings
        if certificate := load_certificate(settings):
            self._present(certificate)
        await self._apply(self.config)
        if self.jobs:
            await self.jobs.start()
        await _listen(self.proxy, self._runners[0], settings.listen, "LISTEN")
        await _listen(self.admin, self._runners[1], settings.admin_listen, "ADMIN_LISTEN")
        self._tasks += [asyncio.create_task(each.run()) for each in (self.proxy, self.admin)]
        self._tasks.append(asyncio.create_task(self.history.run()))
        self._tasks.append(asyncio.create_task(self._follow_files()))
        self.ready = True
        default, (listen, admin) = self.config.upstreams[DEFAULT], self.addresses
        log.info(
            "started",
            version=__version__,
            listen=f"{'https' if certificate else 'http'}://{listen}",
            admin=f"http://{admin}",
            upstream=",".join(
                str(BaseUrl(each.shown_url).join("/v1/...")) for each in default.endpoints
            ),
            kind=default.profile.kind,
            queue=str(settings.redis_url or "in process"),
            jobs=self.jobs.store.kind if self.jobs else "off",
        )

    def reload(self) -> None:
        """Reads the files again soon, whether or not they seem to have changed."""
        self._reload_asked.set()

    async def drain(self) -> None:
        """Returns when nothing is open, or the time is up."""
        self.ready, self.handler.draining = False, True
        log.info("draining", open=self.handler.open)
        if self.jobs:
            self.jobs.drain()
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
        await self.proxy.stop()
        if self.jobs:
            await self.jobs.stop()
        await self.pipeline.stop()
        await self.admin.stop()

    def _is_busy(self) -> bool:
        has_jobs = self.jobs and self.jobs.is_busy
        return bool(self.handler.open or self.pipeline.is_busy or self.proxy.is_writing or has_jobs)

    def _proxy_cap(self) -> int:
        return proxy_cap(lambda: sum(map(sum, self.pipeline.admission.depth.values())))

    async def _apply(self, config: Config) -> None:
        await self.pipeline.configure(config)
        # Before callers' own names use up the label's values.
        for name in config.tenants:
            self.recorder.metrics.tenant.admit(name)
        self.config = config
        self.handler.configure(config)
        if self.jobs:
            self.jobs.configure(config)

    def _present(self, certificate: Certificate) -> None:
        self._certificate, self.proxy.tls = certificate, certificate.context
        for warning in certificate.warnings(datetime.now(UTC)):
            log.warning("setting", problem=warning)

    async def _follow_files(self) -> None:
        # Unknown at first: a file may have changed since it was read.
        applied: dict[str, Stamp] = {}
        last = self._reloader.stamps(self.config)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._reload_asked.wait()
            is_asked, settled = self._reload_asked.is_set(), last
            self._reload_asked.clear()
            last = self._reloader.stamps(self.config)
            # Not while one is still being written.
            if self.ready and (is_asked or applied != last == settled):
                applied = last
                await self._reload(is_asked=is_asked)
            await self.pipeline.stop_retired()

    async def _reload(self, *, is_asked: bool) -> None:
        config, problems = await asyncio.to_thread(self._reloader.reload, self.config)
        try:
            certificate = await asyncio.to_thread(load_certificate, self.settings)
        except SettingError as error:
            certificate = self._certificate
            problems.append(str(error))
        for problem in problems:
            log.error("config_rejected", problem=problem)
        if problems:
            self.recorder.reloaded("rejected")
        changes: dict[str, object] = {}
        if certificate and certificate != self._certificate:
            self._present(certificate)
            changes["certificate_expires"] = shown_time(certificate.expires)
        if config != self.config or list(config.upstreams) != list(self.config.upstreams):
            await self._apply(config)
            changes |= {"tenants": len(config.tenants), "upstreams": len(config.upstreams)}
        if changes:
            self.recorder.reloaded("applied")
            log.info("config_reloaded", **changes)
        elif is_asked and not problems:
            log.info("config_unchanged")


async def _listen(
    listener: Listener, runner: web.BaseRunner, address: Address, setting: str
) -> None:
    try:
        await listener.start(runner, address)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise SettingError(
            f"{PREFIX}{setting}={address} cannot be used ({why}): it must be a free local address"
        ) from None
