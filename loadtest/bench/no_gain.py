"""Upstreams on which merging does not pay, so that the gateway has to step aside."""

import asyncio
from typing import NamedTuple

from loadtest.bench.row import Result, RunLength
from loadtest.command import Figure
from loadtest.load import Tally, open_loop, poisson
from loadtest.questions import embedding, endless, round_robin
from loadtest.rig import Rig, Simulated
from loadtest.simulated.behaviour import Behaviour

BEFORE_S, SETTLE_S, MEASURED_S = 3, 3, 12
PERCENTS = (50, 80, 99)
# 20 ms for each KB of text.
TEXT_BOUND = Behaviour(call_ms=50, prefill_ms_per_token=0.08, jitter=0.1)
FOUR_WORKERS = Behaviour(call_ms=5, prefill_ms_per_token=0.2, jitter=0.1, workers=4)


class Stage(NamedTuple):
    behaviour: Behaviour
    rate_per_s: float
    # The requests' tokens, in turn.
    lengths: tuple[int, ...] = (12,)


CHANGES = {
    "texts grow to 3,000 words": (Stage(TEXT_BOUND, 40), Stage(TEXT_BOUND, 40, (4000,))),
    "texts grow to 400 words": (Stage(TEXT_BOUND, 150), Stage(TEXT_BOUND, 150, (540,))),
    "one text in ten becomes long": (
        Stage(TEXT_BOUND, 100),
        Stage(TEXT_BOUND, 100, (*[12] * 9, 4000)),
    ),
    "latency rises tenfold": (
        Stage(Behaviour(call_ms=200, jitter=0.1), 50),
        Stage(Behaviour(call_ms=2000, jitter=0.1), 50),
    ),
    "load rises tenfold on four workers": (
        Stage(FOUR_WORKERS, 4, (200, 300)),
        Stage(FOUR_WORKERS, 40, (200, 300)),
    ),
}


async def _after_change(
    upstream: Simulated, port: int, stages: tuple[Stage, Stage], s: float
) -> Tally:
    runs = []
    for stage, duration_s in zip(stages, (BEFORE_S, SETTLE_S + s), strict=True):
        await upstream.behave(stage.behaviour)
        workload = round_robin(
            *(endless(embedding, tokens=n, dimensions=32) for n in stage.lengths)
        )
        times_s = poisson((stage.rate_per_s, duration_s))
        runs.append(asyncio.create_task(open_loop(port, workload, times_s)))
        await asyncio.sleep(duration_s)
    _, after = await asyncio.gather(*runs)
    return after.after(SETTLE_S)


async def no_gain(rig: Rig, length: RunLength) -> Result:
    """Simulated upstreams where merging does not pay, from 3 s after a change"""
    figures, duration_s = [], length.seconds(MEASURED_S)
    for name, stages in CHANGES.items():
        alone, behind = await rig.simulated(), await rig.simulated()
        gateway = await rig.gateway(behind)
        direct, ours = await asyncio.gather(
            _after_change(alone, alone.port, stages, duration_s),
            _after_change(behind, gateway.port, stages, duration_s),
        )
        pairs = [(ours.percentile_ms(each), direct.percentile_ms(each)) for each in PERCENTS]
        worst = max(ours_ms / (1.3 * direct_ms + 40) for ours_ms, direct_ms in pairs)
        detail = ", ".join(
            f"p{percent} {ours_ms:.0f} and {direct_ms:.0f} ms"
            for percent, (ours_ms, direct_ms) in zip(PERCENTS, pairs, strict=True)
        )
        target = "each at most 1.3 times direct + 40 ms"
        figures.append(Figure(name, f"{worst:.2f} of the target ({detail})", target, worst <= 1))
    return Result(figures)
