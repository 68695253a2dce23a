"""What a request costs in CPU, time and memory, in front of an instant simulated upstream."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from statistics import median
from time import monotonic
from typing import NamedTuple

import orjson

from loadtest.bench.row import Panel, Result, RunLength, at_most
from loadtest.client import post
from loadtest.command import Figure
from loadtest.load import CallerPool, RunError, Tally, caller_pool, closed_loop
from loadtest.processes import Server
from loadtest.questions import (
    CHAT_PATH,
    MODEL,
    Question,
    Workload,
    chat,
    embedding,
    endless,
    unique_text,
)
from loadtest.revisions import Checkout
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

CALLERS = 128
ROUNDS = 5
# A limit of a tenth is within one round's noise. An even count runs both orders equally often.
BASELINE_ROUNDS = 16
BASELINE_LIMIT = 1.1
MEMORY_LIMIT_MB = 130
CHURN_REQUESTS = 500_000
CHURN_WITHIN_S = 600
CONVERSATION_BYTES = 200_000
# The simulated upstream sends two events for each word.
STREAM_WORDS = 50
_TURN = (
    'The test "parses an empty file" fails on line 12, and it isn\u2019t clear why. It reads:\n\n'
    '    rows = load({"path": name, "columns": ["id", "text"]})\n\n'
    + "The loader opens the file, reads its header, and then yields one row at a time. "
    * 10
)


class Cost(NamedTuple):
    cpu_us: list[float]  # A request, for each of the servers that were asked about.
    served_per_s: float

    @property
    def total_us(self) -> float:
        return sum(self.cpu_us)


class Case(NamedTuple):
    workload: Workload
    through_redis: bool
    max_bare_proxies: float
    behaviour: Behaviour = Behaviour()


class Deployments(NamedTuple):
    """One version of the gateway, with each scheduler."""

    local: Server
    shared: Server
    redis: Server

    def servers(self, case: Case) -> list[Server]:
        return [self.shared, self.redis] if case.through_redis else [self.local]


async def _cost_of(load: Awaitable[Tally], servers: Sequence[Server]) -> Cost:
    before_s = [server.cpu_s() for server in servers]
    tally = await load
    used_s = [server.cpu_s() - start_s for server, start_s in zip(servers, before_s, strict=True)]
    served = tally.all_served().served
    return Cost([1e6 * cpu_s / served for cpu_s in used_s], tally.served_per_s)


async def watch_cost(callers: CallerPool, servers: Sequence[Server], duration_s: float) -> Cost:
    return await _cost_of(callers.watch(duration_s), servers)


async def measure_cost(servers: Sequence[Server], workload: Workload, duration_s: float) -> Cost:
    """From the first request to the last answer. The load goes to the first of `servers`."""
    return await _cost_of(closed_loop([servers[0].port], workload, CALLERS, duration_s), servers)


def compare_costs(
    name: str, costs: Sequence[Cost], references: Sequence[Cost], limit: float, unit: str
) -> tuple[Figure, Cost, Cost]:
    """Judges the round with the median ratio, and returns that round's two costs too.

    A ratio is taken within a round, so a machine whose speed drifts affects both sides alike.
    """

    def ratio(pair: tuple[Cost, Cost]) -> float:
        return pair[0].total_us / pair[1].total_us

    ranked = sorted(zip(costs, references, strict=True), key=ratio)
    cost, reference = middle = ranked[len(ranked) // 2]
    detail = (
        f"{unit} ({cost.total_us:.0f} and {reference.total_us:.0f} µs; "
        f"{cost.served_per_s:,.0f} and {reference.served_per_s:,.0f} requests/s; "
        f"rounds from {ratio(ranked[0]):.2f} to {ratio(ranked[-1]):.2f})"
    )
    return at_most(name, ratio(middle), limit, detail), cost, reference


def _conversation(text: str) -> Question:
    """About 200 turns of prose and code, with the model after them, as OpenAI's SDK sends it."""
    roles = itertools.cycle(("user", "assistant"))
    turns = [*[_TURN] * (CONVERSATION_BYTES // len(orjson.dumps(_TURN)) // 2 * 2), text]
    messages = [{"role": next(roles), "content": turn} for turn in turns]
    return chat(text)._replace(request=post(CHAT_PATH, {"messages": messages, "model": MODEL}))


async def _deploy(rig: Rig, upstream: Server, checkout: Checkout | None = None) -> Deployments:
    # A Redis of its own, or two versions with the same format would form one fleet.
    redis = await rig.redis()
    local = await rig.gateway(upstream, checkout=checkout)
    shared = await rig.gateway(upstream, redis, checkout=checkout)
    for gateway in (local, shared):
        await measure_cost([gateway], endless(embedding), 0.5)
    return Deployments(local, shared, redis)


async def cpu(rig: Rig, length: RunLength, baseline: Checkout | None = None) -> Result:
    """CPU per request: 128 callers, instant simulated upstream, 1,536 dimensions"""
    upstream = await rig.simulated()
    bare = await rig.bare_proxy(upstream)
    await measure_cost([bare], endless(embedding), 0.5)
    current = await _deploy(rig, upstream)
    earlier = await _deploy(rig, upstream, baseline) if baseline else None
    cases = {
        "base64": Case(endless(embedding), False, 0.5),
        "float": Case(endless(embedding, encoding="float"), False, 1.0),
        "base64 through Redis": Case(endless(embedding), True, 0.6),
        "pass-through chat": Case(endless(chat), False, 1.5),
        "200 KB chat": Case(endless(_conversation), False, 1.2),
        "stream of 100 events": Case(
            endless(chat, words=STREAM_WORDS, stream=True),
            False,
            1.2,
            Behaviour(answer_words=STREAM_WORDS),
        ),
    }
    costs: dict[tuple[str, str], list[Cost]] = defaultdict(list)
    rounds = length.rounds(BASELINE_ROUNDS if baseline else ROUNDS)
    for number, (name, case) in itertools.product(rounds, cases.items()):
        await upstream.behave(case.behaviour)
        # The working tree is in the middle, so in both orders it runs next to each reference.
        contenders = [("bare", [bare]), ("current", current.servers(case))]
        if earlier:
            contenders.append(("baseline", earlier.servers(case)))
        for contender, servers in reversed(contenders) if number % 2 else contenders:
            costs[name, contender].append(await measure_cost(servers, case.workload, 1))

    figures, bars = [], defaultdict(list)
    for name, case in cases.items():
        ours, limit = costs[name, "current"], case.max_bare_proxies
        figure, cost, proxy = compare_costs(name, ours, costs[name, "bare"], limit, "bare proxies")
        figures.append(figure)
        bars["bare proxy"].append((name, proxy.total_us))
        bars["batchgate"].append((name, cost.total_us))
        if baseline:
            title, theirs = f"{name}, against {baseline.revision}", costs[name, "baseline"]
            figures.append(compare_costs(title, ours, theirs, BASELINE_LIMIT, "times its CPU")[0])
    redis_us = median(cost.cpu_us[1] for cost in costs["base64 through Redis", "current"])
    figures.append(Figure("Redis's own CPU, one busy replica", f"{redis_us:.1f} µs a request"))
    for name, gateway in (("in process", current.local), ("through Redis", current.shared)):
        used_mb = gateway.memory_mb()
        figures.append(at_most(f"memory after it, {name}", used_mb, MEMORY_LIMIT_MB, "MB"))
    return Result(figures, [Panel("CPU per request, simulated upstream", "", "µs", bars)])


async def redis_cost(rig: Rig, length: RunLength) -> Result:
    """Redis's CPU per request: three replicas, simulated upstream of 20 ms, 1,536 dimensions"""
    upstream, redis = await rig.simulated(Behaviour(call_ms=20)), await rig.redis()
    ports = [gateway.port for gateway in await rig.fleet(3, upstream, redis)]
    figures = []
    for count in (1, 3, 24, 192):
        async with caller_pool(ports, endless(embedding), count, ramp_s=0.1) as callers:
            await asyncio.sleep(0.5)
            before = await upstream.counts()
            cost = await watch_cost(callers, [redis], length.seconds(4))
            used = await upstream.counts() - before
        value = (
            f"{cost.total_us:.0f} µs a request, at {cost.served_per_s:,.0f} requests/s "
            f"and {used['items'] / used['calls']:.1f} a call"
        )
        figures.append(Figure(f"callers: {count}", value))
    return Result(figures)


async def lone(rig: Rig, length: RunLength) -> Result:
    """A lone caller's median latency, instant simulated upstream"""
    upstream = await rig.simulated()
    servers = [
        await rig.bare_proxy(upstream),
        await rig.gateway(upstream),
        await rig.gateway(upstream, await rig.redis()),
    ]
    tallies = dict.fromkeys(servers, Tally())
    for _, server in itertools.product(length.rounds(4), servers):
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


async def memory(rig: Rig, length: RunLength) -> Result:
    """Memory under churn: a new tenant every request, a new model every 32"""
    total = CHURN_REQUESTS // (10 if length.quick else 1)
    gateway = await rig.gateway(await rig.simulated())
    trace: list[tuple[float, float]] = []
    deadline_s = monotonic() + CHURN_WITHIN_S
    async with caller_pool([gateway.port], _churn(), 2 * CALLERS, ramp_s=0.1) as callers:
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
