"""Which requests would share which calls, at each size. Nothing here spends anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gateway.batching.base import Batcher, BatchInput, MergedCall
from gateway.batching.composite.policy import prompt_key
from gateway.batching.composite.table import composite_format
from gateway.batching.table import native_format
from gateway.cli.compare.samples import InputError, Sample, route_of
from gateway.config.profiles import Profile

DEFAULT_SIZES = {"composite": (4, 8, 16), "native": (8, 32, 128)}
# As large as the gateway's settings allow.
_MAX_SIZES = {"composite": 100, "native": 4096}


class Round(NamedTuple):
    """One pass over all requests."""

    # Items in its largest merged call; 1 if every request goes alone.
    size: int
    # Each call's requests, as positions in the list of samples.
    batches: list[list[int]]


@dataclass(frozen=True, slots=True)
class Plan:
    samples: Sequence[Sample]
    form: Batcher
    profile: Profile
    # The requests that can merge, by position.
    jobs: dict[int, BatchInput]
    # The reference, the same again, then the merged rounds from small to large.
    rounds: list[Round]

    @property
    def path(self) -> str:
        return self.samples[0].path

    def merge(self, batch: Sequence[int], *, minimal: bool = False) -> MergedCall:
        jobs = [self.jobs[place] for place in batch]
        return self.form.merge(jobs, [""] * len(jobs), self.profile, minimal=minimal)


def make_plan(
    samples: Sequence[Sample], profile: Profile, sizes: Sequence[int] | None, mode: str | None
) -> Plan:
    """Raises InputError if there is nothing to compare."""
    route = route_of(samples[0].path)
    forms = [native_format(route), composite_format(route)]
    for form in forms:
        if form is None or mode not in (None, form.mode):
            continue
        recognised = enumerate(form.recognise(sample.body, profile) for sample in samples)
        if jobs := {place: job for place, job in recognised if job is not None}:
            break
    else:
        kind = f"as {mode} " if mode else ""
        raise InputError(
            f"none of these requests to {route} can be merged {kind}on an upstream of kind "
            f"{profile.kind}: the route, a field (such as tools or stop) or a value (such as a "
            "max_tokens that is not a whole number) rules it out. See docs/composite.md"
        )
    alone = Round(1, [[place] for place in range(len(samples))])
    rounds = [alone, alone]
    for size in sorted(sizes or DEFAULT_SIZES[form.mode]):
        if size > _MAX_SIZES[form.mode]:
            raise InputError(f"--sizes: a {form.mode} call holds at most {_MAX_SIZES[form.mode]}")
        if form.mode == "native":
            size = min(size, profile.max_items or size)
        merged = _cut(jobs, form, profile, size)
        counts = [sum(len(jobs[place].items) for place in one) for one in merged if len(one) > 1]
        # A size is tested only as far as the requests fill it.
        if max(counts, default=0) > rounds[-1].size:
            others = [batch for batch in alone.batches if batch[0] not in jobs]
            rounds.append(Round(max(counts), merged + others))
    if len(rounds) == 2:
        raise InputError(
            "no two of these requests would share a call: they must be equal in all but their "
            "items (for chat, the last user message), and fit a call together"
        )
    return Plan(samples, form, profile, jobs, rounds)


def _cut(
    jobs: dict[int, BatchInput], form: Batcher, profile: Profile, size: int
) -> list[list[int]]:
    """Fill calls in the file's order, as the gateway would if all requests came at once."""
    batches: list[list[int]] = []
    filling: dict[tuple[str, str], tuple[list[int], int, int]] = {}
    for place, job in jobs.items():
        key = (prompt_key(job), job.variant)
        batch, items, tokens = filling.get(key, ([], 0, 0))
        items, tokens = items + len(job.items), tokens + job.tokens
        budget = form.token_budget(job, profile)
        if not batch or items > size or (budget is not None and tokens > budget):
            batch, items, tokens = [], len(job.items), job.tokens
            batches.append(batch)
        batch.append(place)
        filling[key] = batch, items, tokens
    return batches
