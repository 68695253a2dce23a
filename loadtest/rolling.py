"""A rolling restart of three replicas under load, behind a balancer that goes by /readyz."""

import argparse
import asyncio
import itertools
import signal
from time import monotonic

from loadtest.client import Client
from loadtest.command import Figure, bounded, run, show
from loadtest.load import CallerPool, Outcome, Sample, Tally, ask
from loadtest.processes import Gateway
from loadtest.questions import Workload, chat, embedding, endless, round_robin
from loadtest.rig import Rig
from loadtest.simulated.behaviour import Behaviour

REPLICAS = 3
CALLERS = 64
PROBE_EVERY_S = 0.05
EXIT_WITHIN_S = 30.0
UPSTREAM = Behaviour(call_ms=30, item_ms=0.1, decode_ms_per_token=20, answer_words=10)


class Balancer:
    """Round robin over the ready replicas. It never retries: any lost request counts."""

    def __init__(self, gateways: list[Gateway], workload: Workload) -> None:
        self._clients = {gateway: Client(gateway.port) for gateway in gateways}
        self._ready = list(gateways)
        self._request_numbers = itertools.count()
        self._workload = workload

    async def probe(self, gateway: Gateway) -> None:
        while True:
            is_ready = await gateway.is_ready()
            if is_ready and gateway not in self._ready:
                self._ready.append(gateway)
            elif not is_ready and gateway in self._ready:
                self._ready.remove(gateway)
            await asyncio.sleep(PROBE_EVERY_S)

    async def call(self) -> Sample:
        if not self._ready:
            return Sample(monotonic(), 0.0, Outcome.UNSENT)
        gateway = self._ready[next(self._request_numbers) % len(self._ready)]
        return await ask(self._clients[gateway], next(self._workload))


async def restart(gateway: Gateway) -> tuple[int | None, float]:
    """The old process's exit status (None if it had to be killed), and how long it drained."""
    start_s = monotonic()
    gateway.send_signal(signal.SIGTERM)
    while gateway.exit_status is None and monotonic() - start_s < EXIT_WITHIN_S:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    ending = gateway.exit_status, monotonic() - start_s
    gateway.kill()
    await gateway.start()
    return ending


def judge(tally: Tally, endings: list[tuple[int | None, float]]) -> list[Figure]:
    statuses = [status for status, _ in endings]
    return [
        Figure(
            "failed requests",
            f"{tally.failures or 0} of {len(tally.samples):,}",
            "none",
            tally.served > 0 and not tally.failures,
        ),
        Figure("exit statuses after SIGTERM", str(statuses), "all 0", set(statuses) == {0}),
        Figure("longest drain", f"{max(drain_s for _, drain_s in endings):.1f} s"),
        Figure("slowest request", f"{max(sample.latency_s for sample in tally.samples):.1f} s"),
    ]


async def rolling(rounds: int) -> bool:
    with Rig.named("rolling") as rig:
        upstream = await rig.simulated(UPSTREAM)
        gateways = await rig.fleet(REPLICAS, upstream, await rig.redis(), MAX_IN_FLIGHT=CALLERS)
        print(f"{REPLICAS} replicas, one Redis, a simulated upstream. Logs: {rig.folder}")
        workload = round_robin(
            *[endless(embedding, dimensions=32)] * 9,
            endless(chat, words=UPSTREAM.answer_words),
            endless(chat, words=UPSTREAM.answer_words, stream=True),
        )
        balancer, endings = Balancer(gateways, workload), []
        probes = asyncio.gather(*map(balancer.probe, gateways), return_exceptions=True)
        callers = CallerPool([balancer.call] * CALLERS, ramp_s=0.5)
        try:
            for gateway in gateways * rounds:
                await asyncio.sleep(2)
                print(f"  restarting the replica on port {gateway.port}")
                endings.append(await restart(gateway))
            await asyncio.sleep(2)
            await callers.finish()
        finally:
            probes.cancel()
            await asyncio.gather(probes, callers.cancel(), return_exceptions=True)
        return show(judge(Tally(callers.samples), endings))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.rolling", description=__doc__)
    parser.add_argument(
        "--rounds",
        type=bounded(int, 1, 50),
        default=2,
        help="times that each replica is restarted (default: %(default)s)",
    )
    options = parser.parse_args()
    run(lambda: rolling(options.rounds))


if __name__ == "__main__":
    main()
