"""The bad-neighbour run of `make fairness`: what one tenant's worst traffic does to another's."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from loadtest.command import Figure, show
from loadtest.load import Tally, open_loop, poisson
from loadtest.neighbours import DIMENSIONS, KINDS, Neighbour, Traffic
from loadtest.processes import Gateway
from loadtest.questions import embedding, endless
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

BACKENDS = {"local": "in process", "redis": "two replicas on one Redis"}
MAX_SLOWDOWN = 2
REQUESTS_PER_S = 200
WARM_UP_S = 1.0
HUNG_S = 15.0

UPSTREAM = Behaviour(call_ms=80, max_parsed_bytes=2**20)
SETTINGS = {
    # As in deploy/kubernetes/sidecar-deployment.yaml.
    "MAX_QUEUED_MB": 64,
    "MAX_BODY_MB": 32,
    "UPSTREAM_RPM": 3000,
    "UPSTREAM_KIND": "openai",
    "UPSTREAM_TPM": 2_000_000,
    "MAX_IN_FLIGHT": 12,
    # So that hanging inputs time out within the run.
    "UPSTREAM_TIMEOUT_S": 1,
}
NEIGHBOUR_MAX_IN_FLIGHT = 4
MAX_MEMORY_MB = 128 + 4 * 64


class Measurement(NamedTuple):
    # The well-behaved tenant's requests: all of them, and those due after the time to settle.
    whole: Tally
    settled: Tally
    neighbour_endings: dict[str, int]


def judge(name: str, harmless: Measurement, bad: Measurement) -> list[Figure]:
    harmless_ms, bad_ms = harmless.settled.percentile_ms(99), bad.settled.percentile_ms(99)
    both = harmless.whole + bad.whole
    # A harmless neighbour that is turned away costs less than it should, or is not harmless.
    endings = Counter(harmless.neighbour_endings)
    is_baseline = endings.keys() <= {"200", "unanswered"} and endings["200"] > endings["unanswered"]
    return [
        Figure(
            f"{name}, the other tenant's failures",
            f"{both.failures or 0} of {len(both.samples):,}",
            "none",
            not both.failures,
        ),
        Figure(
            f"{name}, the other tenant's p99",
            f"{bad_ms / harmless_ms:.2f} times that beside a harmless neighbour "
            f"({bad_ms:.0f} and {harmless_ms:.0f} ms, of {len(bad.settled.samples):,} requests)",
            f"at most {MAX_SLOWDOWN}",
            bad_ms <= MAX_SLOWDOWN * harmless_ms < math.inf,
        ),
        Figure(
            f"{name}, the neighbours' own requests",
            f"bad {bad.neighbour_endings}, harmless {harmless.neighbour_endings}",
            "the harmless one is served",
            is_baseline,
        ),
    ]


def judge_memory(gateways: Sequence[Gateway]) -> Figure:
    peaks_mb = [gateway.peak_memory_mb() for gateway in gateways]
    if None in peaks_mb:
        return Figure("peak memory so far", "measured only on Linux")
    peak_mb = max(filter(None, peaks_mb))
    return Figure(
        "peak memory so far", f"{peak_mb:.0f} MB", f"under {MAX_MEMORY_MB}", peak_mb < MAX_MEMORY_MB
    )


async def measure(
    ports: Sequence[int], tenant: str, traffic: Traffic, settle_s: float, duration_s: float
) -> Measurement:
    neighbour = Neighbour(tenant, traffic)
    work = endless(embedding, "good", dimensions=DIMENSIONS, headers={"X-Batchgate-Tenant": "good"})
    # Every measurement has the same arrivals once it has settled.
    times_s = poisson((REQUESTS_PER_S, settle_s), seed=2)
    times_s += [settle_s + at_s for at_s in poisson((REQUESTS_PER_S, duration_s))]
    sending = asyncio.create_task(neighbour.run(ports, settle_s + duration_s))
    loads = (
        open_loop(port, work, times_s[index :: len(ports)], HUNG_S)
        for index, port in enumerate(ports)
    )
    try:
        whole = sum(await asyncio.gather(*loads), Tally())
    finally:
        sending.cancel()
        with suppress(asyncio.CancelledError):
            await sending
    return Measurement(whole, whole.after(settle_s), neighbour.endings)


async def bad_neighbour(rig: Rig, backend: str, kinds: Sequence[str], duration_s: float) -> bool:
    # A new name for each kind, or what the gateway learned from one would shield it from the next.
    config = rig.folder / "tenants.toml"
    entry = f"[tenants.{{}}]\nmax_in_flight = {NEIGHBOUR_MAX_IN_FLIGHT}\n"
    config.write_text("".join(map(entry.format, ["harmless", *kinds])))
    upstream = await rig.simulated(UPSTREAM)
    if backend == "redis":
        gateways = await rig.fleet(2, upstream, await rig.redis(), CONFIG=config, **SETTINGS)
    else:
        gateways = [await rig.gateway(upstream, CONFIG=config, **SETTINGS)]
    ports = [gateway.port for gateway in gateways]
    print(f"A bad neighbour, {BACKENDS[backend]}, a simulated upstream. Logs: {rig.folder}")
    # The baselines come first, so that no harm that lingers can raise them.
    baselines = {
        traffic: await measure(ports, "harmless", traffic, WARM_UP_S, duration_s)
        for traffic in dict.fromkeys(KINDS[name].harmless for name in kinds)
    }
    none_missed = True
    for name in kinds:
        kind = KINDS[name]
        bad = await measure(ports, name, kind.bad, kind.settle_s, duration_s)
        figures = judge(kind.description, baselines[kind.harmless], bad)
        none_missed &= show([*figures, judge_memory(gateways)])
    return none_missed
