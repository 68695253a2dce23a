"""The default settings against hand tuning, and against no gateway at all."""

import asyncio
from statistics import median
from typing import Any

from loadtest.bench.row import Panel, Result, RunLength, at_most
from loadtest.command import Figure
from loadtest.load import Tally, open_loop, poisson
from loadtest.processes import Gateway
from loadtest.questions import embedding, endless
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

SERIAL_UPSTREAM = Behaviour(call_ms=20, item_ms=0.25, workers=1)
DEFAULT_MAX_WAIT_MS = 20
# (MAX_WAIT_MS, MAX_IN_FLIGHT), each with ADAPTIVE=false.
FIXED = ((0, 1), (5, 1), (20, 1), (5, 2), (30, None))
WARM_UP_S = 1.0
# A setting that cannot keep up has lost by then.
REQUEST_TIMEOUT_S = 3.0


def _candidates() -> dict[str, dict[str, Any]]:
    return {"default": {}} | {
        f"wait {wait_ms} ms, {slots or 'any'} in flight": {
            "ADAPTIVE": "false",
            "MAX_WAIT_MS": wait_ms,
            "MAX_IN_FLIGHT": slots or "",
        }
        for wait_ms, slots in FIXED
    }


async def _p99_ms(gateway: Gateway, times_s: list[float], delay_s: float = 0.0) -> float:
    await asyncio.sleep(delay_s)
    tally = await open_loop(gateway.port, endless(embedding), times_s, REQUEST_TIMEOUT_S)
    return tally.after(WARM_UP_S).percentile_ms(99)


async def _interleave(
    gateways: dict[str, Gateway], times_s: list[float], rounds: range
) -> dict[str, float]:
    """Each one's median p99."""
    seen = [{name: await _p99_ms(each, times_s) for name, each in gateways.items()} for _ in rounds]
    return {name: median(one[name] for one in seen) for name in gateways}


async def serial(rig: Rig, length: RunLength) -> Result:
    """A simulated upstream that takes one call at a time, 20 ms + 0.25 ms an item"""
    gateways = {
        name: await rig.gateway(await rig.simulated(SERIAL_UPSTREAM), **settings)
        for name, settings in _candidates().items()
    }
    # A p99 at this rate needs a long run, but hardly any CPU, so the settings run side by side.
    sparse_s = poisson((5, WARM_UP_S + length.seconds(30)))
    runs = (_p99_ms(gateway, sparse_s, 0.037 * i) for i, gateway in enumerate(gateways.values()))
    p99_ms = {"5/s": dict(zip(gateways, await asyncio.gather(*runs), strict=True))}
    busy_s = length.seconds(2)
    # The step comes first, so that its first round finds gateways that have seen no load.
    for load, times_s in (
        ("20 to 600/s", poisson((20, 2 * WARM_UP_S), (600, max(1, length.seconds(2))))),
        ("200/s", poisson((200, WARM_UP_S + busy_s))),
        ("600/s", poisson((600, WARM_UP_S + busy_s))),
    ):
        p99_ms[load] = await _interleave(gateways, times_s, length.rounds(3))

    figures = []
    for load, by_setting in p99_ms.items():
        best_ms, best = min((ms, name) for name, ms in by_setting.items() if name != "default")
        ours_ms = by_setting["default"]
        detail = f"times the best fixed setting's ({ours_ms:.0f} and {best_ms:.0f} ms: {best})"
        figures.append(at_most(f"default p99 at {load}", ours_ms / best_ms, 1.25, detail))
    bars = {name: [(load, p99_ms[load][name]) for load in p99_ms] for name in gateways}
    title = "p99 on a simulated upstream that takes one call at a time"
    return Result(figures, [Panel(title, "requests", "ms", bars)])


async def unlimited(rig: Rig, length: RunLength) -> Result:
    """An unlimited simulated upstream of 100 ms, where batching can only add latency"""
    upstream = await rig.simulated(Behaviour(call_ms=100))
    gateway = await rig.gateway(upstream)
    figures, allowed_ms = [], 1.5 * DEFAULT_MAX_WAIT_MS
    for rate_per_s in (20, 200, 1000):
        tallies = {upstream: Tally(), gateway: Tally()}
        for seed in length.rounds(2):
            times_s = poisson((rate_per_s, 2.5), seed=seed)
            for server in tallies:
                tallies[server] += (
                    await open_loop(server.port, endless(embedding), times_s)
                ).after(0.3)
        direct_ms, ours_ms = (tally.percentile_ms(99) for tally in tallies.values())
        figures.append(
            Figure(
                f"p99 at {rate_per_s:,} requests/s",
                f"direct {ours_ms - direct_ms:+.0f} ms ({ours_ms:.0f} and {direct_ms:.0f} ms)",
                f"at most direct + {allowed_ms:g} ms",
                ours_ms - direct_ms <= allowed_ms,
            )
        )
    return Result(figures)
