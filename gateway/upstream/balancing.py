"""Which endpoint takes a call: weighted least requests, and rendezvous hashing with bounded loads.

No I/O. Time is an argument.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gateway.bounded import remember
from gateway.upstream.health import Health

# A conversation stays on its endpoint up to this multiple of that endpoint's share of the load.
LOAD_BOUND = 1.25
# As in the scheduler: GCRA's burst tolerance for tokens, and the most that one call is charged.
_TOKEN_BURST_MS, _MAX_CHARGE_MS = 1000, 60_000


class Learned(NamedTuple):
    """What one endpoint has said about the limits of one credential and model."""

    paused_until_ms: float = -math.inf
    rpm: float = 0
    tpm: float = 0


NOTHING_LEARNED = Learned()


@dataclass(slots=True, eq=False)
class EndpointState:
    """An endpoint, as far as this replica's own calls show it. A limit of 0 is no limit."""

    # The same on every replica, so that they hash alike.
    hash_key: bytes
    weight: float = 1
    max_in_flight: int = 0
    # GCRA emission intervals, and their clocks.
    call_ms: float = 0
    token_ms: float = 0
    call_at_ms: float = -math.inf
    token_at_ms: float = -math.inf
    # Calls that run a model.
    in_flight: int = 0
    # Calls divided by weight. Among equal loads the lowest goes next: a weighted round robin.
    served: float = 0
    health: Health = field(default_factory=Health)
    # By scope.
    learned: dict[str, Learned] = field(default_factory=dict)

    def paused_ms(self, scope: str, now_ms: float) -> float:
        return max(0, self.learned.get(scope, NOTHING_LEARNED).paused_until_ms - now_ms)

    def learn(
        self, scope: str, *, paused_until_ms: float = 0, rpm: float = 0, tpm: float = 0
    ) -> None:
        old = self.learned.get(scope, NOTHING_LEARNED)
        until_ms = max(old.paused_until_ms, paused_until_ms or -math.inf)
        new = Learned(until_ms, rpm or old.rpm, tpm or old.tpm)
        if new != old:
            remember(self.learned, scope, new)

    def spend_tokens(self, tokens: int, now_ms: float, estimate: int = 0) -> None:
        """In place of the `estimate` that was spent for them before."""
        if self.token_ms:
            cost_ms, paid_ms = (min(n * self.token_ms, _MAX_CHARGE_MS) for n in (tokens, estimate))
            self.token_at_ms = max(self.token_at_ms, now_ms - _TOKEN_BURST_MS) + cost_ms - paid_ms


E = TypeVar("E", bound=EndpointState)


class Demand(NamedTuple):
    """What a call needs of its endpoint."""

    # "" for a call that holds several tenants' requests.
    tenant: str = ""
    scope: str = ""
    # False: it counts against no limit, and so never waits.
    runs_model: bool = True
    is_high: bool = False
    # The key of its conversation.
    affinity: bytes = b""
    # If any of these are still in the pool, it goes to one of them.
    among: tuple[EndpointState, ...] = ()
    # It has failed on these, and prefers any other.
    failed: tuple[EndpointState, ...] = ()


def _preferring(endpoints: Sequence[E], condition: Callable[[E], object]) -> Sequence[E]:
    return [each for each in endpoints if condition(each)] or endpoints


def usable(endpoints: Sequence[E], now_ms: float) -> Sequence[E]:
    """If all are ejected, all are used."""
    return _preferring(endpoints, lambda each: each.health.is_up(now_ms))


def owner(endpoints: Collection[E], key: bytes) -> E:
    """By weighted rendezvous hashing: an endpoint that comes or goes moves only its own keys."""

    def score(endpoint: E) -> float:
        digest = hashlib.blake2b(key, key=endpoint.hash_key, digest_size=6).digest()
        return endpoint.weight / -math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return max(endpoints, key=score)


def candidates(endpoints: Sequence[E], demand: Demand, now_ms: float) -> Sequence[E]:
    """Those that the call would wait for, rather than go to another."""
    if demand.among:
        endpoints = _preferring(endpoints, lambda each: each in demand.among)
    endpoints = usable(endpoints, now_ms)
    endpoints = _preferring(endpoints, lambda each: not each.paused_ms(demand.scope, now_ms))
    if demand.failed:
        endpoints = _preferring(endpoints, lambda each: each not in demand.failed)
    return _preferring(endpoints, lambda each: not each.health.is_avoided_by(demand.tenant, now_ms))


def free_at_ms(endpoint: EndpointState, demand: Demand, slack_ms: float) -> float:
    """When its own limits let it take the call: never while it has no free slot.

    The queue has already kept to the sum of the endpoints' rates. So each may run ahead of its own
    by `slack_ms`, the time between two of the pool's calls, or the pool could not reach that sum.
    """
    if not demand.runs_model:
        return -math.inf
    if 0 < endpoint.max_in_flight <= endpoint.in_flight:
        return math.inf
    token_at_ms = -math.inf if demand.is_high else endpoint.token_at_ms - _TOKEN_BURST_MS
    return max(endpoint.call_at_ms - slack_ms, token_at_ms)


def combined_ms(intervals_ms: Sequence[float]) -> float:
    """The emission interval of these limits together; 0 if one of them is no limit."""
    return 1 / sum(1 / each for each in intervals_ms) if all(intervals_ms) else 0


def choose(endpoints: Sequence[E], demand: Demand, now_ms: float, slack_ms: float = 0) -> E | None:
    """None if the call has to wait."""
    wanted = candidates(endpoints, demand, now_ms)
    free: Sequence[E] = [each for each in wanted if free_at_ms(each, demand, slack_ms) <= now_ms]
    if not free:
        return None
    # One call at a time finds out whether an ejected endpoint has recovered.
    free = _preferring(free, lambda each: not (each.health.is_on_trial and each.in_flight))
    if demand.affinity and (own := owner(wanted, demand.affinity)) in free:
        share = own.weight / sum(each.weight for each in usable(endpoints, now_ms))
        calls = sum(each.in_flight for each in endpoints) + 1
        if own.in_flight < math.ceil(round(LOAD_BOUND * calls * share, 9)):
            return own
    return min(free, key=lambda each: (each.in_flight / each.weight, each.served))


def take(endpoints: Sequence[E], chosen: E, demand: Demand, now_ms: float) -> None:
    """Counts a call against the endpoint that was chosen for it."""
    # An endpoint that has been away gets its next turn, and not all those that it missed.
    furthest = max(each.served - 1 / each.weight for each in endpoints)
    chosen.served = max(chosen.served, furthest) + 1 / chosen.weight
    if demand.runs_model:
        chosen.in_flight += 1
        chosen.call_at_ms = max(chosen.call_at_ms, now_ms) + chosen.call_ms
