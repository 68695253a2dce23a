"""The planner chooses how a request reaches one upstream: from the cache, merged, or alone."""

import random
from collections.abc import Awaitable
from functools import partial

import structlog
from msgspec.structs import replace

from gateway.apis.base import Api
from gateway.batching import cacheable
from gateway.batching.base import Batcher, BatchInput, Json
from gateway.batching.composite.policy import CompositePolicy, MergeDecision, prompt_key
from gateway.batching.details import (
    COMPOSITE_OFF,
    NOT_JSON,
    UNREADABLE,
    Detail,
    Obstacle,
    Unbatchable,
)
from gateway.batching.lists import ListBatcher
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import MB, Settings
from gateway.errors import Code, GatewayError
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.auditor import Auditor
from gateway.pipeline.cache import Cache, entry_name
from gateway.pipeline.call import Call
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.groups import BatchGroups, capped_group
from gateway.pipeline.latency_targets import LatencyTargets
from gateway.pipeline.list_splitting import ListRequest, is_over_cap
from gateway.pipeline.parsing import keep_essentials, parse_whole
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.pipeline.streams import ObservedStream
from gateway.pipeline.target import Target
from gateway.telemetry.recorder import Recorder
from gateway.upstream.encodings import offering_readable_encodings

log = structlog.get_logger()

# A larger response waits for its session's order unread, which only a call of its own allows.
_MAX_ORDERED_BYTES = 2**21
_DETAIL = "x-batchgate-detail"
_ORDERED = Detail(Obstacle.HEADER, "x-batchgate-session")


def _without_batcher(api: Api) -> Detail:
    return COMPOSITE_OFF if api.composite else api.detail


class Planner:
    def __init__(
        self,
        upstream: Upstream,
        settings: Settings,
        admission: AdmissionControl,
        recorder: Recorder,
        diagnostics: Diagnostics,
        auditor: Auditor,
    ) -> None:
        self.upstream, self.profile = upstream, upstream.profile
        self.dispatcher = Dispatcher(upstream, settings, admission, recorder)
        self.groups = BatchGroups(upstream, settings, diagnostics)
        self.targets = LatencyTargets(settings.high_latency_ms, self.dispatcher.redis)
        self.cache: Cache | None = None
        if settings.cache_ttl_s:
            max_bytes = int(settings.cache_mb * MB)
            self.cache = Cache(settings.cache_ttl_s, max_bytes, self.dispatcher.redis, recorder)
        # Requests and WebSockets that are using this upstream.
        self.open_requests = 0
        self._settings, self._diagnostics = settings, diagnostics
        self._composite_policy, self._auditor = CompositePolicy(), auditor
        self.dispatcher.watchers.append(self._follow_slots)
        self._follow_slots()

    def _follow_slots(self) -> None:
        self.targets.slots = self.dispatcher.sender.limits.slots

    @property
    def is_busy(self) -> bool:
        # A batch may hold nothing but other replicas' requests.
        return bool(
            self.open_requests or self.dispatcher.batches or self.dispatcher.sender.in_flight
        )

    def reconfigure(self, upstream: Upstream, tightest_latency_ms: float) -> None:
        """For a change that leaves its identity and kind as they are."""
        self.targets.configured_ms = tightest_latency_ms
        if upstream != self.upstream:
            self.upstream = upstream
            self.groups.reconfigure(upstream)
            self.dispatcher.reconfigure(upstream)

    def answer(self, request: Request, target: Target) -> Awaitable[Response]:
        """Raises GatewayError. Methods that only choose are not coroutines, which saves frames."""
        api, fields = target.api, request.fields
        if not request.head.tenant.priority and api.runs_model:
            self.targets.saw_high(now_ms())
        if request.head.batching.direct:
            return self.pass_through(request, target, Reason.ASKED)
        if not (api.native or api.composite):
            return self._alone(request, target, api.detail)
        if fields is None:
            return self._alone(request, target, NOT_JSON)
        if not request.unparsed:
            return self._cache_or_merge(request, target, fields)
        if request.unparsable and api.native is request.head.route.api.native:
            return self._alone(request, target, request.unparsable)
        if self.cache or self._batchers(request, api):
            return self._parse_first(request, target)
        return self._alone(request, target, _without_batcher(api))

    async def _parse_first(self, request: Request, target: Target) -> Response:
        try:
            await parse_whole(request, target.api.native)
        except Unbatchable as refusal:
            detail = refusal.detail
        else:
            return await self._cache_or_merge(request, target, request.fields or {})
        # Not in the handler, whose traceback would keep what was parsed for the whole call.
        return await self._alone(request, target, detail)

    def _cache_or_merge(
        self, request: Request, target: Target, fields: Json
    ) -> Awaitable[Response]:
        # Lists are cached item by item, further on.
        if (
            self.cache
            and not isinstance(target.api.native, ListBatcher)
            and cacheable.is_cacheable(fields)
        ):
            return self._answer_with(self.cache, request, target, fields)
        return self._merge(request, target, fields)

    def _alone(self, request: Request, target: Target, detail: Detail) -> Awaitable[Response]:
        return self.pass_through(request, target, Reason.UNBATCHABLE, detail)

    async def pass_through(
        self, request: Request, target: Target, reason: Reason, detail: Detail | None = None
    ) -> Response:
        """A call of one, in the caller's own task. Raises GatewayError."""
        dispatcher, permit, result = self.dispatcher, None, None
        began_ms = sent_ms = now_ms()
        # In the other cases, what asked for this call still holds the parsed body.
        if request.parsed and not (request.buffered or reason in (Reason.LOSING, Reason.DRIFT)):
            keep_essentials(request, request.fields)
        if dispatcher.is_limited(request):
            try:
                permit, sent_ms = await dispatcher.permit(request), now_ms()
            except GatewayError as error:
                if error.code is Code.queue_timeout:
                    error.queue_ms = now_ms() - began_ms
                raise
        # A limit is kept only if the usage in the response can be read.
        must_read = permit or request.buffered
        headers = offering_readable_encodings(request.noise) if must_read else request.noise
        batch_id = permit.id if permit else random.randbytes(8).hex()
        body = request.upload or request.raw or None
        call = Call(batch_id, target, request.model, [request], headers, body)
        call.permit = permit
        try:
            result = await dispatcher.sender.send(call)
        finally:
            if permit and result and result.relay:
                result.relay.on_close(partial(dispatcher.scheduler.close, permit))
            elif permit:
                dispatcher.scheduler.close(permit)
        response = result.failure.response if result.failure else result.responses[0]
        assert response
        if response.error:
            response.error.queue_ms = sent_ms - began_ms if permit else 0
            raise response.error
        response.mode, response.reason, response.batch_id = Mode.DIRECT, reason, batch_id
        response.queue_ms, response.call_ms = sent_ms - began_ms, now_ms() - sent_ms
        if detail:
            # The upstream may be another gateway, with a detail of its own.
            others = [each for each in response.headers if each[0].lower() != _DETAIL]
            response.headers = [*others, ("X-Batchgate-Detail", str(detail))]
            response.detail = detail
        return response

    async def _answer_with(
        self, cache: Cache, request: Request, target: Target, fields: Json
    ) -> Response:
        digest = target.digest("answer", fields)
        if digest is None:
            return await self._merge(request, target, fields)
        names = [entry_name(digest.secret, request.flow.tenant)]
        [entry] = await cache.get(digest.secret, names, [request.estimate().input_tokens])
        if entry:
            return Response.cached(cacheable.from_entry(entry))
        response = await self._merge(replace(request, buffered=True), target, fields)
        is_own = response.status == 200 and response.mode is Mode.DIRECT
        if is_own and (entry := cacheable.to_entry(response.decoded())):
            cache.put(digest.secret, names, [entry])
        return response

    def _batchers(self, request: Request, api: Api) -> list[Batcher]:
        """Those that may take this request, the preferred one first."""
        wanted = request.head.batching.composite
        native = [api.native] if api.native and api.native.works_on(self.profile) else []
        if wanted == "off" or not api.composite:
            return native
        # A native batch gives the same answers as direct calls, so `auto` prefers it.
        return [api.composite, *native] if wanted == "always" else [*native, api.composite]

    def _recognise(
        self, request: Request, target: Target, fields: Json
    ) -> tuple[Batcher, BatchInput] | Detail:
        """If no batcher takes it, the detail is that of the one that is preferred."""
        options, detail = request.head.batching, None
        for batcher in self._batchers(request, target.api):
            try:
                batchable = batcher.read_request(fields, self.profile)
                for name, _ in target.headers if batcher.lone_headers else ():
                    if name.lower() in batcher.lone_headers:
                        raise Unbatchable(Obstacle.HEADER, name.lower())
            except Unbatchable as refusal:
                detail = detail or refusal.detail
                continue
            except Exception:
                log.exception("recognition_failed")
                return UNREADABLE
            is_forced = batcher.mode == "composite" and options.composite == "always"
            batchable.short |= is_forced or options.merge_long_answers
            return batcher, batchable
        return detail or _without_batcher(target.api)

    def _merge(self, request: Request, target: Target, fields: Json) -> Awaitable[Response]:
        found = self._recognise(request, target, fields)
        if isinstance(found, Detail):
            return self._alone(request, target, found)
        if found[0].mode == "composite" and request.head.batching.composite == "auto":
            return self._merge_if_it_pays(request, target, *found)
        return self._queue(request, target, *found)

    def _queue(
        self, request: Request, target: Target, batcher: Batcher, batchable: BatchInput
    ) -> Awaitable[Response]:
        now, targets, tenant = now_ms(), self.targets, request.head.tenant
        group = self.groups.find(request, target, batcher, batchable, now)
        if group is None:
            return self._alone(request, target, UNREADABLE)
        may_cut = False
        # How long a stream or a long answer takes cannot be told from its request.
        has_targets = targets.slots or tenant.latency_ms or now <= group.route.due_ms
        if has_targets and batchable.short and not batchable.stream:
            may_cut = targets.may_cut(group, batchable, now)
            group = capped_group(group, targets.batch_tokens(tenant, group, now))
        must_cut = is_over_cap(self.profile, group, batchable, len(request.body))
        auditor = self._auditor
        # The upstream would refuse a list over its cap, so that is sent in pieces even after drift.
        if auditor.rate and not must_cut and auditor.forbids(request, batcher, batchable):
            return self.pass_through(request, target, Reason.DRIFT)
        answering: Awaitable[Response]
        if (self.cache or may_cut or must_cut) and isinstance(batcher, ListBatcher):
            listed = ListRequest(self.dispatcher, targets, group, batcher)
            answering = listed.answer(request, batchable, self.cache)
        elif (
            request.ordered and batchable.reply_bytes > _MAX_ORDERED_BYTES and not batchable.stream
        ):
            return self._alone(request, target, _ORDERED)
        else:
            answering = self.dispatcher.batch(request, group, batchable)
        if auditor.rate:
            return auditor.watch(answering, self, request, target, batcher, batchable)
        return answering

    async def _merge_if_it_pays(
        self, request: Request, target: Target, batcher: Batcher, batchable: BatchInput
    ) -> Response:
        # Per tenant, so that one tenant's inputs cannot switch merging off for another.
        key, policy = request.flow.tenant + prompt_key(batchable), self._composite_policy
        decision = policy.decide(key, batchable, now_ms())
        if decision is MergeDecision.LOSING:
            response = await self.pass_through(request, target, Reason.LOSING)
        else:
            batchable.short = decision is MergeDecision.MERGE
            response = await self._queue(request, target, batcher, batchable)
            if decision is MergeDecision.NO_SAVING and response.reason is Reason.LONG:
                response.reason = Reason.NO_SAVING

        def observe(complete: bool) -> None:
            usage = response.usage
            if complete:
                policy.observe(
                    key,
                    batch_size=response.first_batch_size,
                    fell_back=response.first_batch_size > 1 and response.batch_size == 1,
                    output_tokens=(usage.output_tokens or None)
                    if usage and not usage.estimated
                    else None,
                    now_ms=now_ms(),
                )
            elif response.batch_size > 1:
                policy.observe_break(key, now_ms())

        if response.stream:
            response.stream = ObservedStream(response.stream, observe)
        elif response.status == 200:
            observe(True)
        return response
