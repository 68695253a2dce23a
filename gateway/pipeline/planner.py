"""Choosing how a request reaches one upstream: from the cache, merged, or passed through."""

from dataclasses import replace
from typing import NamedTuple

import structlog

from gateway.batching.base import Batcher, BatchInput, Json
from gateway.batching.composite.policy import CompositePolicy, MergeDecision, prompt_key
from gateway.batching.lists import ListBatcher
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import MB, Settings
from gateway.pipeline import response_cache
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.cache import Cache, entry_name
from gateway.pipeline.direct import pass_through
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.list_splitting import ListRequest, is_over_cap
from gateway.pipeline.request import Request, Response
from gateway.pipeline.streams import Watched
from gateway.telemetry.recorder import Recorder

log = structlog.get_logger()


class BatchingOptions(NamedTuple):
    """How a request may be merged, going by its path, its headers and its tenant."""

    native: Batcher | None = None
    composite: Batcher | None = None
    # Whether to use `composite`: "off", "auto" or "always".
    composing: str = "off"
    # The caller asked for no merging and no cache.
    direct: bool = False


class Planner:
    def __init__(
        self, upstream: Upstream, settings: Settings, room: AdmissionControl, recorder: Recorder
    ) -> None:
        self.outlet = Dispatcher(upstream, settings, room, recorder)
        self.cache: Cache | None = None
        if settings.cache_ttl_s:
            self.cache = Cache(settings.cache_ttl_s, int(settings.cache_mb * MB), self.outlet.fleet)
        # Requests being handled, and when the last that the cache did not answer ended.
        self.open = 0
        self.used_ms = now_ms()
        self._advisor = CompositePolicy()

    async def answer(self, request: Request, body: Json | None, ways: BatchingOptions) -> Response:
        """Raises GatewayError."""
        if ways.direct or body is None or not (ways.native or ways.composite):
            return await self._direct(
                request, body, ways, "asked" if ways.direct else "unbatchable"
            )
        if (
            self.cache
            and not isinstance(ways.native, ListBatcher)
            and response_cache.is_repeatable(body)
        ):
            return await self._repeatable(self.cache, request, body, ways)
        return await self._merge(request, body, ways)

    async def _direct(
        self, request: Request, body: Json | None, ways: BatchingOptions, reason: str
    ) -> Response:
        repeat = bool(ways.native and ways.native.idempotent)
        return await pass_through(self.outlet, request, body, reason, repeat=repeat)

    async def _repeatable(
        self, cache: Cache, request: Request, body: Json, ways: BatchingOptions
    ) -> Response:
        digest = request.route.digest("answer", body)
        if digest is None:
            return await self._merge(request, body, ways)
        names = [entry_name(digest.secret, request.terms.flow.tenant)]
        [kept] = await cache.get(digest.secret, names)
        self.outlet.recorder.looked_up([kept], [request.plain])
        if kept:
            return response_cache.replayed(kept)
        reply = await self._merge(replace(request, buffered=True), body, ways)
        if kept := response_cache.keepable(reply):
            cache.put(digest.secret, names, [kept])
        return reply

    def _recognise(self, body: Json, ways: BatchingOptions) -> tuple[Batcher, BatchInput] | None:
        # A native batch gives the same answers as direct calls, so `auto` prefers it.
        composite = ways.composite if ways.composing != "off" else None
        forms = (composite, ways.native) if ways.composing == "always" else (ways.native, composite)
        try:
            for form in forms:
                if form and (job := form.recognise(body, self.outlet.profile)):
                    return form, job
        except Exception:
            log.exception("recognition_failed")
        return None

    async def _merge(self, request: Request, body: Json, ways: BatchingOptions) -> Response:
        found = self._recognise(body, ways)
        if found is None:
            return await self._direct(request, body, ways, "unbatchable")
        form, job = found
        if form.mode == "composite":
            if ways.composing == "auto":
                return await self._advised(request, body, ways, form, job)
            job.short = True
        return await self._queue(request, body, ways, form, job)

    async def _queue(
        self, request: Request, body: Json, ways: BatchingOptions, form: Batcher, job: BatchInput
    ) -> Response:
        outlet = self.outlet
        family = outlet.families.find(request, form, job, now_ms())
        if family is None:
            return await self._direct(request, body, ways, "unbatchable")
        if isinstance(form, ListBatcher) and (
            self.cache or is_over_cap(outlet, family, job, len(request.plain))
        ):
            return await ListRequest(outlet, request, family, form, job).answer(self.cache)
        return await outlet.merge(request, family, job)

    async def _advised(
        self, request: Request, body: Json, ways: BatchingOptions, form: Batcher, job: BatchInput
    ) -> Response:
        # Per tenant, so that one tenant's inputs cannot switch merging off for another.
        key = request.terms.flow.tenant + prompt_key(job)
        advice = self._advisor.decide(key, job, now_ms())
        if advice is MergeDecision.LOSING:
            reply = await self._direct(request, body, ways, "losing")
        else:
            job.short = advice is MergeDecision.MERGE
            reply = await self._queue(request, body, ways, form, job)

        def observe(whole: bool = True) -> None:
            if not whole:
                if reply.batch_size > 1:
                    self._advisor.observe_break(key, now_ms())
                return
            self._advisor.observe(
                key,
                batch_size=reply.first_size,
                fell_back=reply.first_size > 1 and reply.batch_size == 1,
                output_tokens=reply.output_tokens or None,
                now_ms=now_ms(),
            )

        if reply.stream:
            reply.stream = Watched(reply.stream, observe)
        elif reply.status == 200:
            observe()
        return reply
