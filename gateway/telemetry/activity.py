"""What requests came to over a short time, in more detail than metrics can afford to keep."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gateway.telemetry.series import OTHER, Label

# Waits are binned as in DDSketch, so a percentile's error is relative: 3% at most. Short ones
# are rounded to whole milliseconds, as X-Batchgate-Queue-Ms is. The last bin starts at two days.
_WHOLE_MS, _GROWTH, _GROWING_BINS = 25, 1.06, 270
WAIT_EDGES_MS = (
    *(whole + 0.5 for whole in range(_WHOLE_MS)),
    *((_WHOLE_MS + 0.5) * _GROWTH**step for step in range(_GROWING_BINS)),
)

# A status, and the gateway's own error code or "" if the status is the upstream's.
Failure = tuple[int, str]


@dataclass(slots=True)
class TenantActivity:
    requests: int = 0
    failures: dict[Failure, int] = field(default_factory=dict)
    longest_wait_ms: float = 0
    # Of its requests that had a latency target.
    met: int = 0
    missed: int = 0

    def add(self, other: "TenantActivity") -> None:
        self.requests += other.requests
        for failure, count in other.failures.items():
            self.failures[failure] = self.failures.get(failure, 0) + count
        self.longest_wait_ms = max(self.longest_wait_ms, other.longest_wait_ms)
        self.met += other.met
        self.missed += other.missed


class Activity(dict[str, TenantActivity]):
    """Index it by a tenant's name."""

    def __init__(self, label: Label) -> None:
        self._label = label
        # By their names as the metrics have them.
        self.tenants: defaultdict[str, TenantActivity] = defaultdict(TenantActivity)
        # Requests by their wait's place among WAIT_EDGES_MS.
        self.waits: defaultdict[int, int] = defaultdict(int)

    def __missing__(self, name: str) -> TenantActivity:
        label = self._label.admit(name)
        tenant = self.tenants[label]
        if label != OTHER:
            self[name] = tenant
        return tenant

    def add(self, others: Iterable["Activity"]) -> "Activity":
        for other in others:
            for name, tenant in other.tenants.items():
                self.tenants[name].add(tenant)
            for place, count in other.waits.items():
                self.waits[place] += count
        return self

    @property
    def requests(self) -> int:
        return sum(tenant.requests for tenant in self.tenants.values())

    @property
    def failures(self) -> Counter[Failure]:
        failures: Counter[Failure] = Counter()
        for tenant in self.tenants.values():
            if tenant.failures:
                failures.update(tenant.failures)
        return failures


def wait_percentile_ms(percent: int, waits: Mapping[int, int]) -> float | None:
    """By nearest rank. None if nothing has waited."""
    left = math.ceil(percent * sum(waits.values()) / 100)
    for place in sorted(waits):
        left -= waits[place]
        if left <= 0:
            if place <= _WHOLE_MS:
                return place
            return round(WAIT_EDGES_MS[place - 1] * math.sqrt(_GROWTH), 1)
    return None
