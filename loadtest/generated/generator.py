"""The seeded generator of cases."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from loadtest.generated.case import Case, Phase
from loadtest.generated.upstream import Sharing, Upstream

# A p99 needs many requests, so a phase with few goes on for longer.
_PHASE_REQUESTS, _MIN_PHASE_S, _MAX_PHASE_S = 800, 15, 200
_TEXTS = (
    (8, 10, 12, 16),
    (100, 150, 200, 250),
    (1500, 2000),
    (10, 20, 40, 80, 160, 320),
    (15,) * 9 + (1500,),
)
_WORKERS = {
    Sharing.FIRST_COME: (1, 1, 1, 2, 3, 4, 8, 16, 0, 0, 0),
    Sharing.PROCESSOR: (1, 2, 4, 8),
    Sharing.RANDOM: (2, 3, 4, 8),
}
_MIN_RATE_PER_S, _MAX_RATE_PER_S = 3, 600
# An open load stays this far below what the upstream could do in its best batches.
_MAX_UTILISATION = 0.7


def generate(seed: int, sharing: Sharing = Sharing.FIRST_COME) -> Case:
    rng = random.Random(f"{sharing.value} {seed}")
    lengths = rng.choice(_TEXTS)
    # A lone call's time, and how many times more of that goes on its text than on the call.
    lone_ms, text_ratio = _log_uniform(rng, 5, 400), _log_uniform(rng, 0.003, 10)
    upstream = Upstream(
        fixed_ms=lone_ms / (1 + text_ratio),
        token_ms=lone_ms * text_ratio / (1 + text_ratio) / fmean(lengths),
        workers=rng.choice(_WORKERS[sharing]),
        sharing=sharing,
        pads=rng.random() < 0.2,
        noise=rng.choice((0.02, 0.05, 0.1, 0.2, 0.3)),
        calls_per_s=rng.choice((5, 10, 20, 50)) if rng.random() < 0.2 else 0,
    )
    is_closed = rng.random() < 0.35
    first = _loaded(rng, Phase(0, upstream, lengths=lengths), is_closed=is_closed)
    if rng.random() < 0.4:
        phases = [_timed(first, 1), _timed(_within_capacity(_shifted(rng, first)), 1)]
    else:
        phases = [_timed(first, 2)]
    stalls = rng.randint(1, 2) if rng.random() < 0.15 else 0
    duration_ms = Case(phases).duration_ms
    stalls_ms = [(rng.uniform(0, duration_ms), rng.uniform(500, 3000)) for _ in range(stalls)]
    return Case(phases, stalls_ms, rng.random() < 0.5, seed)


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _loaded(rng: random.Random, phase: Phase, *, is_closed: bool) -> Phase:
    if is_closed:
        return _within_capacity(replace(phase, callers=round(_log_uniform(rng, 1, 128))))
    rate_per_s = _log_uniform(rng, _MIN_RATE_PER_S, _MAX_RATE_PER_S)
    if phase.upstream.workers:
        # From a tenth of what direct calls can carry to five times as much.
        rate_per_s = _capacity_per_s(phase, [1]) * _log_uniform(rng, 0.1, 5)
    phase = _within_capacity(replace(phase, rate_per_s=max(_MIN_RATE_PER_S, rate_per_s)))
    burst = rng.choice((4, 16, 32)) if rng.random() < 0.2 else 1
    return replace(phase, burst=max(1, min(burst, int(phase.rate_per_s))))


def _shifted(rng: random.Random, phase: Phase) -> Phase:
    upstream, factor = phase.upstream, _log_uniform(rng, 0.1, 10)
    match rng.choice(("latency", "text", "load", "workers")):
        case "latency":
            factor = min(factor, 2000 / _lone_ms(phase))
            fixed_ms, token_ms = factor * upstream.fixed_ms, factor * upstream.token_ms
            return replace(phase, upstream=replace(upstream, fixed_ms=fixed_ms, token_ms=token_ms))
        case "text":
            others = (replace(phase, lengths=lengths) for lengths in _TEXTS)
            return rng.choice([other for other in others if _lone_ms(other) <= 2000])
        case "load":
            return _loaded(rng, phase, is_closed=bool(phase.callers))
    workers = rng.choice(_WORKERS[upstream.sharing])
    return replace(phase, upstream=replace(upstream, workers=workers))


def _within_capacity(phase: Phase) -> Phase:
    if phase.callers:
        round_ms = 1000 * phase.callers / _MAX_RATE_PER_S
        return replace(phase, think_ms=max(2, round_ms - _lone_ms(phase)))
    capacity_per_s = _MAX_UTILISATION * _capacity_per_s(phase, [1, 4, 16, 64])
    return replace(phase, rate_per_s=min(phase.rate_per_s, capacity_per_s, _MAX_RATE_PER_S))


def _timed(phase: Phase, phases: int) -> Phase:
    """With the length of this many phases."""
    looping_per_s = 1000 * phase.callers / (_lone_ms(phase) + phase.think_ms)
    rate_per_s = phase.rate_per_s or min(looping_per_s, _capacity_per_s(phase, [1, 4, 16]))
    seconds = min(max(_PHASE_REQUESTS / rate_per_s, _MIN_PHASE_S), _MAX_PHASE_S)
    return replace(phase, seconds=phases * round(seconds))


def _lone_ms(phase: Phase) -> float:
    return fmean(phase.upstream.work_ms([length]) for length in phase.lengths)


def _capacity_per_s(phase: Phase, sizes: Sequence[int]) -> float:
    """The requests a second that the upstream can answer, in batches of the best of these sizes."""
    upstream, rng, rates = phase.upstream, random.Random(0), []
    for size in sizes:
        call_ms = fmean(upstream.work_ms(rng.choices(phase.lengths, k=size)) for _ in range(200))
        calls_per_s = 1000 * (upstream.workers or math.inf) / call_ms
        rates.append(size * min(calls_per_s, upstream.calls_per_s or math.inf))
    return max(rates)
