"""The adaptive part of the flush rule: from an upstream's replies to a Tuning. No I/O, no clock."""

from typing import NamedTuple

from gateway.scheduling.model import Grant, Tuning


class Sample(NamedTuple):
    """A call that succeeded."""

    grant: Grant
    items: int
    began_ms: float
    ended_ms: float


class Controller:
    """One per kind of work on one upstream, in each replica."""

    def __init__(self, max_size: int, max_wait_ms: float) -> None:
        self._max_size, self._max_wait_ms = max_size, max_wait_ms
        self._solo_ms = 0.0
        self.tuning = Tuning(max_size, max_wait_ms)

    def observe(self, sample: Sample) -> None:
        grant, latency_ms = sample.grant, sample.ended_ms - sample.began_ms
        if not grant.overlap or not self._solo_ms:
            self._solo_ms += (latency_ms - self._solo_ms) * (0.2 if self._solo_ms else 1)
        gap_ms = max(self._max_wait_ms, grant.call_ms)
        self.tuning = Tuning(
            self._max_size,
            self._max_wait_ms,
            open_calls=max(1, int(1.25 * self._solo_ms / gap_ms)) if gap_ms else 0,
            regroup_ms=min(self._max_wait_ms, 1 + self._solo_ms / 10),
            patience_ms=4 * self._solo_ms + self._max_wait_ms,
        )
