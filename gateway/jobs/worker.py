"""This replica as a user of the store: what the engine's parts share, and how each is repeated."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

import structlog

from gateway.config.file import Config
from gateway.config.settings import MB, Settings
from gateway.jobs.records import Ended
from gateway.jobs.store import workers
from gateway.jobs.store.database import Store
from gateway.jobs.store.transaction import Full, Transaction, Unavailable
from gateway.pipeline.budget import LONG_PASS_BYTES, Ceiling, Claim
from gateway.pipeline.submit import Pipeline
from gateway.telemetry.recorder import Recorder

log = structlog.get_logger()

P = ParamSpec("P")
T = TypeVar("T")

STORE_ERRORS = (Unavailable, Full)
POLL_S = 1

# In the memory budget all jobs are one tenant, whose name no caller can have.
JOBS = "\njobs"
# Both totals are below that for a new request, so that jobs never take a live request's room.
READ_AHEAD = Ceiling(0.25, 0.6)
UNDER_WAY = Ceiling(0.5, 0.7)
_ROOM_WAIT_MS = 60_000


class Duty:
    """Repeats a step at an interval, and at once when woken. It outlives any failure."""

    def __init__(self, step: Callable[[], Awaitable[object]], interval_s: float = POLL_S) -> None:
        self._step, self._interval_s, self._woken = step, interval_s, asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            try:
                await self._step()
            except Exception as error:
                # The heartbeat reports a store that is away.
                if not isinstance(error, STORE_ERRORS):
                    log.exception("job_step_failed")
                await asyncio.sleep(POLL_S / 2)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval_s):
                    await self._woken.wait()


class Worker:
    config: Config

    def __init__(
        self, settings: Settings, store: Store, pipeline: Pipeline, recorder: Recorder
    ) -> None:
        self.settings, self.store, self.pipeline = settings, store, pipeline
        self.recorder = recorder
        self.id = 1 + secrets.randbits(62)
        self.is_draining = False
        # The largest line, and the largest result, that fits in the memory bound with its copies.
        self.max_item_bytes = int(max(settings.max_queued_mb, settings.max_body_mb, 16) * MB / 4)
        self.max_line_bytes = min(self.max_item_bytes, int(settings.max_body_mb * MB))
        # Each is called when this replica has changed what there is to do, or has stored results.
        self.on_work: list[Callable[[], None]] = []
        self.on_results: list[Callable[[], None]] = []

    async def claim(
        self,
        function: Callable[Concatenate[Transaction, int, P], T],
        *args: P.args,
        **named: P.kwargs,
    ) -> T:
        """A write that may leave rows in this worker's name, so it must have a lease."""

        def leased(tx: Transaction) -> T:
            workers.enrol(tx, self.id)
            return function(tx, self.id, *args, **named)

        return await self.store.write(leased)

    def wake(self) -> None:
        for callback in self.on_work:
            callback()

    def count(self, ended: Counter[Ended]) -> None:
        for labels, count in ended.items():
            self.recorder.metrics.job_lines[tuple(labels)].value += count
        for callback in self.on_results:
            callback()

    def memory(self) -> Claim:
        return Claim(self.pipeline.budget, JOBS)


async def in_thread_if_long(
    size: int, function: Callable[P, T], *args: P.args, **named: P.kwargs
) -> T:
    """For several passes over this many bytes. The event loop gets its turns between them."""
    if size > LONG_PASS_BYTES:
        return await asyncio.to_thread(function, *args, **named)
    return function(*args, **named)


async def take_room(claim: Claim, size: int) -> None:
    """Raises Unavailable after a minute, so that steps which each hold a part give way."""
    if not await claim.wait(size, UNDER_WAY, _ROOM_WAIT_MS):
        raise Unavailable("no room in memory")
