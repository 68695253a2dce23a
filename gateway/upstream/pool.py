"""An upstream's endpoints: which there are just now, and waiting for one that can take a call."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence

import structlog

from gateway.clock import now_ms
from gateway.config.endpoints import EndpointConfig
from gateway.config.file import Upstream
from gateway.upstream import balancing
from gateway.upstream.balancing import Demand
from gateway.upstream.checks import fails_check
from gateway.upstream.discovery import Discovery
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.slot_queue import SlotQueue

log = structlog.get_logger()

# A slow name server does not hold up the start, or a reload, for longer.
_FIRST_LOOKUP_S = 2
# Waiting calls are looked at this often, since a pause may have ended.
_RECHECK_MS = 50
_CHECK_S = 5


class Pool:
    """`on_change` is called when endpoints have come or gone, or been ejected or restored."""

    def __init__(self, upstream: Upstream, silence_s: float, on_change: Callable[[], None]) -> None:
        """Call `reconfigure` before the first call."""
        self._upstream, self._silence_s, self._on_change = upstream, silence_s, on_change
        self._loop = asyncio.get_running_loop()
        self.endpoints: list[Endpoint] = []
        # Those that calls go to: the healthy ones, or all if none is.
        self.usable: Sequence[Endpoint] = ()
        self._ejected: set[Endpoint] = set()
        # They have left the pool, and are closed when their last call has ended.
        self._leaving: list[Endpoint] = []
        self._discoveries: dict[str, Discovery] = {}
        self._checks: dict[Endpoint, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # Calls that have left the queue, and whose endpoints are at their own limits. Oldest first.
        self._waiting: dict[asyncio.Future[Endpoint], Demand] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._slack_ms = 0.0
        self.slot_queue = SlotQueue(self.free_slots)

    # Its endpoints.

    @property
    def is_balanced(self) -> bool:
        """False for an upstream of one fixed endpoint, whose calls need no balancing."""
        return self._upstream.is_pool

    def reconfigure(self, upstream: Upstream) -> None:
        self._upstream = upstream
        hosts = {each.host for each in upstream.endpoints if each.uses_dns}
        for host in self._discoveries.keys() - hosts:
            self._discoveries.pop(host).task.cancel()
        for host in hosts - self._discoveries.keys():
            self._discoveries[host] = Discovery(host, self._update)
            self._own(self._discoveries[host].task)
        self._update()

    async def start(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOKUP_S):
                for discovery in list(self._discoveries.values()):
                    await discovery.has_tried.wait()

    async def stop(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        for discovery in self._discoveries.values():
            discovery.task.cancel()
        for check in self._checks.values():
            check.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for endpoint in (*self.endpoints, *self._leaving):
            await endpoint.client.close()

    def _addresses(self, config: EndpointConfig) -> list[str]:
        """Until a lookup has succeeded, the name itself is the one endpoint."""
        return (config.uses_dns and self._discoveries[config.host].addresses) or [""]

    def _update(self) -> None:
        """An endpoint that stays keeps its connections, its health and what it has learned."""
        old = {(each.config.identity, each.address): each for each in self.endpoints}
        upstream, endpoints = self._upstream, []
        for config in upstream.endpoints:
            for address in self._addresses(config):
                endpoint = old.pop((config.identity, address), None)
                endpoints.append(endpoint or Endpoint(upstream, config, self._silence_s, address))
                endpoints[-1].reconfigure(config)
        seen: Counter[str] = Counter()
        for endpoint, weight in zip(endpoints, _weights(endpoints), strict=True):
            seen[endpoint.server] += 1
            place = seen[endpoint.server]
            label = endpoint.server + (f"#{place}" if place > 1 else "")
            endpoint.peer, endpoint.weight = endpoint.peer._replace(endpoint=label), weight
        self.endpoints = endpoints
        self._leaving += old.values()
        self._close_unused()
        self._review()

    def _close_unused(self) -> None:
        for endpoint in [each for each in self._leaving if not each.users]:
            self._leaving.remove(endpoint)
            self._own(asyncio.create_task(endpoint.client.close()))

    def _own(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Their health.

    def is_up(self, endpoint: Endpoint) -> bool:
        return endpoint not in self._ejected

    def follow_health(self, endpoint: Endpoint, now: float) -> None:
        """After anything has been reported to this endpoint's `health`."""
        if endpoint.health.is_up(now) == (endpoint in self._ejected):
            self._review()
        # A lone endpoint gets every call whatever a check would show.
        if endpoint.health.needs_check and self.is_balanced and endpoint not in self._checks:
            self.occupy(endpoint, runs_model=False)
            self._checks[endpoint] = asyncio.create_task(self._check(endpoint))
            self._own(self._checks[endpoint])

    async def _check(self, endpoint: Endpoint) -> None:
        # A new key comes with a new `health`, of which this check says nothing.
        health, began_ms = endpoint.health, now_ms()
        try:
            has_failed = await fails_check(endpoint, min(_CHECK_S, self._silence_s))
        finally:
            del self._checks[endpoint]
            self.release(endpoint, runs_model=False)
        health.checked(began_ms, now_ms(), has_failed=has_failed)
        self.follow_health(endpoint, now_ms())

    def _review(self) -> None:
        now, name = now_ms(), self._upstream.name
        ejected = {each for each in self.endpoints if not each.health.is_up(now)}
        for endpoint in ejected - self._ejected:
            for_s = round((endpoint.health.back_at_ms - now) / 1000)
            log.warning("endpoint_ejected", upstream=name, endpoint=endpoint.label, for_s=for_s)
        for endpoint in (self._ejected - ejected).intersection(self.endpoints):
            log.info("endpoint_restored", upstream=name, endpoint=endpoint.label)
        self._ejected, self.usable = ejected, balancing.usable(self.endpoints, now)
        self._slack_ms = balancing.combined_ms([each.call_ms for each in self.usable])
        if ejected:
            self._call_at("review", min(each.health.back_at_ms for each in ejected), self._review)
        self._on_change()
        self._hand_out()
        self.slot_queue.serve()

    def _call_at(self, name: str, at_ms: float, callback: Callable[[], None]) -> None:
        if timer := self._timers.get(name):
            timer.cancel()
        # The loop's timers count whole milliseconds; rounding down would spin.
        delay_s = math.ceil(max(1, at_ms - now_ms())) / 1000
        self._timers[name] = self._loop.call_later(delay_s, callback)

    # Their calls.

    def free_slots(self, endpoint: Endpoint) -> float:
        """For calls that are tied to it. Infinite if it takes no calls, so that they move on."""
        if not endpoint.max_in_flight or len(self.endpoints) == 1 or endpoint not in self.usable:
            return math.inf
        waiting = sum(demand.among == (endpoint,) for demand in self._waiting.values())
        return endpoint.max_in_flight - endpoint.in_flight - waiting

    def acquire(self, demand: Demand) -> Endpoint | None:
        """None if the call has to `wait`. The caller must release the endpoint."""
        if self._waiting:
            self._hand_out()
        return self._take(demand, now_ms())

    async def wait(self, demand: Demand, timeout_ms: float) -> Endpoint | None:
        """None if no endpoint could take the call in time."""
        future: asyncio.Future[Endpoint] = self._loop.create_future()
        self._waiting[future] = demand
        self._hand_out()
        try:
            await asyncio.wait([future], timeout=timeout_ms / 1000)
        except asyncio.CancelledError:
            if future.done():
                self.release(future.result(), runs_model=demand.runs_model)
            raise
        finally:
            if self._waiting.pop(future, None):
                self.slot_queue.serve()
        return future.result() if future.done() else None

    def occupy(self, endpoint: Endpoint, *, runs_model: bool) -> None:
        """For work that cannot wait, or go anywhere else. The caller must release the endpoint."""
        endpoint.users += 1
        endpoint.in_flight += runs_model

    def release(self, endpoint: Endpoint, *, runs_model: bool) -> None:
        endpoint.users -= 1
        endpoint.in_flight -= runs_model
        if self._waiting:
            self._hand_out()
        if endpoint.max_in_flight:
            self.slot_queue.serve()
        if self._leaving:
            self._close_unused()

    def _take(self, demand: Demand, now: float) -> Endpoint | None:
        if len(self.endpoints) == 1:
            # Its limits are the queue's own.
            endpoint = self.endpoints[0]
        elif chosen := balancing.choose(self.endpoints, demand, now, self._slack_ms):
            endpoint = chosen
        else:
            return None
        balancing.take(self.endpoints, endpoint, demand, now)
        endpoint.users += 1
        return endpoint

    def _hand_out(self) -> None:
        now, blocked = now_ms(), set[Demand]()
        wake_ms = now + _RECHECK_MS
        for future, demand in sorted(self._waiting.items(), key=lambda pair: not pair[1].is_high):
            # Affinity decides which endpoint takes a call, but not whether any can.
            if (alike := demand._replace(affinity=b"")) in blocked:
                continue
            if endpoint := self._take(demand, now):
                del self._waiting[future]
                future.set_result(endpoint)
                continue
            blocked.add(alike)
            for each in balancing.candidates(self.endpoints, demand, now):
                wake_ms = min(wake_ms, balancing.free_at_ms(each, demand, self._slack_ms))
        if self._waiting:
            self._call_at("hand out", wake_ms, self._hand_out)


def _weights(endpoints: Sequence[Endpoint]) -> list[float]:
    """With no weights configured, calls are spread in proportion to a limit that all have."""
    configs = [each.config for each in endpoints]
    if not any(each.weight for each in configs):
        for limit in ("max_in_flight", "rpm", "tpm"):
            if all(limits := [getattr(each, limit) for each in configs]):
                return limits
    return [each.weight or 1 for each in configs]
