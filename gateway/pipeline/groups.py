"""Batch groups: which requests may share a call, and the rules under which they are scheduled."""

import hashlib
from dataclasses import dataclass, field, replace

from gateway.batching.base import Batcher, BatchInput
from gateway.bounded import remember
from gateway.config.file import Upstream
from gateway.config.settings import MB, Settings
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.learned_limits import NO_LIMIT, LearnedLimits, SizeLimit
from gateway.pipeline.request import Request
from gateway.pipeline.target import Digest, Target
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.model import BatchGroup, Flow, FlushPolicy, Rules, Tuning

# Splitting a response blocks the loop for a millisecond or two a megabyte.
MAX_MERGED_REPLY_BYTES = 8 * MB
_MAX_TOKENS = 300_000
# With escapes, a body takes more bytes for a token than its text does.
_MAX_BYTES_PER_TOKEN = 6


@dataclass(slots=True, eq=False, kw_only=True)
class MergeableGroup(BatchGroup):
    """A batch group, with what it takes to merge its requests and send them."""

    batcher: Batcher
    target: Target = field(repr=False)
    model: str
    learned: LearnedLimits
    # The version of `learned` that its rules were made from.
    version: int
    # The adaptive controller learns from its calls.
    tuned: bool
    # What its tenants' requests have shown of the upstream's limits.
    size_limit: SizeLimit = NO_LIMIT

    def fits(self, batchable: BatchInput) -> bool:
        rules = self.rules
        return len(batchable.items) <= rules.max_items and batchable.tokens <= rules.max_tokens


def _one_at_a_time(scope: str, base_tokens: int = 0) -> Rules:
    return Rules(1, 1, base_tokens, FlushPolicy.FIXED, False, scope, Tuning(1, 0))


def _derived_key(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def permit_group(flow: Flow, scope: str = "") -> BatchGroup:
    """For waiters that want a permit each, and no batch."""
    return BatchGroup(_derived_key(f"permit {flow.tenant} {scope}"), _one_at_a_time(scope))


def oversized_group(group: MergeableGroup) -> MergeableGroup:
    """For requests too large to share a call, which would otherwise hold up those behind them."""
    rules = _one_at_a_time(group.rules.scope, group.rules.base_tokens)
    return replace(group, key=_derived_key(f"oversized {group.key}"), rules=rules, tuned=False)


class BatchGroups:
    """One upstream's, by batch key."""

    def __init__(self, upstream: Upstream, settings: Settings, diagnostics: Diagnostics) -> None:
        self._upstream, self._settings, self._profile = upstream, settings, upstream.profile
        self._diagnostics = diagnostics
        self._groups: dict[str, MergeableGroup] = {}
        self._learned: dict[tuple[str, ...], LearnedLimits] = {}
        self._max_items = min(upstream.max_batch_size, self._profile.max_items or 2**31)

    def find(
        self,
        request: Request,
        target: Target,
        batcher: Batcher,
        batchable: BatchInput,
        now_ms: float,
    ) -> MergeableGroup | None:
        """None if the request cannot be re-encoded faithfully."""
        is_private = request.head.tenant.isolate or batcher.mode == "composite"
        tenant = request.flow.tenant if is_private else ""
        kind = (
            f"{batcher.name} {batchable.variant} {batchable.stream:d}{batchable.short:d} {tenant}"
        )
        digest = target.digest(kind, batchable.shared)
        if digest is None:
            return None
        group = self._groups.get(digest.key)
        if group:
            group.learned.expire(now_ms)
        else:
            self._diagnostics.new_key(
                self._upstream.name, target, tenant, batcher, batchable, now_ms
            )
        if group is None or group.version != group.learned.version:
            group = self._make(digest, target, request.model, batcher, batchable)
            remember(self._groups, digest.key, group)
        tuning = group.learned.controller.tuning
        if group.tuned and group.rules.tuning is not tuning:
            # The queue forgets an idle group, and starts it again from here.
            group.rules = group.rules._replace(tuning=tuning)
        return group

    def _make(
        self, digest: Digest, target: Target, model: str, batcher: Batcher, batchable: BatchInput
    ) -> MergeableGroup:
        scope, wait_ms = target.scope(model), self._upstream.max_wait_ms
        composite = batcher.mode == "composite"
        max_items = self._settings.composite_max_size if composite else self._max_items
        # A composite prompt can be refused for what it says, which tells nothing about others.
        route = target.path.partition("?")[0][-256:]
        subject = (digest.key,) if composite else (scope, route, batchable.variant)
        learned = self._learned.get(subject)
        if learned is None:
            learned = LearnedLimits(Controller(max_items, wait_ms))
            remember(self._learned, subject, learned)
        row_bytes = learned.row_bytes or batchable.reply_bytes // len(batchable.items)
        max_items = min(
            max_items,
            learned.max_items or max_items,
            max(1, MAX_MERGED_REPLY_BYTES // max(1, row_bytes)),
        )
        flush = FlushPolicy.ADAPTIVE if self._settings.adaptive else FlushPolicy.FIXED
        flush = flush if batchable.short else FlushPolicy.WHEN_PACED
        # How long a stream takes says nothing about the upstream.
        tuned = flush is FlushPolicy.ADAPTIVE and not batchable.stream
        rules = Rules(
            max_items,
            self._max_tokens(batcher, batchable, learned),
            batchable.base_tokens,
            flush,
            self._profile.self_hosted and batcher.idempotent,
            scope,
            learned.controller.tuning if tuned else Tuning(max_items, wait_ms),
        )
        return MergeableGroup(
            *(digest.key, rules, digest.secret),
            batcher=batcher,
            target=target,
            model=model,
            learned=learned,
            version=learned.version,
            tuned=tuned,
            size_limit=SizeLimit(learned.max_items, learned.max_tokens),
        )

    def _max_tokens(self, batcher: Batcher, batchable: BatchInput, learned: LearnedLimits) -> int:
        upstream, profile = self._upstream, self._profile
        configured = replace(profile, max_tokens=upstream.max_batch_tokens or profile.max_tokens)
        caps = (
            batcher.token_budget(batchable, configured) or _MAX_TOKENS,
            profile.max_bytes and profile.max_bytes // _MAX_BYTES_PER_TOKEN,
            learned.max_tokens,
            # What a call borrows, everyone waits for: ten seconds' worth at most.
            upstream.tpm and max(1, upstream.tpm // 6),
        )
        return min(cap for cap in caps if cap)
