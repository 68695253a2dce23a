"""The pipeline's one way in: `submit` takes a request and returns its response."""

import asyncio
from collections.abc import Container, Coroutine, Sequence
from functools import partial

from gateway.batching.base import parse_body
from gateway.bounded import forget_expired
from gateway.clock import now_ms
from gateway.config.file import Config, Upstream
from gateway.config.settings import MB, Settings
from gateway.errors import Code, GatewayError, NeverSent
from gateway.pipeline import allowed_models
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.aliases import Names, rename
from gateway.pipeline.auditor import Auditor
from gateway.pipeline.budget import OWN_STALL_MS, Budget, budget_bytes
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.keep_warm import keep_warm
from gateway.pipeline.latency_results import judged
from gateway.pipeline.model_list import list_models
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
        self.auditor = Auditor(settings.audit_rate, self.budget, recorder)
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
        names = None
        try:
            if len(request.body) > TINY_BODY_BYTES:
                await parse(request, needs_model=self.router.needs_model)
            elif request.body:
                request.fields = parse_body(request.body)
            if request.head.route.api.lists_models and self._changes_list(request):
                return await self._list_models(request)
            if self.router.aliases or request.head.tenant.models:
                names, planner = await self._route_by_names(request)
            else:
                planner = self.planners[self.router.pick_upstream(request)]
            target = self._target(request, planner)
        except GatewayError as error:
            return Response.of(error)
        response = await self._answer(planner, request, target)
        if planner.upstream.fallback and _is_unavailable(request, response):
            response = await self._fall_back(planner.upstream, request, names, response)
        if response.mode is Mode.DIRECT and response.reason:
            self.diagnostics.went_alone(response.reason, response.detail)
        return response

    async def route(self, request: Request) -> Upstream:
        """Where `submit` would send it, under the model's name there. Raises GatewayError."""
        await parse(request, needs_model=True)
        _, planner = await self._route_by_names(request)
        self._target(request, planner)
        return planner.upstream

    def recall(self, job_ids: Container[int]) -> None:
        """Ends the wait of these jobs' queued lines, with `queue_timeout`."""
        for planner in self._all_planners():
            planner.dispatcher.recall(job_ids)

    async def open_socket(
        self, request: Request, protocols: Sequence[str], max_bytes: int
    ) -> MeteredSocket:
        """Raises GatewayError. The caller must close it."""
        _, planner = await self._route_by_names(request, is_socket=True)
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

    async def _route_by_names(
        self, request: Request, *, is_socket: bool = False
    ) -> tuple[Names, Planner]:
        """Applies the tenant's `models` and the upstream's aliases. Returns the caller's names."""
        names = Names(self.router.model_in_body(request), request.head.route.model)
        if patterns := request.head.tenant.models:
            await allowed_models.check(request, names, patterns, self._settings.allow_paths or ())
        planner = self.planners[self.router.pick_upstream(request)]
        # It counts as open, so that a reload meanwhile does not stop its upstream.
        planner.open_requests += 1
        try:
            await rename(request, names, names.under(planner.upstream.aliases), is_socket=is_socket)
        finally:
            planner.open_requests -= 1
        return names, planner

    def _changes_list(self, request: Request) -> bool:
        has_choice = len(self.planners) > 1 or self.router.aliases or request.head.tenant.models
        return bool(has_choice) and request.head.method == "GET"

    async def _list_models(self, request: Request) -> Response:
        planners, router = self.planners, self.router
        upstreams = {name: planner.upstream for name, planner in planners.items()}
        return await list_models(
            request, router, upstreams, lambda name, each: self._ask(planners[name], each)
        )

    async def _ask(self, planner: Planner, request: Request) -> Response:
        try:
            return await self._answer(planner, request, self._target(request, planner))
        except GatewayError as error:
            return Response.of(error)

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

    async def _fall_back(
        self, first: Upstream, request: Request, names: Names | None, failed: Response
    ) -> Response:
        """`names` are the caller's own, if any upstream has aliases."""
        try:
            name = first.fallback or ""
            if names:
                aliases = self.planners[name].upstream.aliases
                await rename(request, names.under(first.aliases), names.under(aliases))
            planner = self.planners[name]
            target = self._target(request, planner)
        except (KeyError, GatewayError):
            return failed
        except asyncio.CancelledError:
            if failed.stream:
                failed.stream.close()
            raise
        if failed.stream:
            failed.stream.close()
        self._recorder.fell_back("other_upstream", wasted_calls=1)
        # Quotas count on each upstream separately.
        request.rpm_charged = False
        response = await self._answer(planner, request, target)
        if isinstance(response.error, NeverSent) and not isinstance(failed.error, NeverSent):
            response = Response.of(GatewayError(Code.upstream_unreachable))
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
        await asyncio.gather(*(planner.dispatcher.start() for planner in new))
        self._retired = [each for each in self._all_planners() if each not in planners.values()]
        for planner in self._retired:
            if task := self._keep_warm.pop(planner, None):
                task.cancel()
        for name, planner in planners.items():
            planner.reconfigure(config.upstreams[name], config.tightest_latency_ms(name))
            if planner in new:
                self._keep_warm[planner] = asyncio.create_task(keep_warm(planner, self._settings))
        self.planners, self.router = planners, Router(config)
        self._publish_endpoints()
        if not self._sweeper:
            self._sweep()

    def _publish_endpoints(self) -> None:
        pools = {name: each.dispatcher.sender.pool for name, each in self.planners.items()}
        self._recorder.endpoints_changed(
            {(name, e.label): pool.is_up(e) for name, pool in pools.items() for e in pool.endpoints}
        )

    def _sweep(self) -> None:
        forget_expired(now_ms())
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def _planner_for(self, upstream: Upstream) -> Planner:
        old = self.planners.get(upstream.name)
        if old and _continuity(old.upstream) == _continuity(upstream):
            return old
        new = Planner(
            upstream, self._settings, self.admission, self._recorder, self.diagnostics, self.auditor
        )
        new.dispatcher.watchers.append(self._publish_endpoints)
        return new

    async def stop_retired(self) -> None:
        """Stops the retired upstreams that have no requests left."""
        for planner in [each for each in self._retired if not each.is_busy]:
            await planner.dispatcher.stop()
            self._retired.remove(planner)
            self._publish_endpoints()

    def drain(self) -> None:
        """From now on no request waits for others to join its batch, and none is audited."""
        self.auditor.cancel()
        for planner in self._all_planners():
            planner.dispatcher.scheduler.drain()

    async def stop(self) -> None:
        await self.auditor.stop()
        if self._sweeper:
            self._sweeper.cancel()
        for task in self._keep_warm.values():
            task.cancel()
        await asyncio.gather(*self._keep_warm.values(), return_exceptions=True)
        await asyncio.gather(*(planner.dispatcher.stop() for planner in self._all_planners()))

    def _all_planners(self) -> list[Planner]:
        return [*self.planners.values(), *self._retired]


def _continuity(upstream: Upstream) -> tuple[object, ...]:
    """While this stays the same, a changed upstream keeps its queue and what it has learned."""
    return upstream.identity, upstream.profile, upstream.takes_callers_key


def _is_unavailable(request: Request, response: Response) -> bool:
    if request.upload:
        return False
    return response.status in (502, 503, 529) and response.code is not Code.queue_timeout
