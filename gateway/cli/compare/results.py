"""From what came back to figures, disagreements and a recommendation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.batching.agreement import describe, distance
from gateway.batching.base import SHORT_TOKENS
from gateway.cli.compare.labels import is_correct
from gateway.cli.compare.plan import Plan
from gateway.cli.compare.replay import Tally
from gateway.config.settings import PREFIX

_MAX_FALLBACK_RATE = 0.1
# Of requests that were answered in the first round, and failed in a later one for all its retries.
_MAX_FAILURE_RATE = 0.1
# Below this, unmerged answers differ so often that harm from merging would not show.
_MIN_RUN_TO_RUN_AGREEMENT = 0.5
_AMPLE_SAMPLE = 100


class Prices(NamedTuple):
    """For a million tokens."""

    input: float
    cached: float
    output: float


@dataclass(frozen=True, slots=True)
class Disagreement:
    line: int
    item: str
    alone: str
    got: str
    # None unless both answers are numbers.
    distance: float | None


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    size: int
    calls: int
    input_tokens: int | None
    cached_tokens: int
    output_tokens: int
    cost: float | None
    latency_p50_ms: float
    latency_p95_ms: float
    wall_s: float
    fallbacks: int
    # Why, by line number.
    failures: dict[int, str]
    # A merged round compares only answers that came out of a merged call.
    compared: int
    agreement: float | None
    disagreements: list[Disagreement]
    # The answers that were scored against the user's labels, and the share of them that were right.
    labelled: int
    accuracy: float | None
    # The accuracy of the worse unmerged round on the same requests.
    unmerged_accuracy: float | None


@dataclass(frozen=True, slots=True)
class Recommendation:
    merge: bool
    settings: dict[str, str]
    reasons: list[str]


def make_rows(
    plan: Plan, tallies: Sequence[Tally], prices: Prices | None, tolerance: float, label_column: str
) -> list[Row]:
    rows, scores = [], [_scores(plan, tally, label_column) for tally in tallies]
    for number, tally in enumerate(tallies):
        pairs = _comparable(tallies[0], tally) if number else []
        disagreements = [
            Disagreement(
                plan.samples[place].line,
                describe(plan.inputs[place].items[0]) if place in plan.inputs else "",
                describe(alone),
                describe(got),
                gap if math.isfinite(gap) else None,
            )
            for place, alone, got in pairs
            if not (gap := distance(alone, got)) <= tolerance
        ]
        latencies = sorted(outcome.latency_ms for outcome in tally.outcomes.values())
        failed = sorted(place for place, one in tally.outcomes.items() if one.answer is None)
        unmerged = [_accuracy(alone, scores[number]) for alone in scores[:2]]
        row = Row(
            name=("alone", "alone again")[number] if number < 2 else f"merged by {tally.size}",
            size=tally.size,
            calls=tally.calls,
            input_tokens=tally.input_tokens,
            cached_tokens=tally.cached_tokens,
            output_tokens=tally.output_tokens,
            cost=_cost(tally, prices),
            latency_p50_ms=round(latencies[math.ceil(0.5 * len(latencies)) - 1], 1),
            latency_p95_ms=round(latencies[math.ceil(0.95 * len(latencies)) - 1], 1),
            wall_s=round(tally.wall_s, 3),
            fallbacks=sum(outcome.fell_back for outcome in tally.outcomes.values()),
            failures={plan.samples[place].line: tally.outcomes[place].error for place in failed},
            compared=len(pairs),
            agreement=1 - len(disagreements) / len(pairs) if pairs else None,
            disagreements=disagreements,
            labelled=len(scores[number]),
            accuracy=_accuracy(scores[number], scores[number]),
            unmerged_accuracy=min((each for each in unmerged if each is not None), default=None),
        )
        rows.append(row)
    return rows


def _scores(plan: Plan, tally: Tally, label_column: str) -> dict[int, bool]:
    """Whether each labelled request's answer is right. A merged round has only merged answers."""
    return {
        place: is_correct(outcome.answer, label, label_column)
        for place, outcome in tally.outcomes.items()
        if (label := plan.samples[place].label) is not None
        and outcome.answer is not None
        and (outcome.merged or tally.size == 1)
    }


def _accuracy(scores: dict[int, bool], places: Iterable[int]) -> float | None:
    known = [scores[place] for place in places if place in scores]
    return sum(known) / len(known) if known else None


def _comparable(reference: Tally, tally: Tally) -> list[tuple[int, Any, Any]]:
    return [
        (place, reference.outcomes[place].answer, outcome.answer)
        for place, outcome in sorted(tally.outcomes.items())
        if outcome.answer is not None
        and reference.outcomes[place].answer is not None
        and (outcome.merged or tally.size == 1)
    ]


def _cost(tally: Tally, prices: Prices | None) -> float | None:
    if prices is None or tally.input_tokens is None:
        return None
    fresh = (tally.input_tokens - tally.cached_tokens) * prices.input
    return (fresh + tally.cached_tokens * prices.cached + tally.output_tokens * prices.output) / 1e6


def recommend(plan: Plan, rows: Sequence[Row], margin_points: float) -> Recommendation:
    alone, again, *merged = rows
    native = plan.batcher.mode == "native"
    off = {f"{PREFIX}MAX_BATCH_SIZE": "1"} if native else {f"{PREFIX}COMPOSITE": "off"}
    if trouble := _outage(plan, alone, again):
        return Recommendation(False, {}, [trouble])
    usual = again.agreement or 0
    if usual < _MIN_RUN_TO_RUN_AGREEMENT:
        reason = (
            f"Unmerged answers agree with each other only {usual:.0%} of the time, so the effect "
            "of merging cannot be judged. Try temperature 0, or answers from a fixed set."
        )
        return Recommendation(False, off, [reason])
    safe: list[Row] = []
    reasons, objection = [], None
    # The gateway also sends calls smaller than its cap, so no size counts after one that failed.
    for row in merged:
        if trouble := _outage(plan, alone, row):
            reasons.append(trouble)
            if not safe:
                return Recommendation(False, {}, reasons)
            break
        if objection := _objection(row, usual, margin_points):
            reasons.append(objection)
            break
        safe.append(row)
    if not safe:
        return Recommendation(False, off, reasons)
    # A composite size also fails if it costs more than not merging.
    best = next((row for row in reversed(safe) if native or _payoff(alone, row)[0]), safe[-1])
    if best is not safe[-1]:
        objection = f"At size {safe[-1].size}, merging saves nothing."
        reasons.append(objection)
    # A size that was not tried, or not judged, is no reason for a cap.
    cap_name = f"{PREFIX}MAX_BATCH_SIZE" if native else f"{PREFIX}COMPOSITE_MAX_SIZE"
    cap = {cap_name: str(best.size)} if objection else {}
    reasons.insert(0, f"{_agreement(best, usual)} Calls go from {alone.calls} to {best.calls}.")
    if best.compared < _AMPLE_SAMPLE:
        reasons.append(f"This rests on only {best.compared} answers: try a few hundred.")
    if alone.accuracy == 0:
        reasons.append("No unmerged answer matched its label: check that the two are worded alike.")
    if not cap:
        reasons.append(f"No size failed, but none above {best.size} was judged: see --sizes.")
    if native:
        return Recommendation(True, cap, reasons)
    pays, about_cost = _payoff(alone, best)
    reasons.insert(1, about_cost)
    if not pays:
        return Recommendation(False, off, reasons)
    if alone.output_tokens > SHORT_TOKENS * len(plan.samples):
        reasons.insert(
            2,
            f"Answers are long (median wait {best.latency_p50_ms:.0f} ms merged, "
            f"{alone.latency_p50_ms:.0f} ms alone), so auto will merge them only while a request "
            "limit holds them up. If waiting is no matter, use always.",
        )
    return Recommendation(True, {f"{PREFIX}COMPOSITE": "auto"} | cap, reasons)


def _outage(plan: Plan, alone: Row, row: Row) -> str | None:
    """A spent quota or an upstream that went down says nothing about merging."""
    lost = row.failures.keys() - alone.failures.keys()
    if len(lost) <= _MAX_FAILURE_RATE * (len(plan.samples) - len(alone.failures)):
        return None
    return (
        f'In the round "{row.name}", {len(lost)} requests that had been answered before failed '
        "outright, so it cannot be judged. Run it again when the upstream is answering."
    )


def _objection(row: Row, usual: float, margin_points: float) -> str | None:
    if row.agreement is None or row.fallbacks > _MAX_FALLBACK_RATE * (row.compared + row.fallbacks):
        return f"At size {row.size}, {row.fallbacks} requests had to be sent again alone."
    if round(100 * (usual - row.agreement), 6) > margin_points:
        return _agreement(row, usual)
    right, before = row.accuracy or 0, row.unmerged_accuracy or 0
    if round(100 * (before - right), 6) > margin_points:
        return f"At size {row.size}, {right:.1%} of answers are right, against {before:.1%} alone."
    return None


def _agreement(row: Row, usual: float) -> str:
    return (
        f"At size {row.size}, {row.agreement:.1%} of answers agree with the unmerged ones, "
        f"against {usual:.1%} from run to run."
    )


def _spending(row: Row) -> float | None:
    """The cost, or without prices the tokens."""
    if row.input_tokens is None:
        return None
    return row.input_tokens + row.output_tokens if row.cost is None else row.cost


def _payoff(alone: Row, merged: Row) -> tuple[bool, str]:
    before, after = _spending(alone), _spending(merged)
    if not before or after is None:
        return True, "The cost is unknown: there were no token counts, or the prices are 0."
    verb, unpriced = "costs", ""
    if merged.cost is None:
        verb, unpriced = "uses", " Give --price-input and the other prices to judge by cost."
    what = f"It {verb} {after / before:.0%} of {'the tokens' if unpriced else 'the price'}"
    if after < before:
        return True, f"{what} of unmerged calls.{unpriced}"
    return False, f"{what} of unmerged calls, so it pays only under a request limit.{unpriced}"
