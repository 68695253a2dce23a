"""The rows that run on the demo's real model."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

import numpy as np
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from loadtest import real_model
from loadtest.bench.row import Panel, Result, RunLength
from loadtest.command import Figure
from loadtest.load import Tally, closed_loop
from loadtest.processes import Gateway, Server
from loadtest.real_model import Reference, Vectors
from loadtest.rig import Rig, Upstream

CALLERS = 32
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Contender(NamedTuple):
    server: Server
    callers: int
    items: int = 1


async def _start(rig: Rig, long_share: float = 0.0) -> tuple[Upstream, Reference]:
    model = await rig.model_server(*real_model.download())
    return model, await real_model.reference_vectors(model.port, real_model.texts(256, long_share))


async def _interleave(
    contenders: Mapping[str, Contender], reference: Reference, rounds: range, duration_s: float
) -> dict[str, Tally]:
    tallies = dict.fromkeys(contenders, Tally())
    for _, (name, contender) in itertools.product(rounds, contenders.items()):
        workload = real_model.workload(reference, contender.items)
        tally = await closed_loop([contender.server.port], workload, contender.callers, duration_s)
        tallies[name] += tally.all_served()
    return tallies


async def throughput(rig: Rig, length: RunLength) -> Result:
    """The real model, 32 callers with one sentence a request"""
    model, reference = await _start(rig)
    tuned = await rig.model_server(*real_model.download(), passes=max(2, os.cpu_count() or 2))
    contenders = {
        "direct": Contender(model, CALLERS),
        "direct, tuned server": Contender(tuned, CALLERS),
        "batchgate": Contender(await rig.gateway(model), CALLERS),
        "by hand, 2 of 16": Contender(model, 2, 16),
        "by hand, 1 of 32": Contender(model, 1, 32),
    }
    await _interleave(contenders, reference, range(1), 0.4)
    tallies = await _interleave(contenders, reference, length.rounds(6), 1.5)
    rates = {
        name: tallies[name].served_per_s * contender.items for name, contender in contenders.items()
    }
    direct, direct_tuned, ours, *by_hand = rates.values()
    figures = [
        Figure(
            "throughput",
            f"{ours / direct:.2f} times direct, {ours / max(by_hand):.0%} of hand-made batches "
            f"({ours:.0f}, {direct:.0f} and {max(by_hand):.0f} items/s)",
            "at least 85% of hand-made batches",
            ours >= 0.85 * max(by_hand),
        ),
        Figure(
            "against direct calls to a server tuned for them (one pass a core)",
            f"{ours / direct_tuned:.2f} times ({direct_tuned:.0f} items/s)",
        ),
    ]
    return Result(figures, [Panel("all-MiniLM-L6-v2", "", "items/s", {"": list(rates.items())})])


async def batch_size(rig: Rig, length: RunLength) -> Result:
    """Throughput and latency against MAX_BATCH_SIZE: the real model, 64 callers"""
    model, reference = await _start(rig)
    starts = (
        rig.gateway(model, ADAPTIVE="false", MAX_IN_FLIGHT=1, MAX_BATCH_SIZE=size)
        for size in BATCH_SIZES
    )
    gateways = zip(BATCH_SIZES, await asyncio.gather(*starts), strict=True)
    contenders = {str(size): Contender(gateway, max(BATCH_SIZES)) for size, gateway in gateways}
    contenders["direct"] = Contender(model, max(BATCH_SIZES))
    tallies = await _interleave(contenders, reference, length.rounds(2), 1.2)
    direct_per_s = tallies.pop("direct").served_per_s
    figures = [
        Figure(
            f"batches of {size}",
            f"{tally.served_per_s:.0f} requests/s, p50 {tally.percentile_ms(50):.0f} ms, "
            f"p99 {tally.percentile_ms(99):.0f} ms",
        )
        for size, tally in tallies.items()
    ]
    figures.append(Figure("direct", f"{direct_per_s:.0f} requests/s"))
    rates = {
        "batchgate, one call at a time": [(int(n), t.served_per_s) for n, t in tallies.items()],
        "direct calls": [(size, direct_per_s) for size in BATCH_SIZES],
    }
    waits = {
        f"p{percent}": [
            (int(size), tally.percentile_ms(percent)) for size, tally in tallies.items()
        ]
        for percent in (50, 99)
    }
    return Result(
        figures,
        [
            Panel(
                "Throughput: all-MiniLM-L6-v2, 64 callers", "batch size", "requests/s", rates, True
            ),
            Panel("Latency", "batch size", "ms", waits, log_x=True),
        ],
    )


async def grouping(rig: Rig, length: RunLength) -> Result:
    """Length grouping: the real model, 64 callers, one text in five is twelve times as long"""
    model, reference = await _start(rig, long_share=0.2)
    # The kind is the only difference: a hosted one does not pad, so it gets no grouping.
    gateways = [
        await rig.gateway(model, UPSTREAM_KIND=kind, MAX_IN_FLIGHT=1, MAX_BATCH_SIZE=16)
        for kind in ("generic", "openai")
    ]
    tallies = dict.fromkeys(gateways, Tally())
    used = {gateway: Counter[str]() for gateway in gateways}
    for _, gateway in itertools.product(length.rounds(2), gateways):
        before = await model.counts()
        tally = await closed_loop([gateway.port], real_model.workload(reference), 64, 4)
        tallies[gateway] += tally.all_served()
        used[gateway] += await model.counts() - before
    on, off = tallies.values()
    padding_on, padding_off = (1 - u["tokens"] / u["padded_tokens"] for u in used.values())
    return Result(
        [
            Figure(
                "throughput",
                f"{on.served_per_s / off.served_per_s:.2f} times that without "
                f"({on.served_per_s:.0f} and {off.served_per_s:.0f} requests/s)",
            ),
            Figure("padding", f"{padding_on:.0%} of the tokens run, and {padding_off:.0%} without"),
            Figure(
                "p99", f"{on.percentile_ms(99):.0f} ms, and {off.percentile_ms(99):.0f} without"
            ),
        ]
    )


async def _sdk_caller(gateway: Gateway, reference: Reference, duration_s: float) -> Counter[str]:
    seen: Counter[str] = Counter()
    http = DefaultAsyncHttpxClient(trust_env=False)
    sdk = AsyncOpenAI(
        base_url=f"{gateway.url}/v1",
        api_key="sk-loadtest",
        max_retries=0,
        timeout=30,
        http_client=http,
    )
    end_s = monotonic() + duration_s
    async with sdk:
        for text, vector in itertools.cycle(reference.items()):
            if monotonic() > end_s:
                break
            reply = await sdk.embeddings.create(model=real_model.MODEL, input=text)
            got = Vectors(np.array([row.embedding for row in reply.data]))
            seen.update(requests=1, wrong=int(got != Vectors(vector[None])))
    return seen


async def fleet(rig: Rig, length: RunLength) -> Result:
    """The real model behind three gateways on one Redis, each with one OpenAI SDK caller"""
    model, reference = await _start(rig)
    gateways = await rig.fleet(3, model, await rig.redis())
    before, pairs = await model.counts(), list(reference.items())
    runs = (
        _sdk_caller(gateway, dict(pairs[index::3]), max(3, length.seconds(5)))
        for index, gateway in enumerate(gateways)
    )
    seen = sum(await asyncio.gather(*runs), Counter())
    calls = (await model.counts() - before)["calls"]
    return Result(
        [
            Figure(
                "requests a call",
                f"{seen['requests'] / calls:.2f} ({seen['requests']} in {calls} calls)",
                "above 1, which only sharing between gateways can give",
                seen["requests"] > calls,
            ),
            Figure("wrong vectors", str(seen["wrong"]), "none", not seen["wrong"]),
        ]
    )
