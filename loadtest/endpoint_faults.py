"""The second part of `make chaos`: a pool's servers are killed, frozen and restored under load."""

import asyncio
import signal
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from time import monotonic

from loadtest.client import Client
from loadtest.command import Figure
from loadtest.load import CallerPool, Outcome, Sample, Tally, ask
from loadtest.questions import chat, embedding, endless
from loadtest.rig import Rig, Simulated
from loadtest.simulated.behaviour import Behaviour

SERVERS, REPLICAS, CALLERS_OF_EACH_KIND = 3, 2, 8
HEALTHY = Behaviour(call_ms=20, item_ms=0.1, decode_ms_per_token=1, answer_words=3)
SETTINGS = {"ENDPOINT_MAX_IN_FLIGHT": 4, "RETRIES": 2, "UPSTREAM_TIMEOUT_S": 2}
OUTAGE_S = 7.0
# A server that has just been through another fault is ejected for longer.
RESTORED_S = 45.0
HUNG_S = 45.0


@asynccontextmanager
async def _dead(*servers: Simulated) -> AsyncIterator[None]:
    for server in servers:
        server.kill()
    yield
    await asyncio.gather(*(server.start() for server in servers))


@asynccontextmanager
async def _frozen(server: Simulated) -> AsyncIterator[None]:
    server.send_signal(signal.SIGSTOP)
    yield
    server.send_signal(signal.SIGCONT)


@asynccontextmanager
async def _failing(server: Simulated) -> AsyncIterator[None]:
    await server.behave(replace(HEALTHY, error_share=1))
    yield
    await server.behave(HEALTHY)


async def _seconds_until_all_are_used(servers: Sequence[Simulated]) -> float:
    start_s = monotonic()
    while monotonic() - start_s < RESTORED_S:
        before = [await server.counts() for server in servers]
        await asyncio.sleep(0.5)
        after = [await server.counts() for server in servers]
        if all(new["items"] > old["items"] + 20 for old, new in zip(before, after, strict=True)):
            break
    return monotonic() - start_s


def is_excused(kind: str, sample: Sample, fault: str) -> bool:
    """What may have been processed is not sent again after silence, or once its reply has begun."""
    if kind == "embedding":
        return False
    if sample.outcome is Outcome.ERROR:
        return (fault, sample.status) == ("frozen", 504)
    is_broken_stream = (kind, sample.outcome, sample.status) == ("stream", Outcome.BROKEN, 200)
    return is_broken_stream and fault in ("killed", "frozen")


async def endpoint_faults() -> list[Figure]:
    with Rig.named("chaos-pool") as rig:
        servers = [await rig.simulated(HEALTHY) for _ in range(SERVERS)]
        redis = await rig.redis()
        gateways = [await rig.pool_gateway(servers, redis, **SETTINGS) for _ in range(REPLICAS)]
        print(f"{REPLICAS} replicas, a pool of {SERVERS} simulated servers. Logs: {rig.folder}")
        workloads = {
            "embedding": endless(embedding, dimensions=32),
            "chat": endless(chat, words=HEALTHY.answer_words),
            "stream": endless(chat, words=HEALTHY.answer_words, stream=True),
        }
        clients = [Client(gateway.port) for gateway in gateways] * (
            CALLERS_OF_EACH_KIND // REPLICAS
        )
        loads = {
            kind: CallerPool([lambda c=c, w=workload: ask(c, next(w), HUNG_S) for c in clients])
            for kind, workload in workloads.items()
        }
        faults = (
            ("killed", "a server is killed", _dead(servers[0])),
            ("frozen", "a server is frozen", _frozen(servers[1])),
            ("failing", "a server answers only 5xx", _failing(servers[2])),
            ("killed", "two servers are killed", _dead(*servers[:2])),
        )
        spans_s, restored_s = [], []
        try:
            await asyncio.sleep(3)
            for name, description, fault in faults:
                print(f"  {description}")
                start_s = monotonic()
                async with fault:
                    await asyncio.sleep(OUTAGE_S)
                spans_s.append((name, start_s, monotonic()))
                restored_s.append(await _seconds_until_all_are_used(servers))
            await asyncio.gather(*(load.finish() for load in loads.values()))
        finally:
            await asyncio.gather(*(load.cancel() for load in loads.values()))
        return _judge({kind: load.samples for kind, load in loads.items()}, spans_s, restored_s)


def _judge(
    samples: dict[str, list[Sample]],
    spans_s: list[tuple[str, float, float]],
    restored_s: list[float],
) -> list[Figure]:
    def fault_met(sample: Sample) -> str:
        end_s = sample.due_s + sample.latency_s
        return next((name for name, a, b in spans_s if sample.due_s <= b and a <= end_s), "")

    figures, excused = [], Counter[str]()
    for kind, own in samples.items():
        failed = [sample for sample in own if sample.outcome is not Outcome.OK]
        others = Tally([each for each in failed if not is_excused(kind, each, fault_met(each))])
        excused[kind] = len(failed) - len(others.samples)
        value = f"{others.failures or 0} of {len(own):,}"
        is_met = bool(own) and not others.samples
        figures.append(Figure(f"pool: failed, wrong or hung, {kind}", value, "none", is_met))
    waits = ", ".join(f"{each:.0f}" for each in restored_s)
    return [
        *figures,
        Figure(
            "pool: seconds until a restored server was in use again",
            waits,
            f"under {RESTORED_S:g}",
            max(restored_s) < RESTORED_S,
        ),
        Figure(
            "pool: timed out on the frozen server, or broken off in mid-stream",
            f"{excused['chat']} chats, {excused['stream']} streams",
        ),
    ]
