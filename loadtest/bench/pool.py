"""Four simulated servers that each work on one call at a time, at 10 ms and 10 ms an item."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loadtest.bench.row import Result, RunLength, at_least, at_most
from loadtest.client import Client
from loadtest.load import CallerPool, Tally, ask, caller_pool
from loadtest.questions import Workload, chat, embedding, endless
from loadtest.rig import Rig, Simulated
from loadtest.simulated.behaviour import Behaviour

SERVER = Behaviour(call_ms=10, item_ms=10, workers=1)
SLOW = replace(SERVER, call_ms=100, item_ms=100)
SERVERS, CALLERS_PER_SERVER = 4, 8
SETTLE_S = 2.0
SETTINGS: dict[str, dict[str, Any]] = {
    "nothing set": {},
    "ENDPOINT_MAX_IN_FLIGHT=1": {"ENDPOINT_MAX_IN_FLIGHT": 1},
}


async def _through_gateway(
    rig: Rig, servers: Sequence[Simulated], workload: Workload, seconds: float, **settings: Any
) -> Tally:
    gateway = await rig.pool_gateway(servers, **settings)
    async with caller_pool([gateway.port], workload, CALLERS_PER_SERVER * len(servers)) as load:
        await asyncio.sleep(SETTLE_S)
        tally = await load.watch(seconds)
    gateway.kill()
    return tally.all_served()


async def _round_robin(servers: Sequence[Simulated], workload: Workload, seconds: float) -> Tally:
    """Each request goes straight to the next server in turn."""
    clients = [Client(server.port) for server in servers]
    turns = itertools.cycle(clients)
    load = CallerPool([lambda: ask(next(turns), next(workload))] * CALLERS_PER_SERVER * SERVERS)
    try:
        await asyncio.sleep(2 * SETTLE_S)
        return (await load.watch(seconds)).all_served()
    finally:
        await load.cancel()
        for client in clients:
            client.hang_up()


async def pool(rig: Rig, length: RunLength) -> Result:
    """A pool of 4 simulated servers that each work on one call at a time; 8 callers a server"""
    servers = [await rig.simulated(SERVER) for _ in range(SERVERS)]
    seconds, figures = length.seconds(6), []
    for kind, (name, settings) in itertools.product((chat, embedding), SETTINGS.items()):
        one = await _through_gateway(rig, servers[:1], endless(kind), seconds, **settings)
        four = await _through_gateway(rig, servers, endless(kind), seconds, **settings)
        detail = f"times one server ({four.served_per_s:.0f} and {one.served_per_s:.0f} requests/s)"
        ratio = four.served_per_s / one.served_per_s
        figures.append(at_least(f"throughput, {kind.__name__}, {name}", ratio, 3.6, detail))

    await servers[0].behave(SLOW)
    in_turn = await _round_robin(servers, endless(chat), seconds)
    for name, settings in SETTINGS.items():
        pooled = await _through_gateway(rig, servers, endless(chat), seconds, **settings)
        ours_ms, theirs_ms = pooled.percentile_ms(99), in_turn.percentile_ms(99)
        detail = (
            f"times round robin's ({ours_ms:.0f} and {theirs_ms:.0f} ms, at "
            f"{pooled.served_per_s:.0f} and {in_turn.served_per_s:.0f} requests/s)"
        )
        label = f"p99 with one server 10 times slower, chat, {name}"
        figures.append(at_most(label, ours_ms / theirs_ms, 0.5, detail))
    return Result(figures)
