"""The row for latency targets: live queries beside a re-index, on the demo's real model."""

import asyncio
import itertools
import random
from time import monotonic
from typing import NamedTuple

from loadtest import real_model
from loadtest.bench.row import Panel, Result, RunLength
from loadtest.client import Client
from loadtest.command import Figure
from loadtest.load import Tally, ask
from loadtest.questions import Workload
from loadtest.rig import Rig, Upstream

LIST_ITEMS, QUERY_TEXTS = 1000, 64
_MEAN_PAUSE_S = 0.5


class Side(NamedTuple):
    queries: Tally
    items_per_s: float


def _as(tenant: str, priority: str) -> dict[str, str]:
    return {"X-Batchgate-Tenant": tenant, "X-Batchgate-Priority": priority}


async def _side_by_side(port: int, lists: Workload, queries: Workload) -> tuple[Tally, Tally]:
    """Two lists, one after the other, and queries that come at random until those are done."""
    client, rng = Client(port), random.Random(0)

    async def index() -> Tally:
        began_s = monotonic()
        samples = [await ask(client, each, 300) for each in itertools.islice(lists, 2)]
        return Tally(samples, monotonic() - began_s)

    await ask(client, next(queries))
    indexing, asked = asyncio.create_task(index()), []
    while not (await asyncio.wait([indexing], timeout=rng.expovariate(1 / _MEAN_PAUSE_S)))[0]:
        asked.append(asyncio.create_task(ask(client, next(queries), 300)))
    tallies = await indexing, Tally(await asyncio.gather(*asked))
    client.hang_up()
    return tallies


async def measure(rig: Rig, model: Upstream, list_items: int, rounds: range) -> tuple[Side, Side]:
    """Directly, and through a gateway of its own."""
    texts = real_model.passages(list_items) + real_model.texts(QUERY_TEXTS)
    reference = await real_model.reference_vectors(model.port, texts)
    lists, queries = (
        real_model.workload({text: reference[text] for text in some}, items, headers)
        for some, items, headers in (
            (texts[:list_items], list_items, _as("index", "low")),
            (texts[list_items:], 1, _as("search", "high")),
        )
    )
    ports = model.port, (await rig.gateway(model, MAX_IN_FLIGHT=1)).port
    indexed, answered = dict.fromkeys(ports, Tally()), dict.fromkeys(ports, Tally())
    for _, port in itertools.product(rounds, ports):
        bulk, live = await _side_by_side(port, lists, queries)
        indexed[port] += bulk.all_served()
        answered[port] += live.all_served()
    direct, ours = (Side(answered[at], list_items * indexed[at].served_per_s) for at in ports)
    return direct, ours


async def reindex(rig: Rig, length: RunLength) -> Result:
    """High queries beside a re-index in lists of 1,000: the real model, MAX_IN_FLIGHT=1"""
    model = await rig.model_server(*real_model.download())
    sides = await measure(rig, model, LIST_ITEMS, length.rounds(3))
    direct_ms, ours_ms = (side.queries.percentile_ms(50) for side in sides)
    direct_per_s, ours_per_s = (side.items_per_s for side in sides)
    direct_p99_ms, ours_p99_ms = (side.queries.percentile_ms(99) for side in sides)
    figures = [
        Figure(
            "median query",
            f"{ours_ms / direct_ms:.2f} times direct ({ours_ms:.0f} and {direct_ms:.0f} ms)",
            "at most 0.1",
            ours_ms <= 0.1 * direct_ms,
        ),
        Figure("p99 query", f"{ours_p99_ms:.0f} ms, and {direct_p99_ms:.0f} ms direct"),
        Figure(
            "re-index",
            f"{ours_per_s / direct_per_s:.0%} of its direct speed "
            f"({ours_per_s:.0f} and {direct_per_s:.0f} items/s)",
            "at least 80%",
            ours_per_s >= 0.8 * direct_per_s,
        ),
    ]
    medians = [("direct", direct_ms), ("batchgate", ours_ms)]
    return Result(figures, [Panel("Median query beside a re-index", "", "ms", {"": medians})])
