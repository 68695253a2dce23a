"""The pipeline's one way in: `submit` takes a request and returns its response."""

import asyncio
from collections.abc import Coroutine, Sequence
from functools import partial

from gateway.batching.base import parse_body
from gateway.bounded import forget_expired
from gateway.clock import now_ms
from gateway.config.file import DEFAULT, Config, Upstream
from gateway.config.settings import MB, Settings
from gateway.errors import Code, GatewayError
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.budget import OWN_STALL_MS, Budget, budget_bytes
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.keep_warm import keep_warm
from gateway.pipeline.latency_results import judged
from gateway.pipeline.parsing import TINY_BODY_BYTES, parse
from gateway.pipeline.planner import Planner
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.pipeline.routing import Router
from gateway.pipeline.sockets import MeteredSocket
from gateway.pipeline.target import Target
from gateway.pipeline.tenants import fleet_key
from gateway.telemetry.recorder import Recorder

_SWEEP_S = 5


class Pipeline:
    """Call `configure` before the first request, and `stop` at the end."""

    router: Router

    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._settings, self._recorder, self._fleet_key = settings, recorder, fleet_key(settings)
        self.budget = Budget(budget_bytes(settings))
        self.admission = AdmissionControl(int(settings.max_queued_mb * MB))
        self._sweeper: asyncio.TimerHandle | None = None
        self.diagnostics = Diagnostics()
        # By the name of their upstream.
        self.planners: dict[str, Planner] = {}
        # Those of upstreams that have left the config, and may still have requests.
        self._retired: list[Planner] = []
        self._keep_warm: dict[Planner, asyncio.Task[None]] = {}

    def submit(self, request: Request) -> Coroutine[None, None, Response]:
        """The response may be an error. If it has a stream, the caller must close that."""
        tenant = request.head.tenant
        if tenant.latency_ms and request.head.route.api.runs_model:
            report = partial(self._recorder.judged, tenant.name)
            return judged(self._submit(request), tenant.latency_ms, report)
        return self._submit(request)

    async def _submit(self, request: Request) -> Response:
        try:
            if len(request.body) > TINY_BODY_BYTES:
                await parse(request, needs_model=bool(self.router.patterns))
            elif request.body:
                request.fields = parse_body(request.body)
            planner = self.planners[self.router.pick_upstream(request)]
            target = self._target(request, planner)
        except GatewayError as error:
            return Response.of(error)
        response = await self._answer(planner, request, target)
        if planner.upstream.fallback and _is_unavailable(response) and not request.upload:
            response = await self._fall_back(planner.upstream.fallback, request, response)
        if response.mode is Mode.DIRECT and response.reason:
            self.diagnostics.went_alone(response.reason, request.head)
        return response

    async def open_socket(
        self, request: Request, protocols: Sequence[str], max_bytes: int
    ) -> MeteredSocket:
        """Raises GatewayError. The caller must close it."""
        planner = self.planners[self.router.pick_upstream(request)]
        target = self._target(request, planner)
        return await MeteredSocket.open(planner, request, target, protocols, max_bytes)

    def blocks_slot(self, request: Request, behind_ms: float) -> bool:
        """Whether this request, whose client has stalled, keeps another from the upstream."""
        planner, waiting = self.planners.get(request.upstream), self.admission.depth
        if not (planner and waiting and request.head.route.api.runs_model):
            return False
        sender, tenant = planner.dispatcher.sender, request.head.tenant
        if behind_ms > OWN_STALL_MS:
            # Other replicas, the tenant's own cap or the adaptive controller may be the limit.
            return bool(sender.limits.slots or tenant.name in waiting or planner.dispatcher.batches)
        is_full = 0 < sender.limits.slots - sender.limits.reserved <= sender.in_flight
        return is_full and len(waiting) > (tenant.name in waiting)

    def _target(self, request: Request, planner: Planner) -> Target:
        target = request.head.target_on(planner.upstream, self._fleet_key)
        request.upstream = planner.upstream.name
        return target

    async def _answer(self, planner: Planner, request: Request, target: Target) -> Response:
        planner.open_requests += 1
        try:
            return await planner.answer(request, target)
        except GatewayError as error:
            return Response.of(error)
        finally:
            planner.open_requests -= 1

    async def _fall_back(self, name: str, request: Request, failed: Response) -> Response:
        try:
            planner = self.planners[name]
            target = self._target(request, planner)
        except (KeyError, GatewayError):
            return failed
        if failed.stream:
            failed.stream.close()
        self._recorder.fell_back("other_upstream", wasted_calls=1)
        # Quotas count on each upstream separately.
        request.rpm_charged = False
        response = await self._answer(planner, request, target)
        if response.reason:
            response.reason = Reason.FALLBACK
        return response

    # Its life.

    @property
    def healthy(self) -> bool:
        shared = [planner.dispatcher.redis for planner in self.planners.values()]
        stopped = any(task.done() for task in self._keep_warm.values())
        return not stopped and all(redis.healthy for redis in shared if redis)

    @property
    def is_busy(self) -> bool:
        return any(planner.is_busy for planner in self._all_planners())

    async def configure(self, config: Config) -> None:
        """The new config takes effect all at once, just before this returns."""
        planners = {name: self._planner_for(each) for name, each in config.upstreams.items()}
        new = [planner for planner in planners.values() if planner not in self.planners.values()]
        # Until they are in use they count as retired, so that a stop in between finds them.
        self._retired += new
        await asyncio.gather(*(planner.dispatcher.scheduler.start() for planner in new))
        self._retired = [each for each in self._all_planners() if each not in planners.values()]
        for planner in self._retired:
            if task := self._keep_warm.pop(planner, None):
                task.cancel()
        for name, planner in planners.items():
            planner.reconfigure(config.upstreams[name], config.tightest_latency_ms(name))
            if name != DEFAULT and planner in new:
                self._keep_warm[planner] = asyncio.create_task(keep_warm(planner, self._settings))
        self.planners, self.router = planners, Router(config)
        if not self._sweeper:
            self._sweep()

    def _sweep(self) -> None:
        forget_expired(now_ms())
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def _planner_for(self, upstream: Upstream) -> Planner:
        old = self.planners.get(upstream.name)
        if old and (old.upstream.url, old.upstream.kind) == (upstream.url, upstream.kind):
            return old
        return Planner(upstream, self._settings, self.admission, self._recorder, self.diagnostics)

    async def stop_retired(self) -> None:
        """Stops the retired upstreams that have no requests left."""
        for planner in [each for each in self._retired if not each.is_busy]:
            await planner.dispatcher.stop()
            self._retired.remove(planner)

    def drain(self) -> None:
        """From now on no request waits for others to join its batch."""
        for planner in self._all_planners():
            planner.dispatcher.scheduler.drain()

    async def stop(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        for task in self._keep_warm.values():
            task.cancel()
        await asyncio.gather(*self._keep_warm.values(), return_exceptions=True)
        await asyncio.gather(*(planner.dispatcher.stop() for planner in self._all_planners()))

    def _all_planners(self) -> list[Planner]:
        return [*self.planners.values(), *self._retired]


def _is_unavailable(response: Response) -> bool:
    return response.status in (502, 503) and response.code is not Code.queue_timeout
