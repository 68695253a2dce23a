"""The last few minutes, second by second, for the status page. Its timer measures loop lag too."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.pipeline.response import Mode
from gateway.pipeline.submit import Pipeline
from gateway.telemetry.activity import Activity, TenantActivity, wait_percentile_ms
from gateway.telemetry.metrics import LAGS_S, PRIORITIES, SIZES, Metrics
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.series import OTHER, pooled, total

KEPT_S = 180
RECENT_S = 60

_TICK_S = 0.1
_MAX_FLOWS = 8


class Snapshot(NamedTuple):
    """The running totals at one time."""

    at_s: float
    requests: float
    # Requests and jobs' lines that succeeded. Those in a provider's batch have no call here.
    answered: float
    calls: float
    # Requests that those calls carried.
    carried: float
    sizes: Sequence[int]
    lags: Sequence[int]
    # Requests that went alone, by cause.
    alone: Counter[str]
    # These two are since the snapshot before. The mean number waiting is by tenant and priority.
    queued: Sequence[tuple[str, str, float]]
    activity: Activity


def rates(before: Snapshot, after: Snapshot, activity: Activity) -> dict[str, Any]:
    seconds = max(after.at_s - before.at_s, 0.1)
    return {
        "requests_per_s": round((after.requests - before.requests) / seconds, 2),
        "calls_per_s": round((after.calls - before.calls) / seconds, 2),
        "wait_ms": {f"p{rank}": wait_percentile_ms(rank, activity.waits) for rank in (50, 95, 99)},
    }


def _second(before: Snapshot, after: Snapshot) -> dict[str, Any]:
    failed: Counter[str] = Counter()
    for (status, _), count in after.activity.failures.items():
        failed[str(status)] += count
    counts = {"requests": after.activity.requests, "failed": failed, "queued": after.queued}
    return rates(before, after, after.activity) | counts


def _answered(metrics: Metrics) -> float:
    # A deferred request is also a job's line.
    requests = sum(
        cell.value
        for (_, mode, status), cell in metrics.requests.series.items()
        if status < "400" and mode not in (Mode.DEFERRED, Mode.NONE)
    )
    lines = metrics.job_lines.series.items()
    return requests + sum(cell.value for key, cell in lines if key[1:] == ("queue", "completed"))


class History:
    def __init__(self, recorder: Recorder, pipeline: Pipeline) -> None:
        self._recorder, self._metrics, self._pipeline = recorder, recorder.metrics, pipeline
        self._queued: Counter[tuple[str, str]] = Counter()
        self._ticks, self.began_s = 0, time.monotonic()
        self.snapshots = deque([self.now()], maxlen=RECENT_S + 2)
        recorder.take_activity()
        # What the charts show of each second, with the time at which it ended.
        self.seconds: deque[tuple[float, dict[str, Any]]] = deque(maxlen=KEPT_S)
        self._since_start: defaultdict[str, TenantActivity] = defaultdict(TenantActivity)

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
                self._end_second()

    def _end_second(self) -> None:
        now = self.now()
        self.seconds.append((now.at_s, _second(self.snapshots[-1], now)))
        self.snapshots.append(now)
        for name, tenant in self._recorder.take_activity().tenants.items():
            self._since_start[name].add(tenant)
        self._queued, self._ticks = Counter(), 0

    def last(self, seconds: float, now: Snapshot) -> tuple[Snapshot, Activity]:
        """The snapshot at which that time began, and what has happened since."""
        kept = [each for each in self.snapshots if now.at_s - each.at_s <= seconds]
        start, *later = [*(kept or [self.snapshots[-1]]), now]
        return start, Activity(self._metrics.tenant).add(each.activity for each in later)

    def since_start(self) -> Activity:
        """It has no waits but the latest second's."""
        activity = Activity(self._metrics.tenant).add([self._recorder.activity])
        for name, tenant in self._since_start.items():
            activity.tenants[name].add(tenant)
        return activity

    def waiting(self) -> Counter[tuple[str, str]]:
        """By tenant, as it is labelled, and priority."""
        waiting: Counter[tuple[str, str]] = Counter()
        for tenant, counts in self._pipeline.admission.depth.items():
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
            _answered(metrics),
            total(metrics.calls),
            sum(cell.sum for cell in metrics.batch_size.series.values()),
            pooled(metrics.batch_size, SIZES),
            pooled(metrics.loop_lag, LAGS_S),
            self._pipeline.diagnostics.alone.copy(),
            [(*flow, round(count / self._ticks, 1)) for flow, count in flows.items()],
            self._recorder.activity,
        )
