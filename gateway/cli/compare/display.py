"""What `batchgate compare` shows a person: progress, the table and the dry run."""

import json
from collections.abc import Iterator, Sequence
from typing import TextIO

from gateway.batching.base import Json
from gateway.cli.compare.bodies import route_of
from gateway.cli.compare.plan import Plan
from gateway.cli.compare.results import Disagreement, Recommendation, Row

_BAR_WIDTH = 30
_SHOWN_PER_ROUND = 10
_SHOWN_CHARS = 60
_HEADINGS = (
    *("", "calls", "input", "cached", "output", "cost"),
    *("p50 ms", "p95 ms", "total s", "fallbacks", "failed", "agreement"),
)


class Progress:
    """A bar on a terminal. Elsewhere, a line for each quarter."""

    def __init__(self, total: int, out: TextIO) -> None:
        self._total, self._out, self._done = total, out, 0
        self._live = out.isatty()

    def advance(self) -> None:
        self._done += 1
        if self._live or 4 * self._done // self._total > 4 * (self._done - 1) // self._total:
            bar = "#" * (_BAR_WIDTH * self._done // self._total)
            line = f"[{bar:<{_BAR_WIDTH}}] {self._done}/{self._total} answers"
            print(line, end="\r" if self._live else "\n", file=self._out, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\x1b[K", end="", file=self._out, flush=True)


def printable(text: str) -> str:
    """Prompts and answers must not be able to drive the terminal. JSON stays valid JSON."""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def _clip(text: str) -> str:
    return f'"{printable(text[:_SHOWN_CHARS])}{"..." if len(text) > _SHOWN_CHARS else ""}"'


def overview(plan: Plan, in_file: int, notes: Sequence[str]) -> Json:
    return {
        "path": plan.path,
        "mode": plan.batcher.mode,
        "requests": len(plan.samples),
        "requests_in_file": in_file,
        "notes": list(notes),
        "unbatchable_lines": [
            sample.line for place, sample in enumerate(plan.samples) if place not in plan.inputs
        ],
        "planned_calls": sum(len(round_.batches) for round_ in plan.rounds),
    }


def overview_lines(facts: Json) -> Iterator[str]:
    yield from map(printable, facts["notes"])
    count = facts["requests"]
    which = f"{count} requests"
    if count < facts["requests_in_file"]:
        which = f"The first {count} of {facts['requests_in_file']} requests (see --limit)"
    yield (
        f"{which} to {facts['path']}, alone twice and then merged ({facts['mode']}): "
        f"{facts['planned_calls']} calls, and more if merged calls fail."
    )
    if lines := facts["unbatchable_lines"]:
        yield f"{len(lines)} cannot be merged and will always go alone, first line {lines[0]}."


def dry_run(plan: Plan) -> Json:
    batch = next(batch for batch in plan.rounds[2].batches if len(batch) > 1)
    merged = plan.merge(batch)
    return {
        "rounds": [{"size": round_.size, "calls": len(round_.batches)} for round_ in plan.rounds],
        "first_merged_call": {
            "lines": [plan.samples[place].line for place in batch],
            "path": merged.reroute(route_of(plan.path)) if merged.reroute else plan.path,
            "body": json.loads(merged.body),
        },
    }


def dry_run_lines(facts: Json) -> Iterator[str]:
    for round_ in facts["rounds"]:
        name = "alone" if round_["size"] == 1 else f"merged by {round_['size']}"
        yield f"  {name:<16}{round_['calls']:>6} call{'s' * (round_['calls'] != 1)}"
    call = facts["first_merged_call"]
    lines = ", ".join(map(str, call["lines"]))
    yield f"\nThe first merged call, to {call['path']}, for lines {lines}:"
    yield from map(printable, json.dumps(call["body"], indent=2, ensure_ascii=False).split("\n"))
    yield "\nNothing was sent."


def report_lines(
    rows: Sequence[Row], recommendation: Recommendation, *, schema_refused: bool
) -> Iterator[str]:
    table = [_HEADINGS, *map(_cells, rows)]
    if rows[0].labelled:
        scores = ["correct", *(_share(row.accuracy, row.labelled) for row in rows)]
        table = [(*cells, score) for cells, score in zip(table, scores, strict=True)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    yield 'Input includes cached tokens. Agreement is with "alone".'
    if schema_refused:
        yield "The upstream refused the JSON schema, so merged calls relied on the instruction."
    for row in rows:
        failures = [f"line {line}: {printable(why)}" for line, why in row.failures.items()]
        yield from _listing(f"Failed, {row.name}", failures)
        yield from _listing(f"Disagreements, {row.name}", list(map(_differs, row.disagreements)))
    verdict = (
        "merge" if recommendation.merge else "do not merge" if recommendation.settings else "none"
    )
    yield f"\nRecommendation: {verdict}."
    yield from (f"  {reason}" for reason in recommendation.reasons)
    yield ""
    yield from (f"{name}={value}" for name, value in recommendation.settings.items())


def _cells(row: Row) -> tuple[str, ...]:
    counted = row.input_tokens is not None
    tokens = (row.input_tokens, row.cached_tokens, row.output_tokens)
    return (
        row.name,
        f"{row.calls:,}",
        *(f"{count:,}" if counted else "-" for count in tokens),
        "-" if row.cost is None else f"{row.cost:.6f}",
        f"{row.latency_p50_ms:,.0f}",
        f"{row.latency_p95_ms:,.0f}",
        f"{row.wall_s:.1f}",
        str(row.fallbacks),
        str(len(row.failures)),
        _share(row.agreement, row.compared),
    )


def _share(share: float | None, count: int) -> str:
    return "-" if share is None else f"{share:.1%} of {count}"


def _differs(one: Disagreement) -> str:
    change = f"{_clip(one.alone)} became {_clip(one.got)}"
    if one.distance is not None:
        change = f"moved by {one.distance:.2g}"
    return f"line {one.line} {_clip(one.item)}: {change}"


def _listing(title: str, entries: Sequence[str]) -> Iterator[str]:
    if entries:
        yield f"\n{title}:"
        yield from (f"  {entry}" for entry in entries[:_SHOWN_PER_ROUND])
    if len(entries) > _SHOWN_PER_ROUND:
        yield f"  and {len(entries) - _SHOWN_PER_ROUND} more, which --json lists"
