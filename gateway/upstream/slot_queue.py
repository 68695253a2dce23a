"""Where calls that are tied to one endpoint wait for its slots, before they ask for a permit.

A permit is a slot of the whole pool, so a call that waited with one would idle another endpoint.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gateway.clock import now_ms
from gateway.upstream.endpoint import Endpoint

# A call that has no permit after this long is held by its quota, a pause or its priority. The slot
# is then offered to other flows too.
_RESERVED_MS = 50


@dataclass(slots=True, eq=False)
class Reservation:
    endpoint: Endpoint
    # A flow's id, which starts with its priority.
    flow: str
    granted: "asyncio.Future[None]"
    granted_ms: float = 0


class SlotQueue:
    """Higher priorities go first, and the flows of one priority take turns."""

    def __init__(self, free_slots: Callable[[Endpoint], float]) -> None:
        self._free_slots, self._loop = free_slots, asyncio.get_running_loop()
        # By endpoint, then by flow. The flow that was served last is last.
        self._waiting: dict[Endpoint, dict[str, dict[Reservation, None]]] = {}
        self._granted: dict[Endpoint, set[Reservation]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def reserve(self, endpoint: Endpoint, flow: str, timeout_ms: float) -> Reservation | None:
        """None if no slot was free in time. The caller must `end` it once it has its permit."""
        reservation = Reservation(endpoint, flow, self._loop.create_future())
        self._waiting.setdefault(endpoint, {}).setdefault(flow, {})[reservation] = None
        self._serve(endpoint)
        try:
            if not reservation.granted.done():
                await asyncio.wait([reservation.granted], timeout=timeout_ms / 1000)
        except asyncio.CancelledError:
            self.end(reservation)
            raise
        if reservation.granted.done():
            return reservation
        self.end(reservation)
        return None

    def end(self, reservation: Reservation) -> None:
        if not reservation.granted.done():
            self._dequeue(reservation)
            return
        granted = self._granted[reservation.endpoint]
        granted.remove(reservation)
        if not granted:
            del self._granted[reservation.endpoint]
        # Not at once: its call is about to take the slot.
        self._loop.call_soon(self.serve)

    def serve(self) -> None:
        """Call it whenever a slot may have come free."""
        for endpoint in list(self._waiting):
            self._serve(endpoint)

    def _serve(self, endpoint: Endpoint) -> None:
        free, now = self._free_slots(endpoint), now_ms()
        if free <= 0:
            return
        granted = self._granted.get(endpoint, set()) if free < math.inf else set()
        fresh = sum(now < each.granted_ms + _RESERVED_MS for each in granted)
        held = Counter(each.flow for each in granted)
        while fresh < free:
            flows = self._waiting.get(endpoint, {})
            ready = (each for each in flows if held[each] < free)
            if (flow := min(ready, key=lambda each: each[0], default=None)) is None:
                break
            flows[flow] = flows.pop(flow)
            reservation = next(iter(flows[flow]))
            self._dequeue(reservation)
            self._granted.setdefault(endpoint, set()).add(reservation)
            reservation.granted_ms = now
            reservation.granted.set_result(None)
            fresh, held[flow] = fresh + 1, held[flow] + 1
        if fresh and endpoint in self._waiting and not self._timer:
            self._timer = self._loop.call_later(_RESERVED_MS / 1000, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.serve()

    def _dequeue(self, reservation: Reservation) -> None:
        flows = self._waiting[reservation.endpoint]
        del flows[reservation.flow][reservation]
        if not flows[reservation.flow]:
            del flows[reservation.flow]
        if not flows:
            del self._waiting[reservation.endpoint]
