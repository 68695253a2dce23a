"""Tenants' `max_in_flight`. redis/lua/caps.lua has the same rules.

A call counts against a tenant's cap if it holds only that tenant's requests. A tenant at its cap
leads no batch, and takes only the room that is left in the batches that others lead.
"""

from collections import Counter

from gateway.scheduling.model import Flow


def capped_owner(policies: list[Flow]) -> str:
    """The tenant that has a cap and owns every one of these flows; "" if there is none."""
    owner = policies[0].owner
    return owner if all(each.max_in_flight and each.owner == owner for each in policies) else ""


class Caps:
    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        # Both by owner, and only while it has a call: the count, and the tenants that wait for it.
        self._in_flight: Counter[str] = Counter()
        self._waiting: dict[str, set[str]] = {}

    def is_reached(self, policy: Flow) -> bool:
        cap = policy.max_in_flight
        return cap > 0 and self._in_flight[policy.owner] >= max(1, cap // self._replicas)

    def hold(self, owner: str) -> None:
        self._in_flight[owner] += 1

    def wait(self, policy: Flow) -> None:
        self._waiting.setdefault(policy.owner, set()).add(policy.tenant)

    def free(self, owner: str) -> set[str]:
        """Returns the tenants that were waiting for this."""
        self._in_flight[owner] -= 1
        if not self._in_flight[owner]:
            del self._in_flight[owner]
        return self._waiting.pop(owner, set())
