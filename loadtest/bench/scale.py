"""Whether a request costs more CPU with ten times the tenants, waiting requests or open streams."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from loadtest.bench.overhead import Cost, watch_cost
from loadtest.bench.row import Result, RunLength, at_most
from loadtest.load import caller_pool
from loadtest.questions import Workload, chat, embedding, endless, unique_text
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

STREAM_WORDS = 3
# The upstream is the bottleneck and every batch is full, so only the one number differs
# between the two sides of a comparison, and the requests wait in the gateway's queue.
BACKLOG_SETTINGS = {"MAX_IN_FLIGHT": 1, "MAX_BATCH_SIZE": 64, "ADAPTIVE": "false"}
BACKLOG_UPSTREAM = Behaviour(call_ms=25)


class Load(NamedTuple):
    behaviour: Behaviour
    settings: dict[str, Any]
    workload: Workload
    callers: int
    ramp_s: float


def _from_tenants(count: int) -> Workload:
    for tenant in itertools.cycle(range(count)):
        yield embedding(unique_text(), dimensions=32, headers={"X-Batchgate-Tenant": f"t{tenant}"})


def _tenants(count: int) -> Load:
    return Load(BACKLOG_UPSTREAM, BACKLOG_SETTINGS, _from_tenants(count), 1000, ramp_s=0.4)


def _waiting(count: int) -> Load:
    return Load(BACKLOG_UPSTREAM, BACKLOG_SETTINGS, _from_tenants(10), count, count / 2500)


def _streams(count: int) -> Load:
    """Ten times the streams, each ten times as slow: the same requests and chunks a second."""
    stream_s = count / 500
    token_ms = 1000 * stream_s / (2 * STREAM_WORDS)
    behaviour = Behaviour(decode_ms_per_token=token_ms, answer_words=STREAM_WORDS)
    workload = endless(chat, words=STREAM_WORDS, stream=True)
    # With no limit at all, streams would skip the scheduler.
    return Load(behaviour, {"MAX_IN_FLIGHT": 4000}, workload, count, stream_s)


DIMENSIONS: dict[str, tuple[Callable[[int], Load], int]] = {
    "tenants": (_tenants, 1000),
    "waiting requests": (_waiting, 10_000),
    "open streams": (_streams, 2000),
}


async def _cost(rig: Rig, load: Load, through_redis: bool, duration_s: float) -> Cost:
    upstream = await rig.simulated(load.behaviour)
    redis = await rig.redis() if through_redis else None
    servers = [await rig.gateway(upstream, redis, **load.settings), *filter(None, [redis])]
    async with caller_pool([servers[0].port], load.workload, load.callers, load.ramp_s) as callers:
        await asyncio.sleep(load.ramp_s + 0.5)
        # While the queue still grows, CPU goes to requests that no answer is counted for.
        turned_over = len(callers.samples) + load.callers
        while len(callers.samples) < turned_over:
            await callers.watch(0.1)
        cost = await watch_cost(callers, servers, duration_s)
        # Before the callers leave, or their hang-ups would keep it busy into the next run.
        for server in (*servers, upstream):
            server.kill()
    return cost


def _parts_us(cost: Cost) -> str:
    return " + ".join(f"{part_us:.0f}" for part_us in cost.cpu_us)


async def scale(rig: Rig, length: RunLength) -> Result:
    """CPU per request at ten times the size, as gateway + Redis; simulated upstream"""
    figures, duration_s = [], max(1.5, length.seconds(2))
    for (name, (load, size)), through_redis in itertools.product(DIMENSIONS.items(), (False, True)):
        pairs = [
            [await _cost(rig, load(each), through_redis, duration_s) for each in (size // 10, size)]
            for _ in length.rounds(3)
        ]
        pairs.sort(key=lambda pair: pair[1].total_us / pair[0].total_us)
        small, large = pairs[len(pairs) // 2]
        where = "through Redis" if through_redis else "in process"
        detail = f"times that with {size // 10:,} ({_parts_us(large)} and {_parts_us(small)} µs)"
        figures.append(
            at_most(f"{size:,} {name}, {where}", large.total_us / small.total_us, 1.3, detail)
        )
    return Result(figures)
