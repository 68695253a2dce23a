"""What surrounds every call: choosing its endpoint, then settling it and recording it."""

from functools import partial

from gateway.batching.composite.savings import tokens_saved
from gateway.batching.usage import Usage
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import Settings
from gateway.pipeline.accounting import CallOutcome, Ledger, ObservedUsage, cost, usages_of
from gateway.pipeline.call import Call, Result
from gateway.pipeline.pacing import limits_of, pace_after_429, reported_pace
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode
from gateway.pipeline.retry import Cause
from gateway.pipeline.send import send
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.model import NO_FEEDBACK, Feedback, Pace
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.records import CLIENT_CLOSED, CallEnd, CallStart, Peer
from gateway.telemetry.traces import CallSpan
from gateway.upstream.endpoint import Endpoint

_CANCELLED = Result(CallOutcome.UNKNOWN, CLIENT_CLOSED)
_NOTHING_OBSERVED = ObservedUsage()


class Sender:
    """One upstream's."""

    def __init__(
        self, upstream: Upstream, settings: Settings, ledger: Ledger, recorder: Recorder
    ) -> None:
        self._ledger, self._recorder = ledger, recorder
        profile, silence_s = upstream.profile, settings.upstream_timeout_s
        self.endpoint = Endpoint(upstream.url, upstream.api_key, profile, silence_s)
        self.limits = limits_of(upstream)
        url = self.endpoint.url.join("/")
        self._peer = Peer(upstream.name, profile.kind, url.host or "", url.port or 0)
        self.in_flight = 0
        self.last_call_ms, self.last_success_ms = now_ms(), 0.0

    def reconfigure(self, upstream: Upstream) -> None:
        self.endpoint.api_key, self.limits = upstream.api_key, limits_of(upstream)

    async def send(self, call: Call) -> Result:
        """The permit is released when the call ends, which for a relay is when that is closed."""
        began_ms, result = now_ms(), _CANCELLED
        target, size = call.target, len(call.requests)
        start = CallStart(
            self._peer,
            target.method,
            target.api.operation,
            call.model,
            call.batch_id,
            call.mode,
            size,
        )
        span = self._recorder.call_started(start, [each.traceparent for each in call.requests])
        self.in_flight += 1
        try:
            result = await send(self.endpoint, call, span.traceparent if span else "")
            return result
        finally:
            if result.accepted:
                self.last_success_ms = now_ms()
            if result.relay:
                call.body = None
                result.relay.on_close(partial(self._end, call, result, start, span, began_ms))
            else:
                self._end(call, result, start, span, began_ms)

    def _end(
        self,
        call: Call,
        result: Result,
        start: CallStart,
        span: CallSpan | None,
        began_ms: float,
    ) -> None:
        permit, self.last_call_ms = call.permit, now_ms()
        took_ms, usages = self.last_call_ms - began_ms, []
        self.in_flight -= 1
        # A shared stream that every caller left has been paid for up to there.
        outcome = (
            CallOutcome.PROCESSED if any(pipe.opened for pipe in call.pipes) else result.outcome
        )
        if call.target.api.runs_model and (permit or outcome is CallOutcome.PROCESSED):
            usages = _usages(call, result, outcome)
        if permit:
            costs, feedback = (
                [cost(outcome, each) for each in usages],
                self._feedback(call, result, took_ms),
            )
            self._ledger.release(permit, call.requests, costs, feedback)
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

    def _feedback(self, call: Call, result: Result, took_ms: float) -> Feedback:
        """What the scheduler learns from a batch's call. It learns nothing from other calls."""
        permit, failure = call.permit, result.failure
        pace: Pace | None = None
        profile = self.endpoint.profile
        if not (permit and call.inputs):
            return NO_FEEDBACK
        if result.accepted:
            pace = reported_pace(result.headers, self.limits, profile=profile, permit=permit)
        elif failure and failure.cause is Cause.RATE_LIMITED and call.shares_pause:
            pace = pace_after_429(
                result.headers, failure.pause_ms, permit, self.limits, profile=profile
            )
        if not (call.controller and result.accepted):
            return Feedback(pace=pace)
        call.sample = Sample.of(permit, sum(len(each.items) for each in call.inputs), took_ms)
        call.controller.observe(call.sample, self.last_call_ms)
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
    retried = bool(result.failure and result.failure.cause is not Cause.FINAL)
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
