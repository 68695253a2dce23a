"""A request limit that is stated per minute and enforced per second, as OpenAI's may be."""

import math
from collections import deque


class SlidingWindow:
    def __init__(self, calls_per_s: int) -> None:
        self._calls_per_s = calls_per_s
        self._admitted_s: deque[float] = deque(maxlen=calls_per_s)
        self._refilled_at_s = -math.inf

    def admit(self, now_s: float) -> bool:
        if len(self._admitted_s) == self._calls_per_s and now_s - self._admitted_s[0] < 1:
            return False
        self._admitted_s.append(now_s)
        self._refilled_at_s = max(self._refilled_at_s, now_s) + 1 / self._calls_per_s
        return True

    def headers(self, now_s: float) -> bytes:
        """They describe a minute's allowance that refills steadily, and so hide the window."""
        per_minute = 60 * self._calls_per_s
        reset_ms = round(1000 * max(0.0, self._refilled_at_s - now_s))
        remaining = per_minute - math.ceil(reset_ms * self._calls_per_s / 1000)
        reset = f"{reset_ms}ms" if reset_ms < 1000 else f"{reset_ms / 1000:g}s"
        return (
            f"x-ratelimit-limit-requests: {per_minute}\r\n"
            f"x-ratelimit-remaining-requests: {remaining}\r\n"
            f"x-ratelimit-reset-requests: {reset}\r\n"
        ).encode()
