"""Latency targets: which are active on an upstream, and how large that lets a call be."""

import asyncio
import contextlib
import math

from gateway.batching.base import BatchInput
from gateway.clock import now_ms
from gateway.pipeline.groups import MergeableGroup
from gateway.pipeline.pieces import is_worth_cutting
from gateway.pipeline.tenants import TenantPolicy
from gateway.scheduling.redis.link import LinkError
from gateway.scheduling.redis.scheduler import RedisScheduler

# Of a target, a request's own call may take this share, and so may the call that it waits behind.
_CALL_SHARE = 0.5
# A `high` request keeps its target active for this long.
ACTIVE_MS = 60_000
# A replica writes that to Redis, and reads it, at most once in this time.
_SYNC_MS = 1000


class LatencyTargets:
    """One upstream's. They make other requests' calls smaller only if it has `slots`."""

    def __init__(self, high_ms: float, redis: RedisScheduler | None) -> None:
        self.slots = 0
        # The tightest `latency_ms` among the tenants that may use the upstream.
        self.configured_ms = math.inf
        self._high_ms, self._redis = high_ms, redis
        self._high_until_ms = self._told_ms = self._asked_ms = -math.inf
        self._asking: asyncio.Task[None] | None = None

    def saw_high(self, now_ms: float) -> None:
        self._high_until_ms = now_ms + ACTIVE_MS
        if self._redis and self.slots and now_ms >= self._told_ms + _SYNC_MS:
            self._told_ms = now_ms
            self._redis.tell(("SET", f"{self._redis.prefix}high", 1, "PX", ACTIVE_MS))

    def may_cut(self, group: MergeableGroup, batchable: BatchInput, now_ms: float) -> bool:
        """Whether this is a list that a target would cut, if one is or turns out to be active."""
        self._refresh(now_ms)
        if len(batchable.items) == 1:
            return False
        high_ms = self._high_ms if self._asking else math.inf
        tokens = self._piece_tokens(min(self.tightest_ms(now_ms), high_ms), group, batchable)
        return is_worth_cutting(len(batchable.items), batchable.tokens, tokens)

    async def known(self) -> None:
        """Returns when Redis has said whether another replica has had a `high` request."""
        if self._asking:
            await asyncio.shield(self._asking)

    def _refresh(self, now_ms: float) -> None:
        is_due = now_ms >= max(self._asked_ms, self._high_until_ms - 2 * _SYNC_MS) + _SYNC_MS
        if self._redis and self.slots and is_due and not self._asking:
            self._asked_ms, self._asking = now_ms, asyncio.create_task(self._ask(self._redis))

    async def _ask(self, redis: RedisScheduler) -> None:
        try:
            with contextlib.suppress(LinkError):
                left_ms = await redis.ask(("PTTL", f"{redis.prefix}high"))
                if isinstance(left_ms, int) and left_ms > 0:
                    until_ms = now_ms() + min(left_ms, ACTIVE_MS)
                    self._high_until_ms = max(self._high_until_ms, until_ms)
        finally:
            self._asking = None

    def tightest_ms(self, now_ms: float) -> float:
        """Among the targets that others have to make way for. Infinite if there is none."""
        if not self.slots:
            return math.inf
        return min(self.configured_ms, self._high_ms if now_ms < self._high_until_ms else math.inf)

    def _budget_ms(self, target_ms: float, group: MergeableGroup) -> float:
        # Under a request limit, calls this short already leave a slot free for each permit.
        return max(_CALL_SHARE * target_ms, self.slots * group.route.call_ms)

    def batch_tokens(self, tenant: TenantPolicy, group: MergeableGroup, now_ms: float) -> float:
        """The most that a batch which this tenant's request may join should hold, or infinity."""
        route = group.route
        if tenant.latency_ms and (tenant.latency_ms <= route.target_ms or now_ms > route.due_ms):
            # A group follows the rules of its latest request, so others must bring the same.
            route.target_ms, route.due_ms = tenant.latency_ms, now_ms + tenant.latency_ms
        waiting_ms = route.target_ms if now_ms <= route.due_ms else math.inf
        if (target_ms := min(waiting_ms, self.tightest_ms(now_ms))) == math.inf:
            return math.inf
        return route.call_time.batch_tokens(self._budget_ms(target_ms, group))

    def piece_tokens(self, group: MergeableGroup, batchable: BatchInput, now_ms: float) -> float:
        """The size of the pieces that this list should be cut into, or infinity."""
        return self._piece_tokens(self.tightest_ms(now_ms), group, batchable)

    def _piece_tokens(
        self, target_ms: float, group: MergeableGroup, batchable: BatchInput
    ) -> float:
        if target_ms == math.inf:
            return math.inf
        item_tokens = batchable.tokens // len(batchable.items)
        return group.route.call_time.piece_tokens(self._budget_ms(target_ms, group), item_tokens)
