"""A simulated upstream of 100 ms + 0.1 ms an item that allows 10 calls in any second."""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import Any

from loadtest.bench.row import Panel, Result, RunLength, at_least, at_most
from loadtest.command import Figure
from loadtest.load import Tally, caller_pool, open_loop, poisson
from loadtest.questions import embedding, endless
from loadtest.rig import Rig, Simulated
from loadtest.simulated.behaviour import Behaviour

UPSTREAM = Behaviour(call_ms=100, item_ms=0.1, calls_per_s=10)
UPSTREAM_RPM = 60 * UPSTREAM.calls_per_s
RATE_PER_S = 1000
SETTLE_S = 4.0
SIDECARS = 8


async def _counts_after(upstream: Simulated, delay_s: float) -> Counter[str]:
    await asyncio.sleep(delay_s)
    return await upstream.counts()


async def _flood(rig: Rig, length: RunLength, refusable_share: float, **settings: Any) -> Result:
    upstream, workload = await rig.simulated(UPSTREAM), endless(embedding)
    one_call_ms = (await open_loop(upstream.port, workload, [0, 0.2, 0.4])).percentile_ms(50)
    await upstream.behave(UPSTREAM)
    direct = await open_loop(upstream.port, workload, poisson((RATE_PER_S, 2)))
    gateway = await rig.gateway(upstream, **settings)
    await upstream.behave(UPSTREAM)

    duration_s, start = SETTLE_S + length.seconds(12), await upstream.counts()
    tally, unsettled = await asyncio.gather(
        open_loop(gateway.port, workload, poisson((RATE_PER_S, duration_s))),
        _counts_after(upstream, SETTLE_S),
    )
    settled = await upstream.counts() - unsettled
    served_per_s, direct_per_s = tally.served / duration_s, direct.served / 2
    p99_ms = tally.after(SETTLE_S).percentile_ms(99)
    figures = [
        Figure(
            "served",
            f"{tally.served:,} of {len(tally.samples):,}, {served_per_s / direct_per_s:.0f} times "
            f"direct ({served_per_s:.0f} and {direct_per_s:.0f} requests/s)",
            "all",
            not tally.failures,
        ),
        Figure(
            f"calls refused after {SETTLE_S:g} s",
            f"{settled['refused']} of {settled['calls']} in {duration_s - SETTLE_S:g} s",
            f"at most {refusable_share:.0%}" if refusable_share else "none",
            settled["refused"] <= refusable_share * settled["calls"],
        ),
        at_most(
            f"p99 after {SETTLE_S:g} s",
            p99_ms / one_call_ms,
            3.5,
            f"times one call ({p99_ms:.0f} and {one_call_ms:.0f} ms)",
        ),
        Figure(
            "with the start included",
            f"p99 {tally.percentile_ms(99):.0f} ms; "
            f"{(unsettled - start + settled)['refused']} calls refused",
        ),
    ]
    return Result(figures, [_latency_over_time(tally)])


def _latency_over_time(tally: Tally) -> Panel:
    start_s = min(sample.due_s for sample in tally.samples)
    seconds: dict[int, Tally] = {}
    for sample in tally.samples:
        seconds.setdefault(int(sample.due_s - start_s), Tally()).samples.append(sample)
    series = {
        f"p{percent}": [(at, seconds[at].percentile_ms(percent)) for at in sorted(seconds)]
        for percent in (50, 99)
    }
    return Panel("1,000 requests/s on a simulated limit of 10 calls/s", "second", "ms", series)


async def configured(rig: Rig, length: RunLength) -> Result:
    """1,000 requests/s on a simulated upstream that allows 10 calls/s; UPSTREAM_RPM=600"""
    return await _flood(rig, length, 0.0, UPSTREAM_RPM=UPSTREAM_RPM)


async def learned(rig: Rig, length: RunLength) -> Result:
    """1,000 requests/s on a simulated upstream that allows 10 calls/s; nothing configured"""
    return await _flood(rig, length, 0.01)


async def sidecars(rig: Rig, length: RunLength) -> Result:
    """8 sidecars on one Redis, one caller each; simulated 100 ms ± 10%; UPSTREAM_RPM=600"""
    upstream = await rig.simulated(replace(UPSTREAM, jitter=0.1))
    gateways = await rig.fleet(SIDECARS, upstream, await rig.redis(), UPSTREAM_RPM=UPSTREAM_RPM)
    async with caller_pool(
        [gateway.port for gateway in gateways], endless(embedding), SIDECARS
    ) as load:
        await asyncio.sleep(2)
        before = await upstream.counts()
        tally = (await load.watch(length.seconds(6))).all_served()
        used = await upstream.counts() - before
    detail = f"requests a call ({tally.served_per_s:.0f} requests/s, {used['refused']} refused)"
    return Result([at_least("mean batch", used["items"] / used["calls"], 7, detail)])
