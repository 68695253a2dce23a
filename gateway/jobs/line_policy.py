"""What becomes of a line after each response from the queue. No I/O, no clock."""

from enum import Enum, auto

from gateway.config.profiles import Profile
from gateway.errors import Code, NeverSent
from gateway.pipeline.response import Response
from gateway.upstream.faults import Fault, classify, is_bad_key

# How often a line is sent after failures that it may have caused, or been billed for.
_MAX_TRIES = 5
# When this many lines fail together the upstream is the likelier cause, so they try for longer.
_OUTAGE_LINES, _MAX_OUTAGE_TRIES = 8, 12
_FIRST_BACKOFF_S, _MAX_BACKOFF_S, _MAX_PAUSE_S = 0.5, 30, 300


class Verdict(Enum):
    FINAL = auto()
    # Nothing was processed, so the line waits for as long as it takes.
    UNAVAILABLE = auto()
    RATE_LIMITED = auto()
    # It is tried a few times.
    DOUBTFUL = auto()
    # A proxy says this in an outage, but also when the line has crashed the server behind it.
    BAD_GATEWAY = auto()
    KEY_REFUSED = auto()


def judge(response: Response, body: bytes, profile: Profile) -> Verdict:
    status, code = response.status, response.code
    if status < 400:
        return Verdict.FINAL
    if code in (Code.queue_timeout, Code.queue_full) or isinstance(response.error, NeverSent):
        return Verdict.UNAVAILABLE
    if is_bad_key(status, body, profile):
        return Verdict.KEY_REFUSED
    fault = classify(status, body, profile)
    if fault is Fault.RATE:
        return Verdict.RATE_LIMITED
    if status in (502, 503, 529) and code is not Code.upstream_unreachable:
        return Verdict.BAD_GATEWAY if status == 502 and not code else Verdict.UNAVAILABLE
    # The last is the failure of a call that the line shared, which says nothing of the line.
    is_doubtful = fault is Fault.SERVER or status == 408 or code is Code.upstream_error
    return Verdict.DOUBTFUL if is_doubtful and status != 501 else Verdict.FINAL


def counts_against_line(verdict: Verdict, failing_lines: int, *, others_succeeded: bool) -> bool:
    """`others_succeeded`: its job has had an answer since the line was first sent."""
    if verdict is Verdict.BAD_GATEWAY:
        return others_succeeded and failing_lines < _OUTAGE_LINES
    return verdict in (Verdict.DOUBTFUL, Verdict.KEY_REFUSED)


def gives_up(verdict: Verdict, doubtful_tries: int, failing_lines: int, *, holds_key: bool) -> bool:
    """`doubtful_tries` counts this one, and `failing_lines` are those of its job in back-off."""
    if verdict is Verdict.KEY_REFUSED:
        # A held key may be in the middle of its rotation, or be one bad key of a pool.
        return not holds_key or doubtful_tries >= _MAX_TRIES
    if verdict is Verdict.DOUBTFUL:
        return doubtful_tries >= (
            _MAX_TRIES if failing_lines < _OUTAGE_LINES else _MAX_OUTAGE_TRIES
        )
    if verdict is Verdict.BAD_GATEWAY:
        return doubtful_tries >= _MAX_OUTAGE_TRIES
    return verdict is Verdict.FINAL


def backoff_s(tries: int, asked_ms: float | None, jitter: float) -> float:
    """`jitter` is from 0 to 1."""
    own_s = min(_FIRST_BACKOFF_S * 2.0 ** min(tries - 1, 16), _MAX_BACKOFF_S)
    return max(own_s * (1 - jitter / 4), min((asked_ms or 0) / 1000, _MAX_PAUSE_S))
