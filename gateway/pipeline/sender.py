"""What surrounds every call: choosing its endpoint, then settling it and recording it."""

from functools import partial

import msgspec

from gateway.batching.composite.savings import tokens_saved
from gateway.batching.usage import Usage
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import Settings
from gateway.pipeline.accounting import Billing, Ledger, Reading, usages_of
from gateway.pipeline.pacing import limits_of, pace_after_429, reported_pace
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode
from gateway.pipeline.retry import Cause
from gateway.pipeline.send import Call, Result, send
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.model import NO_FEEDBACK, Feedback, Pace, Permit
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.records import CLIENT_CLOSED, CallEnd, CallStart, Peer
from gateway.telemetry.traces import CallSpan
from gateway.upstream.endpoint import Endpoint

_CANCELLED = Result(Billing.UNKNOWN, CLIENT_CLOSED)
_NO_READING = Reading()


class Attempt(msgspec.Struct):
    """A call, and the terms on which it is made."""

    call: Call
    # None where no limit applies.
    permit: Permit | None
    # The adaptive controller that is to learn from it, and then what it learned.
    controller: Controller | None = None
    sample: Sample | None = None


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
        self.last_call_ms = now_ms()

    def reconfigure(self, upstream: Upstream) -> None:
        self.endpoint.api_key, self.limits = upstream.api_key, limits_of(upstream)

    async def send(self, attempt: Attempt) -> Result:
        """The permit is released when the call ends, which for a relay is when that is closed."""
        call, began_ms, result = attempt.call, now_ms(), _CANCELLED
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
            if result.relay:
                call.body = None
                result.relay.on_close(partial(self._end, attempt, result, start, span, began_ms))
            else:
                self._end(attempt, result, start, span, began_ms)

    def _end(
        self,
        attempt: Attempt,
        result: Result,
        start: CallStart,
        span: CallSpan | None,
        began_ms: float,
    ) -> None:
        call, permit, self.last_call_ms = attempt.call, attempt.permit, now_ms()
        took_ms, usages = self.last_call_ms - began_ms, []
        self.in_flight -= 1
        # A shared stream that every caller left has been paid for up to there.
        billing = Billing.PROCESSED if any(pipe.opened for pipe in call.pipes) else result.billing
        if call.target.api.runs_model and (permit or billing is Billing.PROCESSED):
            usages = _usages(call, result, billing)
            feedback = self._feedback(attempt, result, took_ms)
            self._ledger.settle(permit, call.requests, billing, usages, feedback)
        input_tokens, output_tokens = None, 0
        for usage in usages:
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

    def _feedback(self, attempt: Attempt, result: Result, took_ms: float) -> Feedback:
        """What the scheduler learns from a batch's call. It learns nothing from other calls."""
        call, permit, failure = attempt.call, attempt.permit, result.failure
        pace: Pace | None = None
        if not (permit and call.inputs):
            return NO_FEEDBACK
        if result.accepted:
            pace = reported_pace(result.headers, self.limits)
        elif failure and failure.cause is Cause.RATE_LIMITED:
            pace = pace_after_429(result.headers, failure.pause_ms, permit, self.limits)
        if not (attempt.controller and result.accepted):
            return Feedback(pace=pace)
        attempt.sample = Sample.of(permit, sum(len(each.items) for each in call.inputs), took_ms)
        attempt.controller.observe(attempt.sample, self.last_call_ms)
        return Feedback(None, len(call.inputs), attempt.controller.tuning, pace)


def _usages(call: Call, result: Result, billing: Billing) -> list[Usage]:
    """Each request's usage, or its estimate if the call was not processed."""
    size, readings = len(call.requests), result.readings
    if billing is Billing.PROCESSED and (result.relay or call.pipes):
        readings = [result.relay.reading()] if result.relay else [p.reading() for p in call.pipes]
    usages = [each.reported for each in readings if each.reported and each.complete]
    # Estimates take time, so they are made only where the upstream has left something to them.
    if len(usages) < size or result.total:
        estimates = [each.estimate(size) for each in call.inputs] or [
            each.estimate() for each in call.requests if isinstance(each, Request)
        ]
        usages = usages_of(readings or [_NO_READING] * size, estimates, result.total)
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
