"""The memory budget: what each tenant's requests hold, who waits for room, and who gives way.

Every wait has a deadline, so requests that each hold a part cannot block one another for good.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

from gateway.clock import now_ms
from gateway.config.settings import MB, Settings

T = TypeVar("T")

LONG_PASS_BYTES = 2**20
NO_ROOM = "The gateway holds as much as BATCHGATE_MAX_QUEUED_MB allows."

# Waiters are polled, which keeps freeing memory, as every request does, down to a subtraction.
_POLL_S, _WATCH_S = 0.005, 0.1
# A client is behind by the time spent waiting for it, less what its bytes take at this rate.
_MIN_BYTES_PER_MS = 32
# How far behind it may be while another tenant needs what it holds, and while its own does.
SENDER_STALL_MS, READER_STALL_MS, OWN_STALL_MS = 1000, 2000, 10_000


class Ceiling(NamedTuple):
    """The parts of the budget that may be in use afterwards: by the tenant, and by everyone."""

    tenant: float
    total: float


# Work that is further along may go higher, so that it can finish and free what it holds.
# For holding what could as well be relayed.
OPTIONAL = Ceiling(0.25, 0.5)
REQUEST = Ceiling(0.5, 0.75)
# So that a tenant who holds little is still admitted when others have filled the budget.
LIGHT_TENANT = Ceiling(0.02, 0.9)
PARSING = Ceiling(0.55, 0.8)
RESPONSE = Ceiling(0.65, 0.88)
FINISHING = Ceiling(0.8, 1)


def budget_bytes(settings: Settings) -> int:
    """The rest of the memory bound is for what one step, such as a split, holds for a moment."""
    return int((2.25 * max(settings.max_queued_mb, settings.max_body_mb, 8) + 16) * MB)


class Claim:
    """Some of a tenant's bytes. They are freed with `release`, or when the claim is dropped."""

    __slots__ = ("budget", "size", "tenant")

    def __init__(self, budget: "Budget", tenant: str) -> None:
        self.budget, self.tenant, self.size = budget, tenant, 0

    def another(self, size: int = 0) -> "Claim":
        claim = Claim(self.budget, self.tenant)
        claim.add(size)
        return claim

    def fits(self, size: int, ceiling: Ceiling) -> bool:
        budget = self.budget
        return (
            budget.used_bytes + size <= ceiling.total * budget.max_bytes
            and budget.by_tenant.get(self.tenant, 0) + size <= ceiling.tenant * budget.max_bytes
        )

    def take(self, size: int, ceiling: Ceiling) -> bool:
        # `fits` and `add` in one, since every request comes here.
        budget, (tenant_share, total_share) = self.budget, ceiling
        held, used = budget.by_tenant.get(self.tenant, 0) + size, budget.used_bytes + size
        if used > total_share * budget.max_bytes or held > tenant_share * budget.max_bytes:
            return False
        if size:
            budget.by_tenant[self.tenant], budget.used_bytes = held, used
            self.size += size
        return True

    def add(self, size: int) -> None:
        """For bytes that are held already, whether or not they fit. Negative to free some."""
        budget = self.budget
        self.size += size
        budget.used_bytes += size
        if held := budget.by_tenant.pop(self.tenant, 0) + size:
            budget.by_tenant[self.tenant] = held

    def resize(self, size: int) -> None:
        self.add(size - self.size)

    def release(self) -> None:
        if self.size:
            self.add(-self.size)

    # A response may be dropped at many places between its call and its caller.
    __del__ = release

    async def wait(self, size: int, ceiling: Ceiling, timeout_ms: float) -> bool:
        """Takes these bytes as soon as they fit. False if they do not in time."""
        if size > ceiling.tenant * self.budget.max_bytes:
            return False
        return await self.budget.wait(
            self.tenant,
            lambda: self.take(size, ceiling),
            lambda: not self.fits(size, Ceiling(ceiling.tenant, float("inf"))),
            timeout_ms,
        )


class ClientWatch:
    """Times the waits for one client to send or read, and ends one that is in others' way."""

    def __init__(self, claim: Claim, silence_s: float, *, is_sender: bool) -> None:
        self.claim, self.is_sender, self._silence_s = claim, is_sender, silence_s
        # Given how far behind it is, whether it keeps a request from an upstream slot.
        self.blocks_slot: Callable[[float], bool] | None = None
        self._behind_ms = self._since_ms = 0.0

    def behind_ms(self, now: float) -> float:
        return self._behind_ms + now - self._since_ms

    def moved(self, size: int) -> None:
        self._behind_ms = max(0, self._behind_ms - size / _MIN_BYTES_PER_MS)

    async def wait(self, transfer: Awaitable[T]) -> T:
        """Raises TimeoutError if the client is silent for too long, or has to give way."""
        budget, self._since_ms = self.claim.budget, now_ms()
        try:
            async with asyncio.timeout(self._silence_s) as timeout:
                budget.watched[self] = timeout
                budget.poll_within(_WATCH_S if budget.used_bytes <= budget.max_bytes else 0)
                return await transfer
        finally:
            budget.watched.pop(self, None)
            self._behind_ms = self.behind_ms(now_ms())


class _Waiter(NamedTuple):
    tenant: str
    attempt: Callable[[], bool]
    # Whether it is its own tenant's share that it does not fit in.
    is_over_share: Callable[[], bool]
    deadline_ms: float


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0
        self.by_tenant: dict[str, int] = {}
        self.watched: dict[ClientWatch, asyncio.Timeout] = {}
        # The one response that may grow to the highest ceiling, so that one always finishes.
        self.finishing: Claim | None = None
        # When a waiter last got its room.
        self.granted_ms = float("-inf")
        self._waiters: dict[asyncio.Future[bool], _Waiter] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._poll_ms = 0.0
        self._turns = asyncio.Lock()

    @cached_property
    def waiting_to_parse(self) -> "Budget":
        """A second count, of only those bodies that wait for room to be parsed."""
        return Budget(self.max_bytes)

    async def take_turn(self) -> None:
        """Before a long pass over some bytes, so that no two hold the event loop back to back."""
        async with self._turns:
            # The loop's clock is stale until its next turn, and a probe takes several.
            await asyncio.sleep(0)
            await asyncio.sleep(0.002)

    async def wait(
        self,
        tenant: str,
        attempt: Callable[[], bool],
        is_over_share: Callable[[], bool],
        timeout_ms: float,
    ) -> bool:
        """Repeats `attempt` until it succeeds. False if it does not in time."""
        if attempt():
            return True
        future = asyncio.get_running_loop().create_future()
        self._waiters[future] = _Waiter(tenant, attempt, is_over_share, now_ms() + timeout_ms)
        self.poll_within(_POLL_S)
        try:
            return bool(await future)
        finally:
            del self._waiters[future]

    def poll_within(self, delay_s: float) -> None:
        due_ms = now_ms() + 1000 * delay_s
        if self._timer:
            if self._poll_ms <= due_ms:
                return
            self._timer.cancel()
        self._poll_ms = due_ms
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._poll)

    def _poll(self) -> None:
        self._timer, now = None, now_ms()
        # The tenants that wait for others' bytes, and those that wait for their own.
        crowded_out, over_share = set[str](), set[str]()
        held = self.by_tenant.get
        for future, waiter in sorted(self._waiters.items(), key=lambda w: held(w[1].tenant, 0)):
            if future.done():
                continue
            if waiter.attempt():
                self.granted_ms = now
                future.set_result(True)
            elif now >= waiter.deadline_ms:
                future.set_result(False)
            else:
                (over_share if waiter.is_over_share() else crowded_out).add(waiter.tenant)
        self._shed(crowded_out, over_share, now)
        if self._waiters or self.watched:
            self.poll_within(_POLL_S if self._waiters else _WATCH_S)

    def _shed(self, crowded_out: set[str], over_share: set[str], now: float) -> None:
        """Cuts off stalled clients. Only one for each poll is cut for room: it may be enough."""
        excess, held = self.used_bytes - self.max_bytes, self.by_tenant.get
        watches, greedy_bytes = list(self.watched), FINISHING.tenant * self.max_bytes
        if crowded_out or over_share or excess > 0:
            watches.sort(key=lambda w: (held(w.claim.tenant, 0), w.behind_ms(now)), reverse=True)
        for watch in watches:
            tenant, behind_ms = watch.claim.tenant, watch.behind_ms(now)
            stall_ms = SENDER_STALL_MS if watch.is_sender else READER_STALL_MS
            is_own = tenant in crowded_out or tenant in over_share
            if excess > 0:
                excess -= watch.claim.size
            elif behind_ms < stall_ms and held(tenant, 0) <= greedy_bytes:
                continue
            elif len(crowded_out) > (tenant in crowded_out) or (
                is_own and behind_ms > (stall_ms if watch.is_sender else OWN_STALL_MS)
            ):
                crowded_out = over_share = set()
            elif not (watch.blocks_slot and watch.blocks_slot(behind_ms)):
                continue
            if not (timeout := self.watched.pop(watch)).expired():
                timeout.reschedule(0)
