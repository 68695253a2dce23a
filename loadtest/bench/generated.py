"""The adaptive controller on generated upstreams and loads, in simulated time."""

import asyncio
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

import structlog

from loadtest.bench.row import Result, RunLength
from loadtest.command import Figure
from loadtest.generated.case import Case
from loadtest.generated.gateway import through_gateway
from loadtest.generated.generator import generate
from loadtest.generated.upstream import Sharing
from loadtest.generated.yardsticks import best_fixed, direct
from loadtest.rig import Rig

# Tune the controller only on seeds below this one.
FIRST_SEED = 2000


class Score(NamedTuple):
    name: str
    ours_ms: float
    best_ms: float

    def is_within(self, factor: float) -> bool:
        return math.isfinite(self.ours_ms) and self.ours_ms <= factor * self.best_ms + 40


def _direct_ms(case: Case) -> float:
    return direct(case).settled().percentile_ms(99)


def score(sharing: Sharing, seed: int) -> Score:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    case = generate(seed, sharing)
    best_ms = _direct_ms(case)
    if sharing is Sharing.FIRST_COME:
        best_ms = min(best_ms, best_fixed(case)[0])
    ours_ms = through_gateway(case).settled().percentile_ms(99)
    return Score(f"{sharing.value} {seed}", ours_ms, best_ms)


def _seeds(sharing: Sharing) -> Iterator[int]:
    """Against direct calls alone, a case in which those fail would be a free pass."""
    for seed in itertools.count(FIRST_SEED):
        if sharing is Sharing.FIRST_COME or math.isfinite(_direct_ms(generate(seed, sharing))):
            yield seed


async def _scores(kinds: Sequence[Sharing], each: int, length: RunLength) -> list[Score]:
    loop, count = asyncio.get_running_loop(), each // 5 if length.quick else each
    cases = [(kind, seed) for kind in kinds for seed in itertools.islice(_seeds(kind), count)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return await asyncio.gather(*(loop.run_in_executor(pool, score, *case) for case in cases))


def _within(scores: Sequence[Score], factor: float, share: float) -> Figure:
    count = sum(each.is_within(factor) for each in scores)
    name, value = f"p99 within {factor:g} times + 40 ms", f"{count} of {len(scores)}"
    return Figure(name, value, f"at least {share:.0%}", count >= share * len(scores))


def _details(scores: Sequence[Score]) -> list[Figure]:
    ratios = [each.ours_ms / each.best_ms for each in scores]
    return [
        Figure("median ratio", f"{median(ratios):.2f}"),
        Figure("easy cases, with a ratio under a half", str(sum(each < 0.5 for each in ratios))),
        *(
            Figure(each.name, f"{each.ours_ms:.0f} against {each.best_ms:.0f} ms")
            for each in scores
            if not each.is_within(1.3)
        ),
    ]


async def first_come(_: Rig, length: RunLength) -> Result:
    """200 generated first-come upstreams: p99 against direct or the best fixed setting"""
    scores = await _scores([Sharing.FIRST_COME], 200, length)
    return Result([_within(scores, 1.3, 0.92), _within(scores, 3, 0.98), *_details(scores)])


async def shared(_: Rig, length: RunLength) -> Result:
    """50 generated upstreams that share a processor or are randomly balanced: p99 against direct"""
    scores = await _scores([Sharing.PROCESSOR, Sharing.RANDOM], 25, length)
    return Result([_within(scores, 1.3, 0.95), *_details(scores)])
