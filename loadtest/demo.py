"""`make demo`: the same load on a real embedding model, directly and through the gateway."""

import argparse
import itertools
import sys
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from loadtest import real_model
from loadtest.command import bounded, run
from loadtest.load import RunError, Tally, closed_loop, open_loop
from loadtest.processes import ROOT, Gateway, free_port, is_taken
from loadtest.questions import Workload, round_robin
from loadtest.rig import Rig, Upstream

CALLERS = 32
ROUNDS = 3
ROUND_S = 2.0
USUAL_ADMIN_PORT = 8791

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


async def compare(model: Upstream, gateway: Gateway, workload: Workload) -> tuple[Side, Side]:
    direct, through = Side(model.port), Side(gateway.port)
    await closed_loop([gateway.port], workload, CALLERS, 1.0)
    # Interleaving spreads whatever else the machine is doing over both sides.
    for side in (direct, through) * ROUNDS:
        before = await model.counts()
        side.tally += (await closed_loop([side.port], workload, CALLERS, ROUND_S)).all_served()
        side.calls += (await model.counts() - before)["calls"]
    return direct, through


def print_comparison(direct: Side, through: Side) -> None:
    print(f"\n{'':24}{'direct':>10}{'batchgate':>12}")
    for name, measure in (
        ("requests answered", lambda side: side.tally.served),
        ("calls to the model", lambda side: side.calls),
        ("requests a second", lambda side: side.tally.served_per_s),
        ("median latency, ms", lambda side: side.tally.percentile_ms(50)),
        ("p99 latency, ms", lambda side: side.tally.percentile_ms(99)),
    ):
        print(f"  {name:22}{measure(direct):>10,.0f}{measure(through):>12,.0f}")
    gain = through.tally.served_per_s / direct.tally.served_per_s
    print(
        f"\nThrough batchgate: {gain:.2f} times the throughput, "
        f"at {through.tally.served / through.calls:.1f} requests a call.\n"
        f"Every vector agreed with the model's answer to that text alone "
        f"(within {real_model.TOLERANCE:g})."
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
        print(f"{CALLERS} callers send one sentence a request, {ROUNDS * ROUND_S:g} s each way ...")
        print_comparison(*await compare(model, gateway, real_model.workload(reference)))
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
