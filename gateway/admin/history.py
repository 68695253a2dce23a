"""The last few minutes, second by second, for the status page. Its timer measures loop lag too."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from gateway.pipeline.admission import AdmissionControl
from gateway.telemetry.metrics import LAGS_S, PRIORITIES, SIZES, WAITS_S, Metrics
from gateway.telemetry.series import OTHER, pooled, total

KEPT_S = 180

_TICK_S = 0.1
_MAX_FLOWS = 8


class Snapshot(NamedTuple):
    """The running totals at one time."""

    at_s: float
    requests: float
    calls: float
    # Requests that those calls carried.
    carried: float
    sizes: Sequence[int]
    waits: Sequence[int]
    lags: Sequence[int]
    # The mean number waiting since the snapshot before, by tenant and priority.
    queued: Sequence[tuple[str, str, float]]


class History:
    def __init__(self, metrics: Metrics, admission: AdmissionControl) -> None:
        self._metrics, self._admission = metrics, admission
        self._queued: Counter[tuple[str, str]] = Counter()
        self._ticks, self.began_s = 0, time.monotonic()
        self.snapshots = deque([self.now()], maxlen=KEPT_S + 1)

    async def run(self) -> None:
        """Runs until cancelled."""
        lag = self._metrics.loop_lag[()]
        while True:
            due_s = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            now_s = time.monotonic()
            lag.add(max(0, now_s - due_s))
            self._queued.update(self.waiting())
            self._ticks += 1
            if now_s - self.snapshots[-1].at_s >= 1 - _TICK_S / 2:
                self.snapshots.append(self.now())
                self._queued, self._ticks = Counter(), 0

    def waiting(self) -> Counter[tuple[str, str]]:
        """By tenant, as it is labelled, and priority."""
        waiting: Counter[tuple[str, str]] = Counter()
        for tenant, counts in self._admission.depth.items():
            label = self._metrics.tenant.admit(tenant)
            for priority, count in zip(PRIORITIES, counts, strict=True):
                if count:
                    waiting[label, priority] += count
        return waiting

    def now(self) -> Snapshot:
        metrics = self._metrics
        flows: Counter[tuple[str, str]] = Counter()
        for rank, ((tenant, priority), count) in enumerate(self._queued.most_common()):
            flows[tenant if rank < _MAX_FLOWS else OTHER, priority] += count
        return Snapshot(
            time.monotonic(),
            total(metrics.requests),
            total(metrics.calls),
            sum(cell.sum for cell in metrics.batch_size.series.values()),
            pooled(metrics.batch_size, SIZES),
            pooled(metrics.queue_wait, WAITS_S),
            pooled(metrics.loop_lag, LAGS_S),
            [(*flow, round(count / self._ticks, 1)) for flow, count in flows.items()],
        )
