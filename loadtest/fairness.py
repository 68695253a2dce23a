"""`make fairness`: tenants' shares and `high` latency, over three replicas on one Redis."""

import argparse
import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from loadtest.command import Figure, bounded, run, show
from loadtest.load import caller_pool, open_loop
from loadtest.questions import Question, chat, embedding, endless
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

REPLICAS = 3
SETTLE_S = 2.0
SHARE_TOLERANCE = 0.10
HIGH_SLOWDOWN = 1.5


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


async def fairness(duration_s: float) -> bool:
    print(f"{REPLICAS} replicas, one Redis, a simulated upstream.")
    none_missed = True
    for scenario in (shares, priority):
        for traffic in TRAFFIC:
            with Rig.named(f"fairness-{scenario.__name__}-{traffic.name.split()[-1]}") as rig:
                none_missed &= show(await scenario(rig, traffic, duration_s))
    return none_missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.fairness", description=__doc__)
    parser.add_argument(
        "--seconds",
        type=bounded(float, 2, 300),
        default=13,
        help="length of each measurement (default: %(default)s)",
    )
    options = parser.parse_args()
    run(lambda: fairness(options.seconds))


if __name__ == "__main__":
    main()
