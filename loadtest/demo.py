"""`make demo`: three loads, each sent directly and then through the gateway."""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import TypeVar

from loadtest import real_model
from loadtest.bench import limited, reindex
from loadtest.command import bounded, run
from loadtest.load import RunError, Tally, closed_loop, open_loop, poisson
from loadtest.processes import ROOT, Gateway, free_port, is_taken
from loadtest.questions import Workload, embedding, endless, round_robin
from loadtest.rig import Rig, Upstream

CALLERS = 32
ROUNDS = 3
ROUND_S = 2.0
CAPPED_S = 4.0
USUAL_ADMIN_PORT = 8791

S = TypeVar("S")

NEXT_STEPS = """
To put it in front of your own API:

  {command} --upstream-url https://api.openai.com
  export OPENAI_BASE_URL=http://127.0.0.1:8790/v1    # where your application runs

Your application keeps its own key and needs no other change."""


@dataclass
class Side:
    port: int
    tally: Tally = field(default_factory=Tally)
    calls: int = 0


def print_table(sides: Sequence[S], rows: Mapping[str, Callable[[S], float]]) -> None:
    print(f"\n{'':30}{'direct':>10}{'batchgate':>12}")
    direct, through = sides
    for name, measure in rows.items():
        print(f"  {name:28}{measure(direct):>10,.0f}{measure(through):>12,.0f}")
    print()


async def many_callers(model: Upstream, gateway: Gateway, workload: Workload) -> float:
    """Returns the requests a second through the gateway."""
    print(
        f"\n1. Many callers, on the real model\n"
        f"{CALLERS} callers send one sentence a request, {ROUNDS * ROUND_S:g} s each way ..."
    )
    sides = direct, through = Side(model.port), Side(gateway.port)
    await closed_loop([gateway.port], workload, CALLERS, 1.0)
    # Interleaving spreads whatever else the machine is doing over both sides.
    for side in sides * ROUNDS:
        before = await model.counts()
        side.tally += (await closed_loop([side.port], workload, CALLERS, ROUND_S)).all_served()
        side.calls += (await model.counts() - before)["calls"]
    print_table(
        sides,
        {
            "requests answered": lambda side: side.tally.served,
            "calls to the model": lambda side: side.calls,
            "requests a second": lambda side: side.tally.served_per_s,
            "median latency, ms": lambda side: side.tally.percentile_ms(50),
            "p99 latency, ms": lambda side: side.tally.percentile_ms(99),
        },
    )
    gain = through.tally.served_per_s / direct.tally.served_per_s
    print(
        f"Through batchgate: {gain:.2f} times the throughput, "
        f"at {through.tally.served / through.calls:.1f} requests a call."
    )
    return through.tally.served_per_s


async def request_cap(rig: Rig) -> None:
    print(
        f"\n2. A request cap, on a simulated provider\n"
        f"It allows {limited.UPSTREAM.calls_per_s:g} calls a second, and batchgate is told so "
        f"(--upstream-rpm {limited.UPSTREAM_RPM:g}).\n"
        f"{limited.RATE_PER_S:,} requests a second arrive, {CAPPED_S:g} s each way, "
        "and none is retried ..."
    )
    provider = await rig.simulated(limited.UPSTREAM)
    gateway = await rig.gateway(provider, UPSTREAM_RPM=limited.UPSTREAM_RPM)
    sides = direct, through = Side(provider.port), Side(gateway.port)
    arrivals = poisson((limited.RATE_PER_S, CAPPED_S))
    for side in sides:
        # This also gives each side a full allowance.
        await provider.behave(limited.UPSTREAM)
        before = await provider.counts()
        side.tally = await open_loop(side.port, endless(embedding), arrivals)
        side.calls = (await provider.counts() - before)["calls"]
    print_table(
        sides,
        {
            "requests answered": lambda side: side.tally.served,
            "requests that failed": lambda side: len(arrivals) - side.tally.served,
            "calls to the provider": lambda side: side.calls,
        },
    )
    print(
        f"Through batchgate: {through.tally.served / direct.tally.served:.0f} times as many "
        f"answers, in a median of {through.tally.percentile_ms(50):,.0f} ms. "
        f"A call takes {limited.UPSTREAM.call_ms:g} ms or more."
    )


async def queries_beside_a_reindex(rig: Rig, model: Upstream, sentences_per_s: float) -> None:
    # A list then takes the model a few seconds, whatever the machine's speed.
    items = min(reindex.LIST_ITEMS, 50 * math.ceil(1.5 * sentences_per_s / 50))
    print(
        "\n3. Live queries beside a re-index, on the real model\n"
        f"An indexer sends lists of {items:,} passages at low priority, and queries come at "
        "high priority.\nbatchgate makes one call at a time (--max-in-flight 1) ..."
    )
    sides = direct, through = await reindex.measure(rig, model, items, range(1))
    print_table(
        sides,
        {
            "queries answered": lambda side: side.queries.served,
            "median query, ms": lambda side: side.queries.percentile_ms(50),
            "slowest query, ms": lambda side: side.queries.percentile_ms(100),
            "passages indexed a second": lambda side: side.items_per_s,
        },
    )
    share = through.queries.percentile_ms(50) / direct.queries.percentile_ms(50)
    print(
        f"Through batchgate: the median query takes {share:.0%} of the time, "
        f"and the re-index runs at {through.items_per_s / direct.items_per_s:.0%} of its speed."
    )


async def keep_busy(gateway: Gateway, reference: real_model.Reference, minutes: float) -> None:
    print(
        f"\nStatus page: http://127.0.0.1:{gateway.admin_port}/\n"
        f"Embeddings:  {gateway.url}/v1/embeddings\n"
        f"Sending light traffic for {minutes:g} minutes. Ctrl-C stops it."
    )
    tenants = [
        real_model.workload(reference, headers={"X-Batchgate-Tenant": name})
        for name in ("search", "support", "indexer")
    ]
    workload, end_s = round_robin(*tenants), monotonic() + 60 * minutes
    # Bursts of changing size give the charts something to show.
    for size in itertools.cycle((1, 1, 2, 4, 8, 16, 24, 16, 8, 4, 2)):
        if monotonic() >= end_s:
            return
        (await open_loop(gateway.port, workload, [0.0] * size + [0.5])).all_served()


def choose_admin_port(asked: int | None) -> int:
    port = asked or USUAL_ADMIN_PORT
    if not is_taken(port):
        return port
    if asked:
        raise RunError(f"port {port} is taken: give another --admin-port, or none")
    print(f"Port {port} is taken, so the status page gets another.")
    return free_port()


async def demo(files: tuple[Path, Path], options: argparse.Namespace) -> bool:
    admin_port = choose_admin_port(options.admin_port) if options.stay else None
    with Rig.named("demo") as rig:
        print(f"Starting {real_model.MODEL} on onnxruntime, and batchgate before it ...")
        model = await rig.model_server(*files)
        gateway = await rig.gateway(model, admin_port=admin_port)
        reference = await real_model.reference_vectors(model.port, real_model.texts(256))
        sentences_per_s = await many_callers(model, gateway, real_model.workload(reference))
        await request_cap(rig)
        await queries_beside_a_reindex(rig, model, sentences_per_s)
        print(
            "\nEvery answer was checked. Each of the model's vectors agreed with its answer to "
            f"that text\nalone (within {real_model.TOLERANCE:g})."
        )
        command = Path(sys.executable).with_name("batchgate")
        shown = command.relative_to(ROOT) if command.is_relative_to(ROOT) else command
        print(NEXT_STEPS.format(command=shown))
        if options.stay:
            await keep_busy(gateway, reference, options.stay)
        else:
            print("\nTo watch the live status page: make demo ARGS=--stay")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.demo", description=__doc__)
    parser.add_argument(
        "--stay",
        nargs="?",
        const=15,
        type=bounded(float, 0.01, 240),
        metavar="MINUTES",
        help="keep running with light traffic, to show the status page (default: 15 minutes)",
    )
    parser.add_argument(
        "--admin-port",
        type=bounded(int, 1024, 65535),
        help=f"of the status page, with --stay (default: {USUAL_ADMIN_PORT}, or any if taken)",
    )
    options = parser.parse_args()
    # Ctrl-C is how --stay is meant to end, so it is no failure there.
    run(lambda: demo(real_model.download(), options), stopped_status=0 if options.stay else 130)


if __name__ == "__main__":
    main()
