"""Which requests would share which calls, at each size. Nothing here spends anything."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from gateway.apis.registry import Route, find_route
from gateway.batching.base import Batcher, BatchInput, MergedCall
from gateway.batching.composite.partition import partition
from gateway.batching.details import Unbatchable
from gateway.cli.compare.bodies import route_of
from gateway.cli.compare.records import InputError
from gateway.cli.compare.samples import InputRequest
from gateway.config.file import DEFAULT, Tenant, load_config
from gateway.config.profiles import Profile
from gateway.config.settings import Settings
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.groups import BatchGroups
from gateway.pipeline.request import BatchingOptions, Request, RequestHead
from gateway.pipeline.tenants import tenant_policy
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.model import Entry, Limits
from gateway.upstream.headers import Header

DEFAULT_SIZES = {"composite": (4, 8, 16), "native": (8, 32, 128)}
# As large as the gateway's settings allow.
_MAX_SIZES = {"composite": 100, "native": 4096}


class Round(NamedTuple):
    """One pass over all requests."""

    # Items in its largest merged call; 1 if every request goes alone.
    size: int
    # Those of the gateway that it is played through.
    settings: Settings
    # Each call's requests, as positions in the list of samples.
    batches: list[list[int]]


@dataclass(frozen=True, slots=True)
class Plan:
    samples: Sequence[InputRequest]
    route: Route
    batcher: Batcher
    profile: Profile
    # The requests that can merge, by position.
    inputs: dict[int, BatchInput]
    # The reference, the same again, then the merged rounds from small to large.
    rounds: list[Round]

    @property
    def path(self) -> str:
        return self.samples[0].path

    def head(self, settings: Settings, headers: Sequence[Header], *, direct: bool) -> RequestHead:
        composite = "always" if self.batcher.mode == "composite" else "off"
        options = BatchingOptions(composite, direct, merge_long_answers=True)
        tenant = tenant_policy(settings, "compare", Tenant())
        return RequestHead(tenant, self.route, "POST", self.path, headers, batching=options)

    def merge(self, batch: Sequence[int]) -> MergedCall:
        inputs = [self.inputs[place] for place in batch]
        return self.batcher.merge(inputs, [""] * len(inputs), self.profile)


def make_plan(
    samples: Sequence[InputRequest],
    settings: Settings,
    profile: Profile,
    sizes: Sequence[int] | None,
    mode: str | None,
) -> Plan:
    """Raises InputError if there is nothing to compare."""
    path = route_of(samples[0].path)
    route = find_route("POST", path)
    api = route.api.on(profile, route.model)
    batchers = [
        each
        for each in (api.native, api.composite)
        if each and each.works_on(profile) and mode in (None, each.mode)
    ]
    for batcher in batchers:
        recognised = enumerate(batcher.recognise(sample.body, profile) for sample in samples)
        if inputs := {
            place: structs.replace(each, short=True) for place, each in recognised if each
        }:
            break
    else:
        kind = f"as {mode} " if mode else ""
        raise InputError(
            f"none of these requests to {path} can be merged {kind}on an upstream of kind "
            f"{profile.kind}. {_obstacle(batchers, samples[0], profile)}"
        )
    alone = Round(1, settings, [[place] for place in range(len(samples))])
    plan = Plan(samples, route, batcher, profile, inputs, [alone, alone])
    for size in sorted(sizes or DEFAULT_SIZES[batcher.mode]):
        if size > (largest := _MAX_SIZES[batcher.mode]):
            raise InputError(f"--sizes: a {batcher.mode} call holds at most {largest}")
        sized = replace(settings, max_batch_size=size, composite_max_size=size)
        batches = _batches(plan, sized)
        counts = [sum(len(inputs[place].items) for place in one) for one in batches if len(one) > 1]
        # A size is tested only as far as the requests fill it.
        if max(counts, default=0) > plan.rounds[-1].size:
            plan.rounds.append(Round(max(counts), sized, batches))
    if len(plan.rounds) == 2:
        raise InputError(
            "no two of these requests would share a call: they must be equal in all but their "
            "items (for chat, the last user message), and fit a call together"
        )
    return plan


def _obstacle(batchers: Sequence[Batcher], sample: InputRequest, profile: Profile) -> str:
    try:
        for batcher in batchers:
            batcher.read_request(sample.body, profile)
    except Unbatchable as refusal:
        return f"Line {sample.line} is kept alone by {refusal.detail}. See docs/requests.md"
    return "Check --path and --upstream-kind against docs/providers.md"


def _batches(plan: Plan, settings: Settings) -> list[list[int]]:
    """What the gateway's own queue makes of the requests when they all come at once."""
    upstream = load_config(settings, {}).upstreams[DEFAULT]
    groups, queue = BatchGroups(upstream, settings, Diagnostics()), Queue(Limits())
    request = Request(plan.head(settings, (), direct=False))
    target, places = request.head.target_on(upstream, b""), {}
    for place, each in plan.inputs.items():
        group = groups.find(request, target, plan.batcher, each, 0)
        if group and group.fits(each):
            entry = Entry(group, request.flow, len(each.items), each.tokens, 0)
            places[entry] = place
            queue.add(entry, 0)
    merged = [[places[entry] for entry in permit.members] for permit in queue.flush(0)]
    if plan.batcher.mode == "composite":
        merged = [
            [batch[at] for at in call]
            for batch in merged
            for call in partition([plan.inputs[place] for place in batch], plan.profile)
        ]
    queued = set(places.values())
    return merged + [[place] for place in range(len(plan.samples)) if place not in queued]
