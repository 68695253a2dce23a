"""The retry policy: a pure function from a batch's failed calls to what happens next.

One bad input fails a whole merged call, so the usual remedy is bisection, which parts tenants from
each other first. But when every input would fail, as in an outage or with a bad shared parameter,
bisection doubles the number of calls.
So until some call has succeeded, members are sent alone as probes, a few more each round.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, chain
from typing import Generic, NamedTuple, Protocol, TypeVar

from gateway.errors import Code
from gateway.pipeline.response import Response

# When an upstream says that it is down or overloaded, this many failed probes confirm it.
OUTAGE_PROBES = 3
# Up to this size, bisecting to the end costs hardly more than sending each member alone.
_SMALL_BATCH = 8
# Each level of splitting a call that timed out costs a timeout, so it is split this many ways.
_TIMEOUT_PARTS = 8
# The temporary 429s that one request waits out.
_MAX_REQUEUES = 9


class Cause(Enum):
    # An item, or the call's size, was refused.
    CONTENT = auto()
    # A 5xx, which one item or an outage may cause.
    SERVER = auto()
    # The upstream says that it is down or overloaded, or it dropped the connection.
    OUTAGE = auto()
    # The call succeeded, but its response does not answer these members with certainty.
    UNUSABLE = auto()
    # The upstream was silent, which one item may also cause.
    TIMEOUT = auto()
    # An optional field that the gateway added was refused.
    OPTION = auto()
    # A temporary 429.
    RATE_LIMITED = auto()
    # The second 429 running, though the pause was waited out. The upstream may be counting items.
    STILL_RATE_LIMITED = auto()
    # Another call would fare no better.
    FINAL = auto()


class Failure(NamedTuple):
    cause: Cause
    # What its members are told if they get no other call. It quotes no other member's input.
    response: Response
    pause_ms: float = 0


class HasTenant(Protocol):
    @property
    def tenant(self) -> str: ...


M = TypeVar("M", bound=HasTenant)


class FailedCall(NamedTuple, Generic[M]):
    # Those of its members who are still waiting.
    members: Sequence[M]
    failure: Failure


@dataclass(slots=True)
class History:
    """How a batch's calls have gone so far."""

    batch_size: int
    streams: bool = False
    in_flight: int = 0
    successes: int = 0
    # The upstream has answered some other call since this batch first failed.
    others_succeed: bool = False
    merged_failures: int = 0
    timeouts: int = 0
    # Calls of one that failed: those with a 5xx, and all of them by tenant.
    lone_server_errors: int = 0
    lone_failures: Counter[str] = field(default_factory=Counter)

    @property
    def is_silent(self) -> bool:
        """Two retries have timed out as well, and nothing shows that any call can succeed."""
        return self.timeouts > 2 and not (self.successes or self.others_succeed)

    def add(self, members: Sequence[HasTenant], failure: Failure | None) -> None:
        if failure is None:
            self.successes += 1
            return
        self.timeouts += failure.response.code is Code.upstream_timeout
        if len(members) == 1:
            self.lone_failures[members[0].tenant] += 1
            self.lone_server_errors += failure.response.status >= 500
        elif failure.cause is not Cause.OPTION:
            self.merged_failures += 1


@dataclass(slots=True)
class Step(Generic[M]):
    """Each waiting member is in exactly one of these."""

    # The members of each call to make now.
    calls: list[Sequence[M]] = field(default_factory=list)
    # These get their failure's response.
    fail: list[FailedCall[M]] = field(default_factory=list)
    # These go back to the queue, behind the upstream's pause.
    requeue: list[FailedCall[M]] = field(default_factory=list)
    # These are decided when another call has ended.
    hold: list[FailedCall[M]] = field(default_factory=list)


def next_step(failed: Sequence[FailedCall[M]], history: History) -> Step[M]:
    step: Step[M] = Step()
    undecided, silent, finished = [], [], []
    for call in failed:
        members, cause = call.members, call.failure.cause
        if cause is Cause.FINAL:
            finished.append(call)
        elif cause is Cause.STILL_RATE_LIMITED and len(members) > 1:
            first, rest = _halves(members)
            step.calls.append(first)
            step.requeue.append(FailedCall(rest, call.failure))
        elif cause in (Cause.RATE_LIMITED, Cause.STILL_RATE_LIMITED):
            step.requeue.append(call)
        elif cause is Cause.OPTION:
            step.calls.append(members)
        elif cause is Cause.UNUSABLE or history.streams:
            # Bisecting would make each level of streams wait for the one before to end.
            step.calls += ([member] for member in members)
        elif cause is Cause.TIMEOUT:
            if history.timeouts == 1 or history.successes or history.others_succeed:
                step.calls += _small_parts(members)
            else:
                silent.append(call)
        elif history.successes or (cause is Cause.CONTENT and _is_cheap_to_bisect(history)):
            step.calls += filter(None, _halves(members))
        else:
            undecided.append(call)
    if history.in_flight or step.calls:
        step.hold += undecided
    elif undecided:
        _probe(undecided, history, step)
    goes_on = history.in_flight or step.calls
    # A request is to blame for its batch's failure only if others succeed, so it waits to see.
    (step.hold if goes_on and not history.successes else step.fail).extend(finished)
    # They get no second retry unless some call succeeds.
    (step.hold if goes_on else step.fail).extend(silent)
    return step


def _by_tenant(members: Sequence[M]) -> list[list[M]]:
    tenants: dict[str, list[M]] = {}
    for member in members:
        tenants.setdefault(member.tenant, []).append(member)
    return list(tenants.values())


def _halves(members: Sequence[M]) -> tuple[list[M], list[M]]:
    """If there are several tenants, each is wholly in one half."""
    tenants, middle = _by_tenant(members), len(members) // 2
    ordered = list(chain.from_iterable(tenants))
    boundaries = list(accumulate(map(len, tenants[:-1]))) or [middle]
    at = min(boundaries, key=lambda boundary: abs(boundary - middle))
    return ordered[:at], ordered[at:]


def _small_parts(members: Sequence[M]) -> list[Sequence[M]]:
    size = -(-len(members) // _TIMEOUT_PARTS)
    return [own[at : at + size] for own in _by_tenant(members) for at in range(0, len(own), size)]


def _is_cheap_to_bisect(history: History) -> bool:
    return history.merged_failures == 1 or history.batch_size <= _SMALL_BATCH


def _probe(failed: list[FailedCall[M]], history: History, step: Step[M]) -> None:
    """Send members alone, twice as many each round. If none succeeds, each has cost one call."""
    tried = history.lone_failures.total()
    is_confirmed = history.lone_server_errors >= OUTAGE_PROBES
    if is_confirmed and all(call.failure.cause is Cause.OUTAGE for call in failed):
        step.fail += failed
        return
    # Round robin over tenants, so that one tenant's bad inputs cannot pass for an outage.
    rounds, ranked = history.lone_failures.copy(), []
    for member in (member for call in failed for member in call.members):
        rounds[member.tenant] += 1
        ranked.append((rounds[member.tenant], member))
    probes = [member for _, member in sorted(ranked, key=lambda pair: pair[0])[: tried + 1]]
    step.calls += ([member] for member in probes)
    chosen = set(map(id, probes))
    for call in failed:
        if rest := [member for member in call.members if id(member) not in chosen]:
            step.hold.append(FailedCall(rest, call.failure))


def may_requeue(pause_ms: float, time_left_ms: float, requeues: int) -> bool:
    """Whether a request can wait out a temporary 429. If not, its caller gets the 429."""
    return pause_ms < time_left_ms and requeues < _MAX_REQUEUES
