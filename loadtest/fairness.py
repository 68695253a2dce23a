"""`make fairness`: tenants' shares, `high` latency, and what a bad neighbour can do."""

import argparse
import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from loadtest.command import Figure, bounded, run, show
from loadtest.isolation import BACKENDS, bad_neighbour
from loadtest.load import caller_pool, open_loop
from loadtest.neighbours import KINDS
from loadtest.questions import Question, chat, embedding, endless
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

REPLICAS = 3
SETTLE_S = 2.0
SHARE_TOLERANCE = 0.10
HIGH_SLOWDOWN = 1.5
DURATION_S = 13.0
NEIGHBOUR_DURATION_S = 5.0


class Tenant(NamedTuple):
    name: str
    weight: int
    tokens_per_request: int
    replicas: tuple[int, ...]
    callers: int


# Sharing by request, by caller or by replica would each favour the lightest tenant.
TENANTS = (
    Tenant("light", 1, 120, (0, 1, 2), 240),
    Tenant("middle", 2, 40, (1, 2), 120),
    Tenant("heavy", 4, 80, (0,), 120),
)


class Traffic(NamedTuple):
    name: str
    make: Callable[..., Question]
    upstream_call_ms: float


TRAFFIC = (
    Traffic("merged embeddings", partial(embedding, dimensions=32), 25),
    Traffic("unmerged chat", partial(chat, system="", max_tokens=2), 10),
)


def judge_shares(traffic: str, tokens: Counter[str]) -> list[Figure]:
    all_tokens = sum(tokens[tenant.name] for tenant in TENANTS) or 1
    all_weights = sum(tenant.weight for tenant in TENANTS)
    figures = []
    for tenant in TENANTS:
        share, due = tokens[tenant.name] / all_tokens, tenant.weight / all_weights
        figures.append(
            Figure(
                f"{traffic}, share of tokens at weight {tenant.weight}",
                f"{share:.1%}, {share / due - 1:+.1%} off its due of {due:.1%}",
                f"within {SHARE_TOLERANCE:.0%}",
                abs(share / due - 1) <= SHARE_TOLERANCE,
            )
        )
    return figures


async def shares(rig: Rig, traffic: Traffic, duration_s: float) -> list[Figure]:
    config = rig.folder / "tenants.toml"
    config.write_text("".join(f"[tenants.{t.name}]\nweight = {t.weight}\n" for t in TENANTS))
    upstream = await rig.simulated(Behaviour(call_ms=traffic.upstream_call_ms, track_items=True))
    gateways = await rig.fleet(
        REPLICAS, upstream, await rig.redis(), CONFIG=config, MAX_IN_FLIGHT=2, MAX_BATCH_SIZE=16
    )
    async with AsyncExitStack() as stack:
        for tenant in TENANTS:
            headers = {"X-Batchgate-Tenant": tenant.name}
            work = endless(traffic.make, tenant.name, tenant.tokens_per_request, headers=headers)
            ports = [gateways[index].port for index in tenant.replicas]
            await stack.enter_async_context(caller_pool(ports, work, tenant.callers, ramp_s=0.5))
        await asyncio.sleep(SETTLE_S)
        before = await upstream.counts()
        await asyncio.sleep(duration_s)
        used = await upstream.counts() - before
    return judge_shares(traffic.name, Counter({t.name: used[f"tokens:{t.name}"] for t in TENANTS}))


async def priority(rig: Rig, traffic: Traffic, duration_s: float) -> list[Figure]:
    upstream = await rig.simulated(Behaviour(call_ms=80, item_ms=0.1))
    gateways = await rig.fleet(
        REPLICAS, upstream, await rig.redis(), MAX_IN_FLIGHT=4, RESERVED_HIGH=1, MAX_BATCH_SIZE=16
    )
    high = endless(
        traffic.make, headers={"X-Batchgate-Priority": "high", "X-Batchgate-Tenant": "a"}
    )
    low = endless(traffic.make, headers={"X-Batchgate-Priority": "low", "X-Batchgate-Tenant": "b"})
    # Further apart than a call takes, so that one reserved slot is enough for them.
    times_s = [0.125 * index for index in range(round(duration_s / 0.125))]
    await open_loop(gateways[0].port, high, times_s[:4])
    unloaded = (await open_loop(gateways[0].port, high, times_s)).all_served()
    async with caller_pool([gateway.port for gateway in gateways], low, 300, ramp_s=0.5) as flood:
        await asyncio.sleep(SETTLE_S)
        flooded, lows = await asyncio.gather(
            open_loop(gateways[0].port, high, times_s), flood.watch(duration_s)
        )
    unloaded_ms, flooded_ms = unloaded.percentile_ms(99), flooded.percentile_ms(99)
    return [
        Figure(
            f"{traffic.name}, high p99 under a low flood",
            f"{flooded_ms / unloaded_ms:.2f} times its unloaded p99 "
            f"({flooded_ms:.0f} and {unloaded_ms:.0f} ms)",
            f"at most {HIGH_SLOWDOWN}",
            flooded_ms <= HIGH_SLOWDOWN * unloaded_ms,
        ),
        Figure(
            f"{traffic.name}, the flood",
            f"{lows.all_served().served_per_s:.0f} requests/s, p50 {lows.percentile_ms(50):.0f} ms",
        ),
    ]


SCENARIOS = {"shares": shares, "priority": priority}
NAMES = [*SCENARIOS, "neighbour", *KINDS, *BACKENDS]


def select(only: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """The scenarios, and the backends and kinds of the bad-neighbour run, that these names pick."""
    scenarios, backends, kinds = (
        [name for name in names if name in only] for names in (SCENARIOS, BACKENDS, KINDS)
    )
    if backends or kinds or "neighbour" in only:
        return scenarios, backends or list(BACKENDS), kinds or list(KINDS)
    return scenarios, [], []


async def fairness(only: Sequence[str], duration_s: float | None) -> bool:
    scenarios, backends, kinds = select(only)
    if scenarios:
        print(f"{REPLICAS} replicas, one Redis, a simulated upstream.")
    none_missed = True
    for name in scenarios:
        for traffic in TRAFFIC:
            with Rig.named(f"fairness-{name}-{traffic.name.split()[-1]}") as rig:
                none_missed &= show(await SCENARIOS[name](rig, traffic, duration_s or DURATION_S))
    for backend in backends:
        with Rig.named(f"fairness-neighbour-{backend}") as rig:
            none_missed &= await bad_neighbour(
                rig, backend, kinds, duration_s or NEIGHBOUR_DURATION_S
            )
    return none_missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.fairness", description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"some of: {', '.join(NAMES)}")
    parser.add_argument(
        "--seconds",
        type=bounded(float, 2, 300),
        help=f"length of each measurement (default: {DURATION_S:g}, "
        f"and {NEIGHBOUR_DURATION_S:g} beside a neighbour)",
    )
    options = parser.parse_args()
    only = options.only.split(",") if options.only else NAMES
    if unknown := [name for name in only if name not in NAMES]:
        parser.error(f"--only: no such name: {', '.join(unknown)}")
    run(lambda: fairness(only, options.seconds))


if __name__ == "__main__":
    main()
