"""What an upstream's errors and rate-limit headers mean."""

import math
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import NamedTuple

from gateway.config.profiles import Profile

# The upstream says that it is down or overloaded.
OUTAGE_STATUSES = (502, 503, 504, 529)

_BILLING_MARKS = (
    "insufficient_quota",
    "billing_not_active",
    "billing_hard_limit",
    "credit_balance_exhausted",
    "usage_limit_exceeded",
    "spend_limit_exceeded",
)
# DashScope words its limit on tokens a minute as OpenAI words an empty account.
# The end of its free allowance has the same words, but is not temporary.
_TEMPORARY_QUOTA = re.compile(r"error-code#token-limit|allocated quota exceeded")
# In Google's RetryInfo. Quoted input cannot match, because its quotes are escaped.
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"(\d{1,9}(?:\.\d{1,9})?)s"')
_MINUTE_MS = 60_000
_REQUEST_LIMITS = (
    "x-ratelimit-limit-requests",
    "anthropic-ratelimit-requests-limit",
    "x-ratelimit-limit-req-minute",
)
_REQUESTS_LEFT = (
    "x-ratelimit-remaining-requests",
    "anthropic-ratelimit-requests-remaining",
    "x-ratelimit-remaining-req-minute",
)
_TOKEN_LIMITS = (
    "x-ratelimit-limit-tokens",
    "anthropic-ratelimit-tokens-limit",
    "x-ratelimit-limit-tokens-minute",
)
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)")
_UNIT_MS = {"ms": 1, "s": 1000, "": 1000, "m": 60_000, "h": 3_600_000}
_ERROR_BYTES_READ = 2**14


class Fault(Enum):
    # One item, or the call's size, may be the cause.
    CONTENT = auto()
    # One item, or an outage.
    SERVER = auto()
    # The key, the model or the route: it would be the same for every request.
    SHARED = auto()
    BILLING = auto()
    # Waiting will help.
    RATE = auto()


class Verdict(Enum):
    """What a call showed of its endpoint."""

    # With success, or with an error that any endpoint would give.
    ANSWERED = auto()
    NEVER_SENT = auto()
    # The request may have been processed in the next two cases.
    LOST = auto()
    SILENT = auto()
    SERVER_ERROR = auto()
    # These two are about a key that the gateway holds.
    KEY_REFUSED = auto()
    UNPAID = auto()
    # A 429 that waiting will help with, and one that it will not.
    RATE_LIMITED = auto()
    OUT_OF_QUOTA = auto()
    # The caller or the gateway ended the call.
    UNKNOWN = auto()


def judge(status: int, body: bytes, profile: Profile, *, holds_key: bool) -> Verdict:
    """For an error status."""
    fault = classify(status, body, profile)
    if fault is Fault.RATE:
        return Verdict.RATE_LIMITED
    if fault is Fault.SERVER:
        return Verdict.SERVER_ERROR
    if fault is Fault.BILLING and status == 429:
        return Verdict.OUT_OF_QUOTA
    if holds_key and fault is Fault.BILLING:
        return Verdict.UNPAID
    is_refused = holds_key and is_bad_key(status, body, profile)
    return Verdict.KEY_REFUSED if is_refused else Verdict.ANSWERED


def classify(status: int, body: bytes, profile: Profile) -> Fault:
    text = body[:_ERROR_BYTES_READ].decode(errors="replace").lower()
    if status == 429 and _TEMPORARY_QUOTA.search(text) and "free allocated" not in text:
        return Fault.RATE
    marks = profile.billing_marks + (_BILLING_MARKS if status == 429 else ())
    if status == 402 or (status < 500 and any(mark in text for mark in marks)):
        return Fault.BILLING
    if status == 429:
        return Fault.CONTENT if "request too large" in text else Fault.RATE
    if status >= 500 or status in profile.server_statuses:
        return Fault.SERVER
    if status < 400 or status in (403, 404, 405, 407, 410) or is_bad_key(status, body, profile):
        return Fault.SHARED
    return Fault.CONTENT


def is_bad_key(status: int, body: bytes, profile: Profile) -> bool:
    if status != 400:
        return status == 401
    # Without its escaped quotes, a quote of a caller's input cannot pass for a string's start.
    text = body[:_ERROR_BYTES_READ].decode(errors="replace").lower().replace('\\"', "")
    return any(f'"{mark}' in text for mark in profile.bad_key_marks)


def is_about_tokens(status: int, body: bytes) -> bool:
    """Whether a refusal for size is about tokens or bytes rather than the number of items."""
    text = body[:_ERROR_BYTES_READ].lower()
    counted = any(word in text for word in (b"batch size", b"items", b"inputs"))
    return status == 429 or (not counted and (status == 413 or b"token" in text))


def _number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _duration_ms(text: str) -> float | None:
    """Durations as OpenAI writes them: 20ms, 1.5s, 6m0s."""
    parts = _DURATION.findall(text[:64])
    if not parts or "".join(map("".join, parts)) != text:
        return None
    return sum(float(amount) * _UNIT_MS[unit] for amount, unit in parts)


def _retry_after_header_ms(text: str, wall_clock_s: float) -> float:
    if (seconds := _number(text)) is not None:
        return seconds * 1000
    try:
        return (parsedate_to_datetime(text).timestamp() - wall_clock_s) * 1000
    except (ValueError, OverflowError):
        return 0


def retry_after_ms(
    headers: Mapping[str, str], wall_clock_s: float, body: bytes = b""
) -> float | None:
    """How long a refusal asks us to wait. None if it does not say, or says only zero."""
    delay = _RETRY_DELAY.search(body, 0, _ERROR_BYTES_READ)
    exact_ms = max(
        _number(headers.get("retry-after-ms")) or 0, float(delay[1]) * 1000 if delay else 0
    )
    coarse_ms = _retry_after_header_ms(headers.get("retry-after", ""), wall_clock_s)
    # The longer hint holds, unless it is the shorter one rounded up to seconds. Nor is a wait of
    # over a minute believed against a shorter one: trying costs a call, and believing a failure.
    if exact_ms and not exact_ms + 1000 <= coarse_ms <= _MINUTE_MS:
        return exact_ms
    return coarse_ms if coarse_ms > 0 else None


class ReportedLimits(NamedTuple):
    rpm: float | None
    tpm: float | None
    # Under a quarter of the request limit is left.
    nearly_spent: bool = False


def _first_number(headers: Mapping[str, str], names: tuple[str, ...]) -> float | None:
    for name in names:
        if name in headers:
            return _number(headers[name])
    return None


def _per_minute(limit: float, period_s: float) -> float | None:
    """None for the budget of an hour or a day, which says nothing about how fast it may go."""
    return limit * 60 / period_s if period_s <= 60 else None


def _request_period_s(
    headers: Mapping[str, str], limit: float, left: float | None, profile: Profile | None
) -> float:
    """The time that a request limit is for. Infinite if it is long, or cannot be known."""
    if stated_s := _number(headers.get("x-ratelimit-renewalperiod-requests")):
        return stated_s
    if profile and profile.unknown_request_period:
        return math.inf
    reset_ms = _duration_ms(headers.get("x-ratelimit-reset-requests", ""))
    if reset_ms is None:
        return 60
    # Groq's limit is for a day, which shows in how slowly the spent calls come back.
    spent = 0 if left is None else limit - left
    if reset_ms > 2 * _MINUTE_MS or (spent > 0 and reset_ms * limit / spent > 6 * _UNIT_MS["h"]):
        return math.inf
    # At under 60 a minute, a spent call takes over a second to come back. If it comes back
    # sooner, this upstream counts by the second.
    return 1 if limit < 60 and reset_ms <= 1000 else 60


def reported_limits(headers: Mapping[str, str], profile: Profile | None = None) -> ReportedLimits:
    requests, tokens = (
        _first_number(headers, _REQUEST_LIMITS),
        _first_number(headers, _TOKEN_LIMITS),
    )
    tpm = None
    if tokens:
        tpm = _per_minute(tokens, _number(headers.get("x-ratelimit-renewalperiod-tokens")) or 60)
    if not requests:
        return ReportedLimits(None, tpm)
    left = _first_number(headers, _REQUESTS_LEFT)
    rpm = _per_minute(requests, _request_period_s(headers, requests, left, profile))
    return ReportedLimits(rpm, tpm, left is not None and left < requests / 4)
