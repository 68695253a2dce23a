"""Batch groups: which requests may share a call, and the rules under which they are scheduled."""

import hashlib
import heapq
import math
from dataclasses import dataclass, field, replace

from gateway.batching.base import Batcher, BatchInput
from gateway.bounded import remember
from gateway.config.file import Upstream
from gateway.config.settings import MB, Settings
from gateway.pipeline.diagnostics import EXAMINE_EVERY_MS, Diagnostics
from gateway.pipeline.isolation import Quarantine
from gateway.pipeline.learned_limits import NO_LIMIT, LearnedLimits, SizeLimit
from gateway.pipeline.pacing import limits_of
from gateway.pipeline.request import Request
from gateway.pipeline.target import Digest, Target
from gateway.scheduling.adaptive.call_time import CallTime
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.model import BatchGroup, Flow, FlushPolicy, Rules, Tuning
from gateway.upstream.headers import size_of

# Splitting a response blocks the loop for a millisecond or two a megabyte.
MAX_MERGED_REPLY_BYTES = 8 * MB
_MAX_TOKENS = 300_000
# With escapes, a body takes more bytes for a token than its text does.
_MAX_BYTES_PER_TOKEN = 6


@dataclass(slots=True, eq=False)
class RouteState:
    """What is known about one route, credential and model, whatever the other parameters."""

    controller: Controller
    model: str
    # The name of its batcher.
    kind: str
    # A merged stream has shown that the upstream numbers its choices.
    numbers_choices: bool = False
    call_time: CallTime = field(default_factory=CallTime)
    # What a request limit, configured or learned, put before its latest call.
    call_ms: float = 0
    # Its batches' further calls that are waiting for a permit.
    waiting_calls: int = 0
    # The tightest latency target among its recent requests, and when the last of those is due.
    target_ms: float = 0
    due_ms: float = -math.inf


@dataclass(slots=True, eq=False, kw_only=True)
class MergeableGroup(BatchGroup):
    """A batch group, with what it takes to merge its requests and send them."""

    batcher: Batcher
    target: Target = field(repr=False)
    model: str
    route: RouteState
    quarantine: Quarantine
    learned: LearnedLimits
    # The version of `learned` that its rules were made from.
    version: int
    # The adaptive controller learns from its calls.
    tuned: bool
    # What its tenants' requests have shown of the upstream's limits.
    size_limit: SizeLimit = NO_LIMIT
    # Its composite prompts are left to `auto`, which sends none that would cost more tokens.
    must_save: bool = False
    # When diagnostics next looks at one of its requests.
    examine_at_ms: float = 0

    def fits(self, batchable: BatchInput) -> bool:
        rules = self.rules
        return len(batchable.items) <= rules.max_items and batchable.tokens <= rules.max_tokens


def _one_at_a_time(scope: str, base_tokens: int = 0) -> Rules:
    return Rules(1, 1, base_tokens, FlushPolicy.FIXED, False, scope, Tuning(0))


def _derived_key(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def permit_group(flow: Flow, scope: str = "") -> BatchGroup:
    """For waiters that want a permit each, and no batch."""
    return BatchGroup(_derived_key(f"permit {flow.tenant} {scope}"), _one_at_a_time(scope))


def oversized_group(group: MergeableGroup) -> MergeableGroup:
    """For requests too large to share a call, which would otherwise hold up those behind them."""
    rules = _one_at_a_time(group.rules.scope, group.rules.base_tokens)
    return replace(group, key=_derived_key(f"oversized {group.key}"), rules=rules, tuned=False)


def capped_group(group: MergeableGroup, max_tokens: float) -> MergeableGroup:
    """The same group, with batches of no more than this."""
    if max_tokens >= group.rules.max_tokens:
        return group
    return replace(group, rules=group.rules._replace(max_tokens=int(max_tokens)))


class BatchGroups:
    """One upstream's, by batch key."""

    def __init__(self, upstream: Upstream, settings: Settings, diagnostics: Diagnostics) -> None:
        self._upstream, self._settings, self._profile = upstream, settings, upstream.profile
        self._diagnostics = diagnostics
        self._ignored = "".join(f"\n{name}" for name in sorted(upstream.ignored_fields))
        self._groups: dict[str, MergeableGroup] = {}
        self._routes: dict[tuple[str, ...], RouteState] = {}
        # Like the routes, these outlast a change of the upstream's keys or endpoints.
        self._learned: dict[str, LearnedLimits] = {}
        self._quarantine = Quarantine()

    def reconfigure(self, upstream: Upstream) -> None:
        """What has been learned is kept, unless the controllers' longest wait has changed."""
        if upstream.max_wait_ms != self._upstream.max_wait_ms:
            self._routes.clear()
        self._upstream = upstream
        for group in self._groups.values():
            # Its next request makes its rules again.
            group.version = -1

    def busiest_routes(self, count: int) -> list[RouteState]:
        return heapq.nlargest(count, self._routes.values(), key=lambda each: each.controller.calls)

    def find(
        self,
        request: Request,
        target: Target,
        batcher: Batcher,
        batchable: BatchInput,
        now_ms: float,
    ) -> MergeableGroup | None:
        """None if its fields would not survive being encoded again."""
        is_private = request.head.tenant.isolate or batcher.mode == "composite"
        tenant = request.flow.tenant if is_private else ""
        kind = (
            f"{batcher.name} {batchable.variant} {batchable.stream:d}{batchable.short:d} {tenant}"
        )
        # A leader reads its members' bodies again, so it must ignore the same fields as they did.
        kind += self._ignored
        must_save = batcher.mode == "composite" and request.head.batching.composite == "auto"
        if must_save:
            kind = f"auto {kind}"
        digest = target.digest(kind, batchable.shared)
        if digest is None:
            return None
        group = self._groups.get(digest.key)
        is_new = group is None
        if group is None or group.version != group.learned.version:
            group = self._make(digest, target, request.model, batcher, batchable, kind)
            group.must_save = must_save
            size = len(target.path) + size_of(target.headers)
            remember(self._groups, digest.key, group, size=size)
        if now_ms >= group.examine_at_ms:
            group.examine_at_ms = now_ms + EXAMINE_EVERY_MS
            self._diagnostics.examine(
                self._upstream.name, target, tenant, batcher, batchable, now_ms, is_new=is_new
            )
        tuning = group.route.controller.tuning
        if group.tuned and group.rules.tuning is not tuning:
            # The queue forgets an idle group, and starts it again from here.
            group.rules = group.rules._replace(tuning=tuning)
        return self._for_tenant(group, request.flow.tenant, now_ms)

    def _for_tenant(self, group: MergeableGroup, tenant: str, now_ms: float) -> MergeableGroup:
        """A tenant with a learned limit joins others who have it. One in quarantine joins none."""
        limit, rules = group.learned.limit_for(tenant, now_ms), group.rules
        if self._quarantine.holds(tenant, now_ms):
            wait_ms = max(self._upstream.max_wait_ms, self._quarantine.spacing_ms)
            rules = rules._replace(tuning=Tuning(wait_ms))
            if self._quarantine.spacing_ms and rules.flush is FlushPolicy.ADAPTIVE:
                rules = rules._replace(flush=FlushPolicy.FIXED)
            key = _derived_key(f"quarantine {group.key} {tenant}")
            group = replace(group, key=key, rules=rules, tuned=False)
        if limit is NO_LIMIT:
            return group
        rules = rules._replace(
            max_items=min(rules.max_items, limit.items or rules.max_items),
            max_tokens=min(rules.max_tokens, limit.tokens or rules.max_tokens),
        )
        key = _derived_key(f"limited {group.key} {limit}")
        return replace(group, key=key, rules=rules, size_limit=limit)

    def _make(
        self,
        digest: Digest,
        target: Target,
        model: str,
        batcher: Batcher,
        batchable: BatchInput,
        kind: str,
    ) -> MergeableGroup:
        lasting = target.without_endpoints()
        name = (lasting.digest(kind, batchable.shared) or digest).key
        learned = self._learned.get(name) or LearnedLimits()
        remember(self._learned, name, learned, size=0)
        scope, wait_ms = target.scope(model), self._upstream.max_wait_ms
        composite = batcher.mode == "composite"
        max_items = min(self._upstream.max_batch_size, self._profile.max_items or 2**31)
        max_items = self._settings.composite_max_size if composite else max_items
        # How long a composite call takes depends on its prompt.
        path = target.path.partition("?")[0][-256:]
        subject = (name,) if composite else (lasting.scope(model), path, batchable.variant)
        route = self._routes.get(subject)
        if route is None:
            spacing_ms = limits_of(self._upstream, self._upstream.endpoints).call_ms
            controller = Controller(wait_ms, spacing_ms, saves_tokens=composite)
            route = RouteState(controller, model, batcher.name)
            remember(self._routes, subject, route)
        row_bytes = learned.row_bytes or batchable.reply_bytes // len(batchable.items)
        max_items = min(
            max_items,
            max(1, MAX_MERGED_REPLY_BYTES // max(1, row_bytes)),
        )
        flush = FlushPolicy.ADAPTIVE if self._settings.adaptive else FlushPolicy.FIXED
        flush = flush if batchable.short else FlushPolicy.WHEN_PACED
        # How long a stream takes says nothing about the upstream.
        tuned = flush is FlushPolicy.ADAPTIVE and not batchable.stream
        rules = Rules(
            max_items,
            self._max_tokens(batcher, batchable),
            batchable.base_tokens,
            flush,
            self._profile.self_hosted and batcher.idempotent,
            scope,
            route.controller.tuning if tuned else Tuning(wait_ms),
        )
        return MergeableGroup(
            *(digest.key, rules, digest.secret),
            batcher=batcher,
            target=target,
            model=model,
            route=route,
            quarantine=self._quarantine,
            learned=learned,
            version=learned.version,
            tuned=tuned,
        )

    def _max_tokens(self, batcher: Batcher, batchable: BatchInput) -> int:
        upstream, profile = self._upstream, self._profile
        configured = replace(profile, max_tokens=upstream.max_batch_tokens or profile.max_tokens)
        caps = (
            batcher.token_budget(batchable, configured) or _MAX_TOKENS,
            profile.max_bytes and profile.max_bytes // _MAX_BYTES_PER_TOKEN,
            # What a call borrows, everyone waits for: ten seconds' worth at most.
            upstream.lowest_tpm and max(1, upstream.lowest_tpm // 6),
        )
        return min(cap for cap in caps if cap)
