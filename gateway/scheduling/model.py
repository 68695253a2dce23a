"""The scheduler's interface, and the values that cross it.

Times are milliseconds. A limit of 0 is no limit. The named tuples go to Lua as arrays, so the
order of their fields is part of the Redis format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

# The share of a rate limit that is used: providers check short windows, and timing has jitter.
PACE_MARGIN = 0.97
# Beyond any call. Infinity would not survive Lua's arithmetic.
UNLIMITED_TOKENS = 1e15


def spacing_ms(per_minute: float | None, margin: float = PACE_MARGIN) -> float:
    return 60_000 / (per_minute * margin) if per_minute else 0


class Priority(IntEnum):
    HIGH = 0
    NORMAL = 1
    LOW = 2


class FlushPolicy(IntEnum):
    # When full, or when the wait is up.
    FIXED = 0
    ADAPTIVE = 1
    # One request a call, unless a request limit is what holds them up.
    WHEN_PACED = 2


class Probe(IntEnum):
    """One batch that is made unlike the others, so that the controller can compare them."""

    NONE = 0
    ALONE = 1
    PAIR = 2


class Limits(NamedTuple):
    """What one upstream may be sent, over all replicas."""

    slots: int = 0
    reserved: int = 0
    call_ms: float = 0
    token_ms: float = 0


class Flow(NamedTuple):
    """One tenant's requests of one priority, with the tenant's weight and quota."""

    # The priority's digit, then the tenant's 16 hex digits.
    id: str
    weight: float = 1
    # The tenant's quota, as GCRA emission intervals: the time that a request or a token costs.
    request_ms: float = 0
    token_ms: float = 0
    # The tenant's calls at once that hold only its own requests.
    max_in_flight: int = 0
    # For a flow that is derived from another tenant's: that tenant, whose cap it shares.
    derived_from: str = ""

    @property
    def priority(self) -> int:
        return int(self.id[0])

    @property
    def tenant(self) -> str:
        return self.id[1:]

    @property
    def owner(self) -> str:
        """The tenant whose `max_in_flight` its calls count against."""
        return self.derived_from or self.tenant


class Tuning(NamedTuple):
    """The part of the flush rule that is learned from the upstream's replies."""

    wait_ms: float
    # How long after a reply to wait for its callers to come back.
    return_wait_ms: float = 0
    # With this many calls in flight, requests are held until one ends.
    max_calls: int = 0
    # Those calls have stalled after this long, or after this long for each of their tokens.
    stall_ms: float = 0
    stall_token_ms: float = 0
    # The tokens that any batch may hold, because they slow nobody much.
    free_tokens: float = UNLIMITED_TOKENS
    # Behind a backlog a batch may grow to this size.
    backlog_tokens: float = UNLIMITED_TOKENS
    # A batch of this size gains nothing by being held.
    efficient_tokens: float = UNLIMITED_TOKENS
    # The padding, to a batch's longest item, that costs as much as another call.
    max_padding: float = UNLIMITED_TOKENS
    # Under a request limit, a batch may always hold this many tokens, or this share of the backlog.
    paced_tokens: float = 0
    paced_share: float = 0
    probe: Probe = Probe.NONE
    # The calls that it was learned from. One from fewer does not at once replace it.
    samples: int = 0


class Rules(NamedTuple):
    max_items: int
    max_tokens: int
    # Charged once a call.
    base_tokens: int
    flush: FlushPolicy
    by_length: bool
    # The credential and model whose pauses and learned pace apply, in hex; "" for none.
    scope: str
    # The group's first tuning. Each release may replace it.
    tuning: Tuning


@dataclass(slots=True, eq=False)
class BatchGroup:
    """The requests that may share a call."""

    # The batch key: 32 hex digits.
    key: str
    rules: Rules
    # Encrypts what goes through Redis. Only those who hold the credential can derive it.
    secret: bytes = b""


class Entry(msgspec.Struct, eq=False):
    """A request in the queue."""

    group: BatchGroup
    flow: Flow
    items: int
    tokens: int
    arrived_ms: float
    # It does not wait for its batch to fill.
    urgent: bool = False
    # What another replica needs in order to send it. None: only this replica can.
    payload: bytes | None = None
    # Assigned by the Redis scheduler.
    id: str = ""
    # Its origin is another replica.
    remote: bool = False


@dataclass(slots=True, eq=False)
class Permit:
    """Permission to make one call. It holds a slot until released, and its members until closed."""

    id: str
    group: BatchGroup
    members: list[Entry]
    reason: str
    # It is not counted against the slots that every priority may use.
    high: bool
    # Calls of its scope already in flight, and items of its group left waiting.
    overlap: int
    backlog: int
    # The mean size of its group's calls in flight, and the time since one of them began or ended.
    overlap_tokens: float
    progress_ms: float
    # The spacing that request limits put between calls, and the part of that which was learned.
    call_ms: float
    learned_ms: float
    # The scope's calls in the recent past, this one included, and over how long.
    recent_calls: int
    recent_ms: float
    released: bool = False

    @property
    def capped_owner(self) -> str:
        """The tenant whose `max_in_flight` it counts against, for a queue that did not grant it."""
        # Only a replica's own members carry their tenant's policy.
        for member in self.members:
            if member.flow.max_in_flight:
                owner = member.flow.owner
                return owner if all(other.flow.owner == owner for other in self.members) else ""
        return ""


class Pace(NamedTuple):
    """What a reply said about its scope's rate. A spacing of 0 leaves the present one."""

    pause_ms: float = 0
    call_ms: float = 0
    token_ms: float = 0
    # The spacing is a guess from a bare 429, to be relaxed over time.
    fades: bool = False


class Debit(NamedTuple):
    """Tokens that a call used for a tenant whose own flow was not in it, as in a retry.

    It spends that tenant's token quota and advances the flow's virtual time. The upstream's and
    the scope's token limits are settled by `Feedback.used` alone.
    """

    flow: Flow
    tokens: int


class QuotaWait(NamedTuple):
    """The tenant quota with the longer wait, and the time until it allows a request."""

    quota: Literal["rpm", "tpm", "max_in_flight"]
    wait_ms: float


class Feedback(NamedTuple):
    # Real tokens by flow id. A flow that is left out keeps its estimate.
    used: Mapping[str, int] | None = None
    # Requests answered, whose callers may be about to come back.
    answered: int = 0
    tuning: Tuning | None = None
    pace: Pace | None = None
    debits: Sequence[Debit] = ()


NO_FEEDBACK = Feedback()


class LocalListener(Protocol):
    """How a scheduler reports. It is never called from within a call to the scheduler."""

    def granted(self, permit: Permit) -> None:
        """This replica leads the batch, and is the origin of at least one member."""

    def expired(self, entry: Entry, quota_wait: QuotaWait | None) -> None:
        """It was still waiting at `expire`, and will never be sent.

        `quota_wait` is set if its own tenant's quota was holding it.
        """


class Listener(LocalListener, Protocol):
    """What only a scheduler that is shared between replicas has to report."""

    def answered(self, entry: Entry, response: Any) -> None:
        """Another replica led its batch."""

    def lost(self, entry: Entry) -> None:
        """The scheduler no longer has it. It may or may not have been sent."""

    def left(self, permit_id: str, entry_id: str) -> None:
        """The caller of a remote member has hung up."""


class Scheduler(Protocol):
    """The queue of one upstream. No method waits."""

    @property
    def state(self) -> str:
        """ "local" with no Redis, "shared" through it, or "alone" while it is out of reach."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    def set_limits(self, limits: Limits) -> None: ...

    def submit(self, entry: Entry) -> None: ...

    def withdraw(self, entry: Entry) -> None:
        """Its caller has left. Nothing more is reported about it."""

    def expire(self, entry: Entry) -> None:
        """Time it out, unless its batch has been flushed."""

    def drain(self) -> None:
        """Stop waiting for batches to fill, and lead others' requests only if nobody else can."""

    def release(self, permit: Permit, feedback: Feedback = NO_FEEDBACK) -> None:
        """The call is over. Only the first release of a permit counts."""

    def answer(self, remote: Entry, response: Any) -> None:
        """Send a remote member's response to its origin. MessagePack must encode it."""

    def close(self, permit: Permit) -> None:
        """Release it, and forget its members: each has been answered or has left."""
