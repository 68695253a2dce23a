"""Merge keys, and the rules under which each is scheduled."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.batching.base import Batcher, BatchInput
from gateway.config.file import Upstream
from gateway.config.settings import MB, Settings
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.learned_limits import LearnedLimits
from gateway.pipeline.request import Digest, Request, Target
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.model import BatchGroup, FlushPolicy, Rules, Tuning

# Splitting a reply blocks the loop for a millisecond or two a megabyte.
MAX_MERGED_REPLY_BYTES = 8 * MB
_MAX_TOKENS = 300_000
# Escapes and token ids take more bytes than the estimate of three a token.
_BYTES_A_TOKEN = 4
_MOST_REMEMBERED = 2048
_TICKET = Tuning(1, 0)


@dataclass(slots=True, eq=False, kw_only=True)
class MergeableGroup(BatchGroup):
    """A merge key, with what it takes to make its calls."""

    form: Batcher
    route: Target = field(repr=False)
    model: str
    lesson: LearnedLimits
    edition: int
    # The adaptive controller learns from its calls.
    tuned: bool


def ticket_group(tenant: str, scope: str = "") -> BatchGroup:
    key = hashlib.blake2b(f"ticket {tenant} {scope}".encode(), digest_size=16).hexdigest()
    return BatchGroup(key, Rules(1, 1, 0, FlushPolicy.FIXED, False, scope, _TICKET))


def remember(table: dict[Any, Any], name: Any, value: Any) -> None:
    """Add to a table that must not grow with what callers send."""
    if len(table) >= _MOST_REMEMBERED:
        for old in list(table)[: _MOST_REMEMBERED // 4]:
            del table[old]
    table[name] = value


class BatchGroups:
    def __init__(self, upstream: Upstream, settings: Settings, apart: Diagnostics) -> None:
        self._apart = apart
        self._upstream, self._settings, self._profile = upstream, settings, upstream.profile
        self._families: dict[str, MergeableGroup] = {}
        self._lessons: dict[tuple[str, ...], LearnedLimits] = {}
        self.max_items = min(upstream.max_batch_size, self._profile.max_items or 2**31)

    def find(
        self, request: Request, form: Batcher, job: BatchInput, now_ms: float
    ) -> MergeableGroup | None:
        """None if the request cannot be re-encoded faithfully."""
        terms = request.terms
        tenant = terms.flow.tenant if terms.isolate or form.mode == "composite" else ""
        kind = f"{form.name} {job.variant} {job.stream:d}{job.short:d} {tenant}"
        digest = request.route.digest(kind, job.shared)
        if digest is None:
            return None
        family = self._families.get(digest.key)
        if family:
            family.lesson.expire(now_ms)
        else:
            self._apart.new_key(request, form, job, now_ms)
        if family is None or family.edition != family.lesson.edition:
            family = self._make(digest, request, form, job)
            remember(self._families, digest.key, family)
        tuning = family.lesson.controller.tuning
        if family.tuned and family.rules.tuning is not tuning:
            # The queue forgets an idle merge key, and starts it again from here.
            family.rules = family.rules._replace(tuning=tuning)
        return family

    def alone(self, family: MergeableGroup) -> MergeableGroup:
        """For requests too large to share a call, which would otherwise hold up their lane."""
        rules = Rules(
            1, 1, family.rules.base_tokens, FlushPolicy.FIXED, False, family.rules.scope, _TICKET
        )
        key = hashlib.blake2b(f"alone {family.key}".encode(), digest_size=16).hexdigest()
        return replace(family, key=key, rules=rules, tuned=False)

    def _make(
        self, digest: Digest, request: Request, form: Batcher, job: BatchInput
    ) -> MergeableGroup:
        upstream, route = self._upstream, request.route
        scope = route.scope(request.model)
        composite = form.mode == "composite"
        max_items = self._settings.composite_max_size if composite else self.max_items
        # A composite prompt can be refused for what it says, which tells nothing about others.
        about = (digest.key,) if composite else (scope, route.url.raw_path[-256:], job.variant)
        lesson = self._lessons.get(about)
        if lesson is None:
            lesson = LearnedLimits(Controller(max_items, upstream.max_wait_ms))
            remember(self._lessons, about, lesson)
        row_bytes = lesson.row_bytes or job.reply_bytes // len(job.items)
        max_items = min(
            max_items,
            lesson.max_items or max_items,
            max(1, MAX_MERGED_REPLY_BYTES // max(1, row_bytes)),
        )
        flush = FlushPolicy.ADAPTIVE if self._settings.adaptive else FlushPolicy.FIXED
        flush = flush if job.short else FlushPolicy.WHEN_PACED
        # How long a stream takes says nothing about the upstream.
        tuned = flush is FlushPolicy.ADAPTIVE and not job.stream
        rules = Rules(
            max_items,
            self._max_tokens(form, job, lesson),
            job.base_tokens,
            flush,
            self._profile.self_hosted and form.idempotent,
            scope,
            lesson.controller.tuning if tuned else Tuning(max_items, upstream.max_wait_ms),
        )
        return MergeableGroup(
            *(digest.key, rules, digest.secret),
            form=form,
            route=route,
            model=request.model,
            lesson=lesson,
            edition=lesson.edition,
            tuned=tuned,
        )

    def _max_tokens(self, form: Batcher, job: BatchInput, lesson: LearnedLimits) -> int:
        upstream, profile = self._upstream, self._profile
        configured = replace(profile, max_tokens=upstream.max_batch_tokens or profile.max_tokens)
        caps = (
            form.token_budget(job, configured) or _MAX_TOKENS,
            profile.max_bytes and profile.max_bytes // _BYTES_A_TOKEN,
            lesson.max_tokens,
            # What a call borrows, everyone waits for: ten seconds' worth at most.
            upstream.tpm and max(1, upstream.tpm // 6),
        )
        return min(cap for cap in caps if cap)
