"""Closed-loop and open-loop load, and the tally of what came back."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from time import monotonic
from typing import NamedTuple

from loadtest.client import Client, CutOff
from loadtest.questions import Question, Workload

MAX_OPEN_REQUESTS = 5000


class RunError(Exception):
    """The run cannot go on, or its figures would mean nothing. The message is for the user."""


class Outcome(StrEnum):
    OK = "ok"
    WRONG = "wrong"  # Status 200 with an answer that is not this request's.
    ERROR = "error"
    BROKEN = "broken"
    HUNG = "hung"
    UNSENT = "unsent"  # An open loop had too many requests open already.


class Sample(NamedTuple):
    due_s: float
    latency_s: float
    outcome: Outcome
    status: int = 0


@dataclass
class Tally:
    samples: list[Sample] = field(default_factory=list)
    elapsed_s: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.samples + other.samples, self.elapsed_s + other.elapsed_s)

    def count(self, outcome: Outcome) -> int:
        return sum(sample.outcome is outcome for sample in self.samples)

    @property
    def served(self) -> int:
        return self.count(Outcome.OK)

    @property
    def served_per_s(self) -> float:
        return self.served / self.elapsed_s

    @property
    def failures(self) -> dict[str, int]:
        failed = (sample for sample in self.samples if sample.outcome is not Outcome.OK)
        return dict(Counter(f"{s.outcome} {s.status or ''}".strip() for s in failed))

    def percentile_ms(self, percent: float) -> float:
        """By nearest rank. A failed request counts as endless, so failing fast earns nothing."""
        waits_s = sorted(s.latency_s if s.outcome is Outcome.OK else math.inf for s in self.samples)
        return 1000 * waits_s[math.ceil(len(waits_s) * percent / 100) - 1]

    def after(self, warm_up_s: float) -> "Tally":
        start_s = min(sample.due_s for sample in self.samples) + warm_up_s
        return Tally([s for s in self.samples if s.due_s >= start_s], self.elapsed_s - warm_up_s)

    def none_wrong(self) -> "Tally":
        if self.count(Outcome.WRONG):
            raise RunError(f"wrong answers among {len(self.samples)} requests: {self.failures}")
        return self

    def all_served(self) -> "Tally":
        if self.failures or not self.samples:
            raise RunError(f"{self.served} of {len(self.samples)} served: {self.failures}")
        return self


async def ask(
    client: Client, question: Question, timeout_s: float = 30, due_s: float | None = None
) -> Sample:
    due_s = monotonic() if due_s is None else due_s
    try:
        response = await client.send(question.request, timeout_s)
    except OSError as error:
        if isinstance(error, CutOff) and error.partial:
            outcome = Outcome.BROKEN if question.is_begun_by(error.partial.body) else Outcome.WRONG
            return Sample(due_s, monotonic() - due_s, outcome, error.partial.status)
        outcome = Outcome.HUNG if isinstance(error, TimeoutError) else Outcome.BROKEN
        return Sample(due_s, monotonic() - due_s, outcome)
    latency_s = monotonic() - due_s
    if response.status != 200:
        return Sample(due_s, latency_s, Outcome.ERROR, response.status)
    outcome = Outcome.OK if question.is_answered_by(response.body) else Outcome.WRONG
    return Sample(due_s, latency_s, outcome, 200)


Caller = Callable[[], Awaitable[Sample]]


class CallerPool:
    """Callers that each send their next request when the last one is answered."""

    def __init__(self, callers: Sequence[Caller], ramp_s: float = 0.0) -> None:
        self.samples: list[Sample] = []
        self._stopping = False
        self._tasks = [
            asyncio.create_task(self._repeat(caller, ramp_s * index / len(callers)))
            for index, caller in enumerate(callers)
        ]

    async def _repeat(self, caller: Caller, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        while not self._stopping:
            sample = await caller()
            self.samples.append(sample)
            if sample.outcome is not Outcome.OK:
                await asyncio.sleep(0.05)  # Or a dead port would make the caller spin.

    async def watch(self, duration_s: float) -> Tally:
        """The requests that end in the coming `duration_s`."""
        first, start_s = len(self.samples), monotonic()
        await asyncio.sleep(duration_s)
        return Tally(self.samples[first:], monotonic() - start_s)

    async def finish(self) -> None:
        """Send nothing more, and wait for the open requests."""
        self._stopping = True
        await asyncio.gather(*self._tasks)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        for result in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


@asynccontextmanager
async def caller_pool(
    ports: Sequence[int], workload: Workload, callers: int, ramp_s: float = 0.0
) -> AsyncIterator[CallerPool]:
    """Keep `callers` busy, spread over `ports`. They hang up when the block ends."""
    clients = [Client(ports[index % len(ports)]) for index in range(callers)]
    running = CallerPool([lambda c=client: ask(c, next(workload)) for client in clients], ramp_s)
    try:
        yield running
    finally:
        await running.cancel()
        for client in clients:
            client.hang_up()
    Tally(running.samples).none_wrong()


async def closed_loop(
    ports: Sequence[int], workload: Workload, callers: int, duration_s: float
) -> Tally:
    """Send for `duration_s`, then wait for the open requests; the elapsed time includes that."""
    start_s = monotonic()
    async with caller_pool(ports, workload, callers) as running:
        await asyncio.sleep(duration_s)
        await running.finish()
        return Tally(running.samples, monotonic() - start_s)


def poisson(*steps: tuple[float, float], seed: int = 1) -> list[float]:
    """Arrival times for steps of (requests a second, seconds). Equal seeds give equal times."""
    rng, times_s, step_start_s = random.Random(seed), [], 0.0
    for rate_per_s, duration_s in steps:
        at_s = step_start_s
        while (at_s := at_s + rng.expovariate(rate_per_s)) < step_start_s + duration_s:
            times_s.append(at_s)
        step_start_s += duration_s
    return times_s


async def open_loop(
    port: int, workload: Workload, times_s: Iterable[float], timeout_s: float = 30
) -> Tally:
    """Send at the given times, whatever comes back. Latency counts from when a request was due."""
    client, tally, start_s = Client(port), Tally(), monotonic()

    async def send(due_s: float) -> None:
        tally.samples.append(await ask(client, next(workload), timeout_s, due_s))

    try:
        async with asyncio.TaskGroup() as group:
            for sent, at_s in enumerate(times_s):
                due_s = start_s + at_s
                # uvloop rounds timers to milliseconds, and an early request would look fast.
                while (early_s := due_s - monotonic()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(max(early_s, 0.001))
                if sent - len(tally.samples) < MAX_OPEN_REQUESTS:
                    group.create_task(send(due_s))
                else:
                    tally.samples.append(Sample(due_s, 0.0, Outcome.UNSENT))
    finally:
        client.hang_up()
    tally.elapsed_s = monotonic() - start_s
    return tally.none_wrong()
