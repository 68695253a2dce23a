"""From one endpoint's 429s and rate-limit headers to the pause and the pace of its whole pool.

An endpoint's own pause only turns calls to the others. The queue pauses once all are paused.
No I/O, no clock.
"""

from collections.abc import Sequence

from gateway.pipeline.call import Call, Result
from gateway.pipeline.pacing import pace_after_429, reported_pace
from gateway.pipeline.retry import Cause
from gateway.scheduling.model import Limits, Pace
from gateway.upstream.balancing import NOTHING_LEARNED, combined_ms
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import ReportedLimits, Verdict, reported_limits
from gateway.upstream.health import MAX_EJECTION_MS

# How long a key that is out of money is left alone, if there are others.
_OUT_OF_QUOTA_MS = 60_000
# Stands for no limit in a sum of limits.
_UNLIMITED = 1e12


def pause_endpoint(
    endpoint: Endpoint, others: Sequence[Endpoint], call: Call, result: Result, now_ms: float
) -> None:
    """After a 429. The result's failure then says how long it is until any endpoint is free."""
    failure, is_temporary = result.failure, result.verdict is Verdict.RATE_LIMITED
    if not (failure and call.shares_pause):
        return
    own_ms = min(result.pause_ms, MAX_EJECTION_MS) if is_temporary else _OUT_OF_QUOTA_MS
    result.was_paused = endpoint.paused_ms(call.scope, now_ms) > 0
    endpoint.learn(call.scope, paused_until_ms=now_ms + own_ms)
    if others and failure.cause in (Cause.RATE_LIMITED, Cause.FINAL):
        pause_ms = min(each.paused_ms(call.scope, now_ms) for each in others)
        is_sooner = pause_ms < (own_ms if is_temporary else 1)
        # A pause of the longest length may stand for a longer one.
        if is_sooner and pause_ms <= min(call.max_pause_ms, _OUT_OF_QUOTA_MS):
            result.failure = failure._replace(cause=Cause.RATE_LIMITED, pause_ms=pause_ms)


def pace_from(
    endpoint: Endpoint,
    others: Sequence[Endpoint],
    call: Call,
    result: Result,
    limits: Limits,
    now_ms: float,
) -> Pace | None:
    """What the queue is to learn from a call. `others` could also have taken it."""
    permit, failure, profile = call.permit, result.failure, endpoint.profile
    assert permit
    summed = _summed(endpoint, others, call.scope, result, now_ms) if others else None
    pace = None
    if result.accepted:
        pace = reported_pace(result.headers, limits, profile, permit, summed)
    elif failure and failure.cause is Cause.RATE_LIMITED and call.shares_pause:
        if failure.pause_ms or not others:
            pace = pace_after_429(result.headers, failure.pause_ms, permit, limits, profile, summed)
        else:
            # The others carry on, but must not get this one's calls on top of their own.
            pace = reported_pace(result.headers, limits, profile, summed=summed)
        if pace and pace.fades and result.was_paused and not call.inputs:
            # Of a burst, only the first call to be refused shows how many were accepted.
            pace = Pace(pace.pause_ms)
    return _without_paused(pace, (endpoint, *others), call.scope, now_ms) if others else pace


def _summed(
    endpoint: Endpoint,
    others: Sequence[Endpoint],
    scope: str,
    result: Result,
    now_ms: float,
) -> ReportedLimits:
    """Over the endpoints that are not paused, or over all if that leaves none.

    One that has not answered yet is taken to have the same limits as this one.
    """
    reported = reported_limits(result.headers, endpoint.profile)
    rpm, tpm = reported.rpm, reported.tpm
    known = [each.learned.get(scope, NOTHING_LEARNED) for each in others]
    if rpm or tpm or (result.accepted and any(each.rpm for each in known)):
        endpoint.learn(scope, rpm=rpm or _UNLIMITED, tpm=tpm or _UNLIMITED)
    known.append(endpoint.learned.get(scope, NOTHING_LEARNED))
    free = [each for each in known if each.paused_until_ms <= now_ms] or known
    return reported._replace(
        rpm=rpm and sum(each.rpm or rpm for each in free),
        tpm=tpm and sum(each.tpm or tpm for each in free),
    )


def _without_paused(
    pace: Pace | None, endpoints: Sequence[Endpoint], scope: str, now_ms: float
) -> Pace | None:
    """The pool's limits add up those of all its endpoints, but a paused one takes no calls."""
    free = [each for each in endpoints if not each.paused_ms(scope, now_ms)] or endpoints
    call_ms, token_ms = (
        combined_ms([getattr(each, name) for each in free])
        if all(getattr(each, name) for each in endpoints)
        else 0
        for name in ("call_ms", "token_ms")
    )
    if not (call_ms or token_ms):
        return pace
    pace = pace or Pace()
    return pace._replace(call_ms=pace.call_ms or call_ms, token_ms=pace.token_ms or token_ms)
