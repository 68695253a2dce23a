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
from gateway.config.settings import MB, PREFIX, SettingError, Settings
from gateway.config.values import Address
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.keep_warm import keep_warm
from gateway.pipeline.planner import Planner
from gateway.server.handler import Handler
from gateway.telemetry.recorder import Recorder
from gateway.upstream.client import MAX_HEADER_BYTES, join_url

log = structlog.get_logger()

_BACKLOG = 4096
_POLL_S = 0.5
# Requests that were already on their way when readiness dropped get this long to arrive.
_QUIET_S = 0.5


class Gateway:
    def __init__(self, settings: Settings, config: Config, environ: Mapping[str, str]) -> None:
        self.settings, self.config, self._environ = settings, config, environ
        self.room = AdmissionControl(int(settings.max_queued_mb * MB))
        self.recorder = Recorder(debug=settings.log_level == "debug")
        self.history = History(self.recorder.metrics, self.room)
        self.handler = Handler(settings, self.room, self.recorder)
        self.services: dict[str, Planner] = {}
        self.ready = False
        # Upstreams that have left the config but may still have requests.
        self._retired: list[Planner] = []
        self._duties: dict[object, asyncio.Task[None]] = {}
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
        fleets = [service.outlet.fleet for service in self.services.values()]
        stopped = any(duty.done() for duty in self._duties.values())
        return not stopped and all(fleet.healthy for fleet in fleets if fleet)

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
        self._duties["history"] = asyncio.create_task(self.history.keep())
        if settings.config:
            self._duties["config"] = asyncio.create_task(self._follow_config(settings.config))
        self.ready = True
        default, (listen, admin) = self.config.upstreams[DEFAULT], self.addresses
        log.info(
            "started",
            version=__version__,
            listen=f"http://{listen}",
            admin=f"http://{admin}",
            upstream=str(join_url(default.shown_url, "/v1/...")),
            kind=default.profile.kind,
            queue=str(settings.redis_url or "in process"),
        )

    async def drain(self) -> None:
        """Returns when nothing is open, or the time is up."""
        self.ready, self.handler.draining = False, True
        log.info("draining", open=self.handler.open)
        for service in self._every_service():
            service.outlet.scheduler.drain()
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
        for duty in self._duties.values():
            duty.cancel()
        await asyncio.gather(*self._duties.values(), return_exceptions=True)
        await self._proxy.cleanup()
        await asyncio.gather(*(service.outlet.stop() for service in self._every_service()))
        await self._admin.cleanup()

    def _every_service(self) -> list[Planner]:
        return [*self.services.values(), *self._retired]

    def _is_busy(self) -> bool:
        transports = (connection.transport for connection in self._server.connections)
        return bool(
            self.handler.open
            # A batch may hold nothing but other replicas' requests.
            or any(service.outlet.batches for service in self._every_service())
            or any(transport and transport.get_write_buffer_size() for transport in transports)
        )

    async def _apply(self, config: Config) -> None:
        services, fresh = {}, []
        for name, upstream in config.upstreams.items():
            service = self.services.get(name)
            before = service and service.outlet.upstream
            if not (
                service and before and (before.url, before.kind) == (upstream.url, upstream.kind)
            ):
                service = Planner(upstream, self.settings, self.room, self.recorder)
                fresh.append(service)
            services[name] = service
        # Until they are in use they count as retired, so that a stop in between finds them.
        self._retired += fresh
        await asyncio.gather(*(service.outlet.scheduler.start() for service in fresh))
        self._retired = [s for s in self._every_service() if s not in services.values()]
        for service in self._retired:
            if duty := self._duties.pop(service, None):
                duty.cancel()
        for name, service in services.items():
            service.outlet.reconfigure(config.upstreams[name])
            if name != DEFAULT and service in fresh:
                self._duties[service] = asyncio.create_task(keep_warm(service))
        # Before callers' own names use up the label's values.
        for name in config.tenants:
            self.recorder.metrics.tenant.admit(name)
        self.config, self.services = config, services
        self.handler.configure(config, services)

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
            for service in [s for s in self._retired if not (s.open or s.outlet.batches)]:
                await service.outlet.stop()
                self._retired.remove(service)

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
