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


def classify(status: int, body: bytes, profile: Profile) -> Fault:
    text = body[:_ERROR_BYTES_READ].decode(errors="replace").lower()
    marks = profile.billing_marks + (_BILLING_MARKS if status == 429 else ())
    if status == 402 or (status < 500 and any(mark in text for mark in marks)):
        return Fault.BILLING
    if status == 429:
        return Fault.CONTENT if "request too large" in text else Fault.RATE
    if status >= 500:
        return Fault.SERVER
    if status < 400 or status in (401, 403, 404, 405, 407, 410):
        return Fault.SHARED
    return Fault.CONTENT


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


def retry_after_ms(
    headers: Mapping[str, str], wall_clock_s: float, body: bytes = b""
) -> float | None:
    if (exact := _number(headers.get("retry-after-ms"))) is not None:
        return exact
    text = headers.get("retry-after", "")
    if (seconds := _number(text)) is not None:
        return seconds * 1000
    try:
        return max(0, parsedate_to_datetime(text).timestamp() - wall_clock_s) * 1000
    except (ValueError, OverflowError):
        return None


class ReportedLimits(NamedTuple):
    rpm: float | None
    tpm: float | None


def reported_limits(headers: Mapping[str, str]) -> ReportedLimits:
    rpm = _number(
        headers.get("x-ratelimit-limit-requests")
        or headers.get("anthropic-ratelimit-requests-limit")
    )
    tpm = _number(
        headers.get("x-ratelimit-limit-tokens") or headers.get("anthropic-ratelimit-tokens-limit")
    )
    if rpm and rpm < 60:
        # At under 60 a minute, a spent call takes over a second to come back. If it comes back
        # sooner, this upstream counts by the second.
        reset_ms = _duration_ms(headers.get("x-ratelimit-reset-requests", ""))
        if reset_ms is not None and reset_ms <= 1000:
            rpm *= 60
    return ReportedLimits(rpm or None, tpm or None)
