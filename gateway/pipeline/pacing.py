"""Pacing: an upstream's configured limits, and those that its responses reveal. No I/O."""

from collections.abc import Mapping, Sequence

from gateway.config.endpoints import EndpointConfig
from gateway.config.file import Upstream
from gateway.config.profiles import Profile
from gateway.scheduling.model import Limits, Pace, Permit, spacing_ms
from gateway.upstream.faults import ReportedLimits, reported_limits

DEFAULT_PAUSE_MS = 1000
_MIN_PAUSE_MS = 50
# One 429 may be a fluke, so the spacing guessed from it has a bound.
_FIRST_GUESS_MS = 250
# Many 429s have a bound too: an overloaded upstream refuses at any pace.
# Slower limits are left to the upstream's own pauses.
_MAX_GUESS_MS = 1250
_MAX_SPACING_MS = 60_000


def limits_of(upstream: Upstream, usable: Sequence[EndpointConfig]) -> Limits:
    """The upstream's own limits, or the sums of its usable endpoints' where those are lower."""

    def lowest(name: str) -> float:
        own = [getattr(each, name) for each in usable]
        return min(filter(None, (getattr(upstream, name), all(own) and sum(own))), default=0)

    slots = int(lowest("max_in_flight"))
    reserved = min(upstream.reserved_high, max(0, slots - 1))
    return Limits(slots, reserved, spacing_ms(lowest("rpm")), spacing_ms(lowest("tpm")))


def reported_pace(
    headers: Mapping[str, str],
    configured: Limits,
    profile: Profile | None = None,
    permit: Permit | None = None,
    summed: ReportedLimits | None = None,
) -> Pace | None:
    """The pace that rate-limit headers ask for, where the operator has set none.

    `permit` is that of a call which succeeded. Headers do not slow what has been getting through.
    `summed` stands in for the headers of one endpoint among several.
    """
    rpm, tpm, nearly_spent = summed or reported_limits(headers, profile)
    call_ms = 0 if configured.call_ms else min(spacing_ms(rpm), _MAX_SPACING_MS)
    if call_ms and rpm and permit and not nearly_spent:
        if 0 < permit.learned_ms < call_ms:
            call_ms = 0
        elif permit.recent_calls - permit.overlap > rpm:
            # More than a minute's limit has been answered within seconds, so the unit is wrong.
            call_ms = min(call_ms, max(permit.recent_ms / permit.recent_calls, 1))
    token_ms = 0 if configured.token_ms or (tpm or 0) < 1000 else spacing_ms(tpm)
    return Pace(0, call_ms, token_ms) if call_ms or token_ms else None


def pace_after_429(
    headers: Mapping[str, str],
    pause_ms: float,
    permit: Permit,
    configured: Limits,
    profile: Profile | None = None,
    summed: ReportedLimits | None = None,
) -> Pace:
    pause_ms = max(pause_ms, _MIN_PAUSE_MS)
    reported = reported_pace(headers, configured, profile, summed=summed) or Pace()
    # If the first call after a pause or a lull is refused, the pace is not to blame.
    if configured.call_ms or reported.call_ms or permit.recent_calls <= 1:
        return reported._replace(pause_ms=pause_ms)
    # The recent calls were all that the upstream would take from their start to the pause's end.
    # Working from the grant keeps calls that were refused together from compounding.
    seen_ms = (permit.recent_ms + pause_ms) / (permit.recent_calls - 1)
    max_ms = min(max(_FIRST_GUESS_MS, 2 * permit.learned_ms), _MAX_GUESS_MS)
    call_ms = min(max(seen_ms, 1.25 * permit.learned_ms), max_ms)
    return Pace(pause_ms, call_ms, reported.token_ms, fades=True)
