"""Limits on the size of a call, learned from an upstream's refusals. No I/O, no clock.

A refusal may come from one tenant's inputs and not from the upstream's limits, so each tenant
learns only from calls that held its own requests, and what it has learned soon expires.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.upstream.faults import OUTAGE_STATUSES, is_about_tokens

TTL_MS = 30_000
# A limit from refusals that may have been chance lasts this long at first, and four times as long
# each time that it is learned again.
DOUBTFUL_TTL_MS = 5000
# The refusals that it takes to set a limit.
_CONFIRMATIONS = 2
_MAX_TENANTS = 256


class Size(NamedTuple):
    items: int
    tokens: int


class SizeLimit(NamedTuple):
    items: int | None = None
    tokens: int | None = None


NO_LIMIT = SizeLimit()


class SizeRefusal(NamedTuple):
    """A refusal that the size of its call may have caused."""

    # It spoke of tokens or bytes, and not of the number of items.
    about_tokens: bool = False
    # It may as well have been chance, as a 500 or a 429 may.
    doubtful: bool = False
    # The route for merged calls is missing, so no smaller one would do better.
    of_any_size: bool = False


def size_refusal(status: int, body: bytes) -> SizeRefusal | None:
    if status in (*OUTAGE_STATUSES, 408, 409):
        return None
    return SizeRefusal(is_about_tokens(status, body), status >= 500)


class SizedCall(NamedTuple):
    size: Size
    # For each tenant in it, the tokens of its longest item.
    tenants: Mapping[str, int]
    # None: the upstream answered it.
    refusal: SizeRefusal | None
    ended_ms: float


@dataclass(slots=True)
class _TenantLimit:
    limit: SizeLimit = NO_LIMIT
    # When the limit, or else the suspicion of one, expires.
    until_ms: float = 0
    # Refusals toward the next limit, and the smallest of them.
    refusals: int = 0
    suspect: Size = field(default=Size(0, 0))
    counted_ms: float = 0
    doubtful_ttl_ms: float = DOUBTFUL_TTL_MS


@dataclass(slots=True, eq=False)
class LearnedLimits:
    """What is known about the calls of one batch key."""

    # The size of one item's result, as seen. `version` changes with it.
    row_bytes: int = 0
    version: int = 0
    # Until then, merged calls leave out the optional fields that the upstream has refused.
    minimal_until_ms: float = 0
    _tenants: dict[str, _TenantLimit] = field(default_factory=dict)

    @property
    def is_suspicious(self) -> bool:
        """Whether a batch without refusals could change anything."""
        return bool(self._tenants)

    def limit_for(self, tenant: str, now_ms: float) -> SizeLimit:
        known = self._tenants.get(tenant)
        return known.limit if known and now_ms < known.until_ms else NO_LIMIT

    def saw_rows(self, row_bytes: int) -> None:
        if not 0.8 * self.row_bytes <= row_bytes <= 1.25 * self.row_bytes:
            self.row_bytes = row_bytes
            self.version += 1

    def update_from(self, calls: Sequence[SizedCall], now_ms: float) -> None:
        """From the calls of a batch in which no member failed, so that no input was bad.

        Size is to blame if all that was refused was larger than all that was accepted, and it
        happened more than once.
        """
        refused = [call for call in calls if call.refusal]
        accepted = [call for call in calls if not call.refusal]
        if not refused:
            for call in accepted:
                self._clear_suspicions(call, now_ms)
            return
        suspects = _suspects(refused)
        worked = [call.size for call in accepted if not suspects.isdisjoint(call.tenants)]
        for tenant in suspects if worked else ():
            own = [call for call in refused if tenant in call.tenants]
            self._learn(self._state_of(tenant, now_ms), own, worked, now_ms)

    def _clear_suspicions(self, accepted: SizedCall, now_ms: float) -> None:
        for tenant in accepted.tenants.keys() & self._tenants.keys():
            suspect = self._tenants[tenant].suspect
            is_disproved = (
                accepted.size.items >= suspect.items or accepted.size.tokens >= suspect.tokens
            )
            if is_disproved and self.limit_for(tenant, now_ms) is NO_LIMIT:
                del self._tenants[tenant]

    def _state_of(self, tenant: str, now_ms: float) -> _TenantLimit:
        state = self._tenants[tenant] = self._tenants.pop(tenant, _TenantLimit())
        if len(self._tenants) > _MAX_TENANTS:
            del self._tenants[next(iter(self._tenants))]
        if now_ms >= state.until_ms:
            state.limit, state.refusals, state.until_ms = NO_LIMIT, 0, now_ms + TTL_MS
        return state

    @staticmethod
    def _learn(
        state: _TenantLimit, refused: Sequence[SizedCall], worked: Sequence[Size], now_ms: float
    ) -> None:
        refusals = [call.refusal for call in refused if call.refusal]
        by_tokens = any(refusal.about_tokens for refusal in refusals)
        measure = Size._fields.index("tokens" if by_tokens else "items")
        largest = max(size[measure] for size in worked)
        if any(refusal.of_any_size for refusal in refusals):
            largest = 1
        state.suspect = min((call.size for call in refused), key=lambda size: size[measure])
        # Batches that failed together do not confirm each other.
        later = sum(call.ended_ms >= state.counted_ms for call in refused)
        state.refusals = state.refusals + later if largest < state.suspect[measure] else 0
        state.counted_ms = now_ms
        if state.refusals < _CONFIRMATIONS:
            return
        state.refusals, ttl_ms = 0, float(TTL_MS)
        state.limit = state.limit._replace(**{Size._fields[measure]: largest})
        if any(refusal.doubtful for refusal in refusals):
            ttl_ms, state.doubtful_ttl_ms = (
                state.doubtful_ttl_ms,
                min(4 * state.doubtful_ttl_ms, TTL_MS),
            )
        state.until_ms = now_ms + ttl_ms


def _suspects(refused: Sequence[SizedCall]) -> set[str]:
    """The tenants whose own requests may be what made these calls too large.

    One that was refused with no other tenant in its call explains the mixed calls too. Failing
    that, it is not those whose items are much shorter than the others'.
    """
    alone = {tenant for call in refused if len(call.tenants) == 1 for tenant in call.tenants}
    lengths = [pair for call in refused for pair in call.tenants.items()]
    longest = max(tokens for _, tokens in lengths)
    return alone or {tenant for tenant, tokens in lengths if 2 * tokens >= longest}
