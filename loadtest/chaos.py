"""`make chaos`: replicas, Redis, a pool's servers and the job store fail under load."""

import argparse
import asyncio
import signal
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import Any

from redis.asyncio import Redis

from loadtest.client import HOST, Client
from loadtest.command import Figure, bounded, run, show
from loadtest.endpoint_faults import endpoint_faults
from loadtest.job_faults import job_faults
from loadtest.job_rig import STORES
from loadtest.load import CallerPool, Outcome, Sample, Tally, ask
from loadtest.processes import Gateway, Server
from loadtest.questions import (
    Question,
    Workload,
    chat,
    embedding,
    endless,
    round_robin,
    streamed_prompts,
)
from loadtest.rig import Rig, Simulated
from loadtest.simulated.behaviour import Behaviour

REPLICAS = 3
CALLERS_PER_REPLICA = 48
# Longer than a lease, so that the others must take over.
OUTAGE_S = 7.0
RECOVERY_S = 10.0
SLOW_CALL_MS = 600
# Past the gateway's queue timeout, by which it must have answered one way or another.
HUNG_S = 45.0
MAX_EXTRA_LOAD_S = 300.0
KEYS_GONE_S = 60.0

HEALTHY = Behaviour(
    call_ms=20, item_ms=0.1, decode_ms_per_token=1, answer_words=3, track_items=True
)
FAULTY = replace(
    HEALTHY,
    refused_share=0.004,
    error_share=0.02,
    reset_share=0.02,
    cut_share=0.1,
    garbled_share=0.02,
)
# The most items that one caller puts in a call of each shape. A call with more was merged.
OWN_ITEMS = {"prompt stream": 2, "composite": 1, "composite stream": 1}


def workload(label: str) -> Workload:
    def asking(make: Callable[..., Question], **options: Any) -> Workload:
        return endless(make, label, words=HEALTHY.answer_words, **options)

    composite = {"headers": {"X-Batchgate-Mode": "composite"}, "max_tokens": 16}
    usage = {"stream_options": {"include_usage": True}}
    return round_robin(
        *[endless(embedding, label, dimensions=32)] * 66,
        # Unmerged requests and streams hold slots too, and must survive the same faults.
        asking(chat),
        asking(chat, stream=True),
        # A stream merges only within its replica, so those that can merge are sent together.
        *[asking(streamed_prompts), asking(streamed_prompts, count=2, **usage)] * 2,
        *[asking(chat, **composite)] * 4,
        *[asking(chat, stream=True, **composite), asking(chat, stream=True, **composite, **usage)]
        * 2,
    )


@dataclass
class Replica:
    """A gateway with callers of its own, as a sidecar has."""

    name: str
    gateway: Gateway
    # From its death until it was ready again.
    dead_spans_s: list[tuple[float, float]] = field(default_factory=list)
    frozen_spans_s: list[tuple[float, float]] = field(default_factory=list)
    samples: list[tuple[str, Sample]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.client = Client(self.gateway.port)
        self._workload = workload(self.name)

    def held_for_others(self, open_calls: dict[int, list[str]]) -> int:
        own_calls = (open_calls.get(port, []) for port in self.gateway.local_ports())
        return sum(not item.startswith(self.name) for items in own_calls for item in items)

    async def call(self) -> Sample:
        question = next(self._workload)
        sample = await ask(self.client, question, HUNG_S)
        self.samples.append((question.text, sample))
        return sample


def overlaps(sample: Sample, spans_s: Sequence[tuple[float, float]]) -> bool:
    return any(
        sample.due_s <= end and start <= sample.due_s + sample.latency_s for start, end in spans_s
    )


def cause(sample: Sample, dead_spans_s: Sequence[tuple[float, float]], met_fault: bool) -> str:
    """Why a request ended as it did. `met_fault`: it was in a call that the upstream failed."""
    if sample.outcome is Outcome.BROKEN and overlaps(sample, dead_spans_s):
        return "own replica"
    if sample.outcome is Outcome.ERROR and met_fault and sample.status in (429, 500, 502, 503):
        return "upstream"
    if sample.outcome is Outcome.BROKEN and met_fault and sample.status == 200:
        return "broken stream"
    if sample.outcome in (Outcome.OK, Outcome.WRONG, Outcome.HUNG):
        return sample.outcome
    return "other"


@dataclass
class FaultInjector:
    upstream: Simulated
    redis: Server
    replicas: list[Replica]
    behaviour: Behaviour = HEALTHY
    rejoined: list[bool] = field(default_factory=list)
    # For each replica killed or frozen, the other replicas' requests that it was holding.
    remote_members: list[int] = field(default_factory=list)

    async def inject_all(self) -> None:
        await asyncio.sleep(3)
        await self._hold("a replica is killed", self._leader_dead())
        await self._hold("Redis is killed, and comes back empty", self._redis_dead())
        await self._hold("a replica is frozen", self._leader_frozen())
        await self._hold("Redis is frozen", self._redis_frozen())
        await self._hold("Redis is full", self._redis_full())
        await self._hold("Redis restarts at once", self._redis_dead(), duration_s=0)
        print("  the upstream starts to give 429s, 5xx, resets and broken streams")
        self.behaviour = FAULTY
        await self.upstream.behave(FAULTY)
        await asyncio.sleep(OUTAGE_S)
        await self._hold("a replica and Redis are killed", self._leader_dead(), self._redis_dead())
        await self._hold("a replica is frozen", self._leader_frozen())
        await self.upstream.behave(HEALTHY)

    async def _hold(
        self,
        description: str,
        *faults: AbstractAsyncContextManager[None],
        duration_s: float = OUTAGE_S,
    ) -> None:
        print(f"  {description}")
        async with AsyncExitStack() as stack:
            for fault in faults:
                await stack.enter_async_context(fault)
            await asyncio.sleep(duration_s)
        self.rejoined.append(await self._shares_batches_again())
        await asyncio.sleep(1)

    async def _shares_batches_again(self) -> bool:
        """A replica's items can share a call with another's only through Redis."""
        deadline_s = monotonic() + RECOVERY_S
        await asyncio.sleep(0.5)
        before = await self.upstream.counts()
        while monotonic() < deadline_s:
            await asyncio.sleep(0.2)
            since = await self.upstream.counts() - before
            if all(since[f"shared:{replica.name}"] for replica in self.replicas):
                return True
        print(f"    the replicas did not all share calls again within {RECOVERY_S:g} s")
        return False

    async def _busiest_leader(self) -> Replica:
        """The replica with most of the others' requests in its open upstream calls.

        A replica chosen at random often holds none, and its loss would prove little.
        """
        await self.upstream.behave(replace(self.behaviour, call_ms=SLOW_CALL_MS))
        for _ in range(10):
            await asyncio.sleep(SLOW_CALL_MS / 4000)
            calls = await self.upstream.open_calls()
            held = [replica.held_for_others(calls) for replica in self.replicas]
            if any(held):
                break
        await self.upstream.behave(self.behaviour)
        self.remote_members.append(max(held))
        return self.replicas[held.index(max(held))]

    @asynccontextmanager
    async def _leader_dead(self) -> AsyncIterator[None]:
        replica, start_s = await self._busiest_leader(), monotonic()
        replica.gateway.kill()
        yield
        await replica.gateway.start()
        replica.dead_spans_s.append((start_s, monotonic()))

    @asynccontextmanager
    async def _leader_frozen(self) -> AsyncIterator[None]:
        replica, start_s = await self._busiest_leader(), monotonic()
        replica.gateway.send_signal(signal.SIGSTOP)
        yield
        replica.gateway.send_signal(signal.SIGCONT)
        replica.frozen_spans_s.append((start_s, monotonic()))

    @asynccontextmanager
    async def _redis_dead(self) -> AsyncIterator[None]:
        self.redis.kill()
        yield
        await self.redis.start()

    @asynccontextmanager
    async def _redis_frozen(self) -> AsyncIterator[None]:
        self.redis.send_signal(signal.SIGSTOP)
        yield
        self.redis.send_signal(signal.SIGCONT)

    @asynccontextmanager
    async def _redis_full(self) -> AsyncIterator[None]:
        async with Redis(host=HOST, port=self.redis.port) as connection:
            await connection.config_set("maxmemory", 1)
            yield
            await connection.config_set("maxmemory", 0)


async def keys_left(redis: Server) -> Figure:
    start_s = monotonic()
    async with Redis(host=HOST, port=redis.port) as connection:
        while (keys := await connection.dbsize()) and monotonic() - start_s < KEYS_GONE_S:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
    value = f"{keys} after {monotonic() - start_s:.0f} s"
    return Figure("keys in the idle Redis", value, "none", keys == 0)


def judge_requests(replicas: list[Replica], faulted: set[str], min_answers: int) -> list[Figure]:
    causes: Counter[str] = Counter()
    others, slowest_s = Tally(), 0.0
    for replica in replicas:
        for text, sample in replica.samples:
            why = cause(sample, replica.dead_spans_s, text in faulted)
            causes[why] += 1
            if why == "other":
                others.samples.append(sample)
            if why == "ok" and text not in faulted and not overlaps(sample, replica.frozen_spans_s):
                slowest_s = max(slowest_s, sample.latency_s)
    return [
        Figure(
            "answers checked", f"{causes['ok']:,}", f"{min_answers:,}", causes["ok"] >= min_answers
        ),
        Figure(
            "wrong answers, and broken streams that look complete",
            str(causes["wrong"]),
            "none",
            not causes["wrong"],
        ),
        Figure("hung requests", str(causes["hung"]), "none", not causes["hung"]),
        Figure(
            "failed by Redis, by another replica, or for no known reason",
            str(others.failures or 0),
            "none",
            not others.samples,
        ),
        Figure(
            "slowest answer from a healthy replica and upstream call",
            f"{slowest_s:.1f} s",
            f"{RECOVERY_S:g} s",
            slowest_s <= RECOVERY_S,
        ),
        Figure("refused or cut off by their own dead replica", str(causes["own replica"])),
        Figure("failed by an upstream fault that they met", str(causes["upstream"])),
        Figure("streams that the upstream broke off, visibly", str(causes["broken stream"])),
    ]


def judge_calls(
    counts: Counter[str], rejoined: list[bool], remote_members: list[int]
) -> list[Figure]:
    injected = f"{counts['refused']} 429s, {counts['errors']} 5xx, {counts['resets']} resets"
    injected += f", {counts['cuts']} broken streams, {counts['garbled']} garbled composite replies"
    largest = {shape: counts[f"largest:{shape}"] for shape in OWN_ITEMS}
    repeated = (
        f"{counts['repeated_calls']} of {counts['calls']:,} ({counts['repeated_items']} items)"
    )
    return [
        Figure(
            "others' requests held by each replica that was struck",
            str(remote_members),
            "some each time, or the fault shows nothing",
            all(remote_members),
        ),
        Figure(
            "faults after which all replicas shared calls again",
            f"{sum(rejoined)} of {len(rejoined)}",
            f"all, within {RECOVERY_S:g} s",
            all(rejoined),
        ),
        Figure(
            "items in the largest call of each shape",
            str(largest),
            "more than one caller's, or merging went untested",
            all(largest[shape] > own for shape, own in OWN_ITEMS.items()),
        ),
        Figure("faults from the simulated upstream", injected),
        Figure("upstream calls that repeated work already accepted", repeated),
    ]


async def fleet_faults(min_answers: int) -> list[Figure]:
    with Rig.named("chaos") as rig:
        upstream, redis = await rig.simulated(HEALTHY), await rig.redis()
        # A limit on slots makes a dead replica's leases matter to the others.
        gateways = await rig.fleet(REPLICAS, upstream, redis, MAX_IN_FLIGHT=6)
        replicas = [Replica(f"replica{i}", gateway) for i, gateway in enumerate(gateways)]
        print(f"{REPLICAS} replicas, one Redis, a simulated upstream. Logs: {rig.folder}")
        callers = CallerPool([replica.call for replica in replicas] * CALLERS_PER_REPLICA)
        injector = FaultInjector(upstream, redis, replicas)
        try:
            await injector.inject_all()
            deadline_s = monotonic() + MAX_EXTRA_LOAD_S
            while Tally(callers.samples).served < min_answers and monotonic() < deadline_s:  # noqa: ASYNC110
                await asyncio.sleep(1)
            await callers.finish()
        finally:
            await callers.cancel()
        print("Waiting for Redis to empty ...")
        figures = judge_requests(replicas, await upstream.faulted_texts(), min_answers)
        figures += judge_calls(await upstream.counts(), injector.rejoined, injector.remote_members)
        return [*figures, await keys_left(redis)]


async def chaos(count: int, only: str | None, seed: int) -> bool:
    parts = {
        "fleet": partial(fleet_faults, count),
        "pool": endpoint_faults,
        **{f"jobs-{store}": partial(job_faults, store, count, seed) for store in STORES},
    }
    return all([show(await part()) for name, part in parts.items() if name.startswith(only or "")])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.chaos", description=__doc__)
    parser.add_argument(
        "--requests",
        type=bounded(int, 1, 500_000),
        default=50_000,
        help="the fewest requests that the fleet answers, and the lines that jobs run on each "
        "store (default: %(default)s)",
    )
    parts = ("fleet", "pool", "jobs", *(f"jobs-{store}" for store in STORES))
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--seed", type=int, default=1, help="for the faults that jobs meet")
    options = parser.parse_args()
    run(lambda: chaos(options.requests, options.only, options.seed))


if __name__ == "__main__":
    main()
