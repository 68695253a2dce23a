"""What surrounds every call: choosing its endpoint, then settling it and recording it."""

import math
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.batching.composite.savings import tokens_saved
from gateway.batching.usage import Usage
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import Settings
from gateway.pipeline.accounting import CallOutcome, ObservedUsage, cost, usages_of
from gateway.pipeline.call import Call, Result
from gateway.pipeline.failover import Failover, Owner
from gateway.pipeline.pace_log import PaceLog
from gateway.pipeline.pacing import limits_of
from gateway.pipeline.pauses import pace_from, pause_endpoint
from gateway.pipeline.placement import report_health
from gateway.pipeline.request import Request
from gateway.pipeline.resend_policy import RetryBudget
from gateway.pipeline.response import Mode
from gateway.pipeline.retry import Cause
from gateway.pipeline.send import send
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.model import NO_FEEDBACK, Feedback
from gateway.telemetry.records import CLIENT_CLOSED, CallEnd, CallStart
from gateway.telemetry.traces import CallSpan
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import Verdict
from gateway.upstream.pool import Pool

_CANCELLED = Result(CallOutcome.UNKNOWN, CLIENT_CLOSED, verdict=Verdict.UNKNOWN)
_NOTHING_OBSERVED = ObservedUsage()
_LIMITED = (Verdict.RATE_LIMITED, Verdict.OUT_OF_QUOTA)
# A tenant with a long queue timeout may wait out any pause, but cannot impose it on the others.
_MAX_SHARED_PAUSE_MS = 60_000


class Sender:
    """One upstream's."""

    # The first of the pool, which is all there is unless the pool is balanced.
    endpoint: Endpoint

    def __init__(
        self, upstream: Upstream, settings: Settings, owner: Owner, on_change: Callable[[], None]
    ) -> None:
        """Call `reconfigure` first. `on_change` is told when endpoints or limits have changed."""
        self._owner, self._ledger, self._recorder = owner, owner.ledger, owner.recorder
        self._upstream, self._on_change = upstream, on_change
        self._max_shared_pause_ms = max(_MAX_SHARED_PAUSE_MS, settings.queue_timeout_ms)
        self.profile, self.limits = upstream.profile, limits_of(upstream, upstream.endpoints)
        self.pool = Pool(upstream, settings.upstream_timeout_s, self._follow_pool)
        self.retries, self.budget, self._tries_once = 0, RetryBudget(), True
        self.in_flight, self.paces = 0, PaceLog()
        # The calls that have no reply yet, by id, each with its endpoint and its start.
        self.unanswered: dict[int, tuple[Call, Endpoint, float]] = {}
        self.last_call_ms, self.last_success_ms = now_ms(), -math.inf

    def reconfigure(self, upstream: Upstream) -> None:
        self._upstream, self.retries = upstream, upstream.retries
        self._tries_once = not (upstream.retries or upstream.is_pool)
        self.pool.reconfigure(upstream)

    def _follow_pool(self) -> None:
        self.endpoint = self.pool.endpoints[0]
        self.limits = limits_of(self._upstream, [each.config for each in self.pool.usable])
        self._on_change()

    def send(self, call: Call) -> Awaitable[Result]:
        """Await it at once. The result is that of the call's last attempt."""
        if not self._tries_once:
            return Failover(self._owner, self, call).run()
        # As `Pool.occupy`, without the cost of a call.
        endpoint = self.endpoint
        endpoint.users += 1
        endpoint.in_flight += call.target.api.runs_model
        return self.attempt(call, endpoint)

    async def attempt(self, call: Call, endpoint: Endpoint) -> Result:
        """Releases the permit and the endpoint at its end, which for a relay is its closing."""
        began_ms, result = now_ms(), _CANCELLED
        target, size = call.target, len(call.requests)
        start = CallStart(
            endpoint.peer,
            target.method,
            target.api.operation,
            call.model,
            call.batch_id,
            call.mode,
            size,
        )
        span = self._recorder.call_started(start, [each.traceparent for each in call.requests])
        self.in_flight += 1
        if runs_model := target.api.runs_model:
            endpoint.recent_calls.began(began_ms)
            self.unanswered[id(start)] = call, endpoint, began_ms
        try:
            result = await send(endpoint, call, span.traceparent if span else "")
            return result
        finally:
            now = now_ms()
            if runs_model:
                del self.unanswered[id(start)]
                endpoint.recent_calls.ended(result.verdict, result.status, began_ms, now)
            if result.accepted and endpoint.health.is_faultless and runs_model:
                # Nearly every call, so it does only what `_observe` would come to.
                self.last_success_ms = endpoint.health.succeeded_ms = now
                result.took_ms = now - began_ms
            elif result is not _CANCELLED:
                self._observe(call, result, endpoint, began_ms)
            if result.relay:
                call.body = None
                result.relay.on_close(
                    partial(self._end, call, result, endpoint, start, span, began_ms)
                )
            else:
                self._end(call, result, endpoint, start, span, began_ms)

    def _observe(self, call: Call, result: Result, endpoint: Endpoint, began_ms: float) -> None:
        now = now_ms()
        result.took_ms = now - began_ms
        if result.accepted:
            self.last_success_ms = now
        report_health(endpoint, call, result, began_ms, now)
        self.pool.follow_health(endpoint, now)
        if call.scope and result.verdict in _LIMITED:
            pause_endpoint(endpoint, self._others(call, endpoint), call, result, now)

    def _others(self, call: Call, endpoint: Endpoint) -> list[Endpoint]:
        """The other endpoints that could have taken this call."""
        if call.among:
            return []
        return [each for each in self.pool.usable if each is not endpoint]

    def _end(
        self,
        call: Call,
        result: Result,
        endpoint: Endpoint,
        start: CallStart,
        span: CallSpan | None,
        began_ms: float,
    ) -> None:
        permit, self.last_call_ms = call.permit, now_ms()
        took_ms, usages = self.last_call_ms - began_ms, []
        self.in_flight -= 1
        endpoint.last_call_ms = self.last_call_ms
        # A shared stream that every caller left has been paid for up to there.
        outcome = (
            CallOutcome.PROCESSED if any(pipe.opened for pipe in call.pipes) else result.outcome
        )
        if call.target.api.runs_model and (permit or outcome is CallOutcome.PROCESSED):
            usages = _usages(call, result, outcome)
        if permit:
            costs, feedback = (
                [cost(outcome, each) for each in usages],
                self._feedback(call, result, endpoint, took_ms),
            )
            self._ledger.release(permit, call.requests, costs, feedback)
        if endpoint.token_ms:
            endpoint.spend_tokens(
                sum(cost(outcome, each) for each in usages), self.last_call_ms, call.tokens
            )
        self.pool.release(endpoint, runs_model=call.target.api.runs_model)
        input_tokens, output_tokens = None, 0
        for payer, usage in zip(call.requests, usages, strict=False):
            if outcome is CallOutcome.PROCESSED:
                self._ledger.record(payer, usage)
            if not usage.estimated:
                input_tokens = (input_tokens or 0) + usage.input_tokens
                output_tokens += usage.output_tokens
        error = result.failure and result.failure.response.error
        # A redacted error stands for the upstream's own, whose status the result has.
        error = error if not result.headers else None
        end = CallEnd(
            error.status if error else result.status,
            error.code.name if error else "",
            took_ms,
            input_tokens,
            output_tokens,
            *_savings(call, result, usages),
        )
        self._recorder.call_ended(start, end, span)

    def _feedback(self, call: Call, result: Result, endpoint: Endpoint, took_ms: float) -> Feedback:
        """What the scheduler learns from a call that keeps to its pauses and its learned pace."""
        permit = call.permit
        if not (permit and permit.group.rules.scope):
            return NO_FEEDBACK
        others = () if self._tries_once else self._others(call, endpoint)
        pace = pace_from(endpoint, others, call, result, self.limits, self.last_call_ms)
        if pace and pace.pause_ms > self._max_shared_pause_ms:
            pace = pace._replace(pause_ms=self._max_shared_pause_ms)
        if pace:
            self.paces.note(permit.group.rules.scope, pace, self.last_call_ms)
        if not (call.controller and result.accepted):
            return Feedback(pace=pace)
        sizes = [(len(each.items), each.tokens) for each in call.inputs]
        call.sample = Sample.of(permit, sizes, took_ms)
        call.controller.observe(call.sample)
        return Feedback(None, len(call.inputs), call.controller.tuning, pace)


def _usages(call: Call, result: Result, outcome: CallOutcome) -> list[Usage]:
    """Each request's usage, or its estimate if the call was not processed."""
    size, observations = len(call.requests), result.observations
    if outcome is CallOutcome.PROCESSED and (result.relay or call.pipes):
        observations = (
            [result.relay.observed()] if result.relay else [p.observed() for p in call.pipes]
        )
    usages = [each.reported for each in observations if each.reported and each.complete]
    # Estimates take time, so they are made only where the upstream has left something to them.
    if len(usages) < size or result.total:
        estimates = [each.estimate(size) for each in call.inputs] or [
            each.estimate() for each in call.requests if isinstance(each, Request)
        ]
        usages = usages_of(observations or [_NOTHING_OBSERVED] * size, estimates, result.total)
    for response, usage in zip(result.responses, usages, strict=False):
        if response:
            response.usage = usage
    return usages


def _savings(call: Call, result: Result, usages: list[Usage]) -> tuple[int, float]:
    """The calls and tokens that this call saved, or wasted, compared with calls of one."""
    retried = bool(call.inputs and result.failure and result.failure.cause is not Cause.FINAL)
    if not call.merged:
        return -retried, 0
    answers = [pipe.opened for pipe in call.pipes] or result.responses
    answered = [each for each, answer in zip(call.inputs, answers, strict=False) if answer]
    # A call that failed for good, or that everyone left, saved nothing and wasted nothing.
    if not (answered or retried):
        return 0, 0
    input_tokens = sum(each.input_tokens for each in usages) if result.status == 200 else 0
    if not answered:
        return -1, -input_tokens
    if call.mode is Mode.COMPOSITE:
        return len(answered) - 1, tokens_saved(answered, len(call.merged.body), input_tokens)
    return len(answered) - 1, 0
