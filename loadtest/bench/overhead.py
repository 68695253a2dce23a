"""What a request costs in CPU, time and memory, in front of an instant simulated upstream."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from statistics import median
from time import monotonic
from typing import NamedTuple

from loadtest.bench.row import Pace, Panel, Result, at_most
from loadtest.command import Figure
from loadtest.load import Crowd, RunError, Tally, closed_loop, crowd
from loadtest.processes import Server
from loadtest.questions import Workload, chat, embedding, endless, unique_text
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

CALLERS = 128
MEMORY_LIMIT_MB = 130
CHURN_REQUESTS = 500_000
CHURN_WITHIN_S = 600


class Cost(NamedTuple):
    cpu_us: list[float]  # A request, for each of the servers that were asked about.
    served_per_s: float

    @property
    def total_us(self) -> float:
        return sum(self.cpu_us)


async def _cost_of(load: Awaitable[Tally], servers: Sequence[Server]) -> Cost:
    before_s = [server.cpu_s() for server in servers]
    tally = await load
    used_s = [server.cpu_s() - start_s for server, start_s in zip(servers, before_s, strict=True)]
    served = tally.all_served().served
    return Cost([1e6 * cpu_s / served for cpu_s in used_s], tally.served_per_s)


async def watch_cost(callers: Crowd, servers: Sequence[Server], duration_s: float) -> Cost:
    return await _cost_of(callers.watch(duration_s), servers)


async def measure_cost(servers: Sequence[Server], workload: Workload, duration_s: float) -> Cost:
    """From the first request to the last answer. The load goes to the first of `servers`."""
    return await _cost_of(closed_loop([servers[0].port], workload, CALLERS, duration_s), servers)


def _ratio(pair: tuple[Cost, Cost]) -> float:
    return pair[0].total_us / pair[1].total_us


async def cpu(rig: Rig, pace: Pace) -> Result:
    """CPU per request: 128 callers, instant simulated upstream, 1,536 dimensions"""
    upstream, redis = await rig.simulated(), await rig.redis()
    bare = await rig.bare_proxy(upstream)
    local, shared = await rig.gateway(upstream), await rig.gateway(upstream, redis)
    cases = {
        "base64": (endless(embedding), [local], 0.75),
        "float": (endless(embedding, encoding="float"), [local], 1.0),
        "base64 through Redis": (endless(embedding), [shared, redis], 1.0),
        "pass-through chat": (endless(chat), [local], 1.5),
    }
    for server in (bare, local, shared):
        await measure_cost([server], endless(embedding), 0.5)
    pairs = defaultdict(list)
    for _, (name, (workload, servers, _)) in itertools.product(pace.rounds(5), cases.items()):
        baseline = await measure_cost([bare], workload, 1)
        pairs[name].append((await measure_cost(servers, workload, 1), baseline))

    figures, bars = [], defaultdict(list)
    for name, (_, _, limit) in cases.items():
        ranked = sorted(pairs[name], key=_ratio)
        cost, baseline = ranked[len(ranked) // 2]
        detail = (
            f"bare proxies ({cost.total_us:.0f} and {baseline.total_us:.0f} µs; "
            f"{cost.served_per_s:,.0f} and {baseline.served_per_s:,.0f} requests/s; "
            f"rounds from {_ratio(ranked[0]):.2f} to {_ratio(ranked[-1]):.2f})"
        )
        figures.append(at_most(name, cost.total_us / baseline.total_us, limit, detail))
        bars["bare proxy"].append((name, baseline.total_us))
        bars["batchgate"].append((name, cost.total_us))
    redis_us = median(cost.cpu_us[1] for cost, _ in pairs["base64 through Redis"])
    figures.append(Figure("Redis's own CPU, one busy replica", f"{redis_us:.1f} µs a request"))
    for name, gateway in (("in process", local), ("through Redis", shared)):
        used_mb = gateway.memory_mb()
        figures.append(at_most(f"memory after it, {name}", used_mb, MEMORY_LIMIT_MB, "MB"))
    return Result(figures, [Panel("CPU per request, simulated upstream", "", "µs", bars)])


async def redis_cost(rig: Rig, pace: Pace) -> Result:
    """Redis's CPU per request: three replicas, simulated upstream of 20 ms, 1,536 dimensions"""
    upstream, redis = await rig.simulated(Behaviour(call_ms=20)), await rig.redis()
    ports = [gateway.port for gateway in await rig.fleet(3, upstream, redis)]
    figures = []
    for count in (1, 3, 24, 192):
        async with crowd(ports, endless(embedding), count, ramp_s=0.1) as callers:
            await asyncio.sleep(0.5)
            before = await upstream.counts()
            cost = await watch_cost(callers, [redis], pace.seconds(4))
            used = await upstream.counts() - before
        value = (
            f"{cost.total_us:.0f} µs a request, at {cost.served_per_s:,.0f} requests/s "
            f"and {used['items'] / used['calls']:.1f} a call"
        )
        figures.append(Figure(f"callers: {count}", value))
    return Result(figures)


async def lone(rig: Rig, pace: Pace) -> Result:
    """A lone caller's median latency, instant simulated upstream"""
    upstream = await rig.simulated()
    servers = [
        await rig.bare_proxy(upstream),
        await rig.gateway(upstream),
        await rig.gateway(upstream, await rig.redis()),
    ]
    tallies = dict.fromkeys(servers, Tally())
    for _, server in itertools.product(pace.rounds(4), servers):
        tallies[server] += (
            await closed_loop([server.port], endless(embedding), 1, 0.7)
        ).all_served()
    bare_ms, *ours_ms = (tally.percentile_ms(50) for tally in tallies.values())
    return Result(
        [
            at_most(name, ms / bare_ms, limit, f"bare proxies ({ms:.2f} and {bare_ms:.2f} ms)")
            for name, ms, limit in zip(
                ("in process", "through Redis"), ours_ms, (2, 4), strict=True
            )
        ]
    )


def _churn() -> Workload:
    for serial in itertools.count():
        headers = {"X-Batchgate-Tenant": f"tenant-{serial}"}
        yield embedding(
            unique_text(), dimensions=32, model=f"model-{serial // 32}", headers=headers
        )


async def memory(rig: Rig, pace: Pace) -> Result:
    """Memory under churn: a new tenant every request, a new model every 32"""
    total = CHURN_REQUESTS // (10 if pace.quick else 1)
    gateway = await rig.gateway(await rig.simulated())
    trace: list[tuple[float, float]] = []
    deadline_s = monotonic() + CHURN_WITHIN_S
    async with crowd([gateway.port], _churn(), 2 * CALLERS, ramp_s=0.1) as callers:
        while len(callers.samples) < total:
            if monotonic() > deadline_s:
                raise RunError(f"only {len(callers.samples):,} requests in {CHURN_WITHIN_S} s")
            await asyncio.sleep(0.25)
            trace.append((len(callers.samples), gateway.memory_mb()))
        Tally(callers.samples).all_served()
    settled_mb = [mb for requests, mb in trace if requests >= total // 5]
    low_mb, high_mb = min(settled_mb), max(settled_mb)
    name = f"highest over lowest, in the last {total * 4 // 5:,} of {total:,} requests"
    return Result(
        [at_most(name, high_mb / low_mb, 1.1, f"times ({high_mb:.1f} and {low_mb:.1f} MB)")],
        [Panel("Memory under ever-changing tenants and models", "requests", "MB", {"": trace})],
    )
