"""The job engine: its parts' lives, this replica's lease, and the store's upkeep."""

import asyncio
import contextlib
import math
import time

import structlog

from gateway.config.file import Config
from gateway.config.settings import MB, PREFIX, SettingError, Settings
from gateway.jobs.deferred import Deferred
from gateway.jobs.provider_runner import ProviderRunner
from gateway.jobs.queue_runner import QueueRunner
from gateway.jobs.store import batches, files, outcomes, provider_batches, requests, workers
from gateway.jobs.store.database import Store
from gateway.jobs.store.overview import Overview, overview
from gateway.jobs.store.transaction import Full, Transaction, Unavailable, Unusable
from gateway.jobs.validation import Validator
from gateway.jobs.worker import STORE_ERRORS, Duty, Worker
from gateway.pipeline.submit import Pipeline
from gateway.telemetry.recorder import Recorder

log = structlog.get_logger()

_HEARTBEAT_S, _STEADY_BEATS = 2, 3
_START_S, _STOP_S = 6, 2


class Engine:
    """Call `configure`, then `start`, and `stop` at the end."""

    def __init__(self, settings: Settings, pipeline: Pipeline, recorder: Recorder) -> None:
        assert settings.job_store
        self.store = Store(settings.job_store, int(settings.job_store_mb * MB))
        worker = self.worker = Worker(settings, self.store, pipeline, recorder)
        self.deferred = Deferred(worker)
        self._queue, self._providers = QueueRunner(worker), ProviderRunner(worker)
        self._upkeep = Duty(self._keep_up)
        worker.on_work.append(self._upkeep.wake)
        self._duties = (
            *(Duty(self._heartbeat, _HEARTBEAT_S), Duty(self._look), self._upkeep),
            *(Validator(worker).duty, self._providers.duty),
            *(*self._queue.duties, *self.deferred.duties),
        )
        self._tasks: list[asyncio.Task[None]] = []
        # What was last seen in the store, and why it cannot be used; "" if it can.
        self.overview, self.problem = Overview(), ""
        # Its latest renewal of its lease, and how many before that came on time.
        self._renewed_s, self._steady_beats = -math.inf, 0

    @property
    def healthy(self) -> bool:
        """The store has no say: its outage must not restart a replica that serves live traffic."""
        return not any(task.done() for task in self._tasks)

    @property
    def is_busy(self) -> bool:
        unsaved = self.deferred.is_busy and not self.problem
        return self._queue.is_busy or self._providers.is_busy or unsaved

    def configure(self, config: Config) -> None:
        self.worker.config = config

    async def start(self) -> None:
        """A store that is away does not stop it. Raises SettingError for one that is unusable."""
        try:
            async with asyncio.timeout(_START_S):
                await self.store.write(workers.renew, self.worker.id)
        except Unusable as error:
            raise SettingError(f"{PREFIX}JOB_STORE cannot be used: {error.cause}") from None
        except STORE_ERRORS as error:
            self._went_away(error)
        except TimeoutError:
            self._went_away(Unavailable("no answer"))
        self._tasks = [asyncio.create_task(duty.run()) for duty in self._duties]

    def drain(self) -> None:
        """Waiting callers are sent away, and only calls that are under way are finished."""
        self.worker.is_draining = True
        self.deferred.drain()
        self.worker.wake()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._queue.stop()
        await self._providers.stop()
        if self._tasks:
            self._tasks = []
            with contextlib.suppress(*STORE_ERRORS, TimeoutError):
                async with asyncio.timeout(_STOP_S):
                    await self.store.write(workers.retire, self.worker.id)
        await self.store.close()

    async def _heartbeat(self) -> None:
        try:
            await self.store.write(workers.renew, self.worker.id)
        except STORE_ERRORS as error:
            self._went_away(error)
            return
        if self.problem:
            self.problem = ""
            log.info("job_store_back")
            self.worker.wake()
        # After an outage of the store every lease has run out, and the others need time to renew.
        is_on_time = time.monotonic() - self._renewed_s < workers.LEASE_S / 2
        self._renewed_s = time.monotonic()
        self._steady_beats = self._steady_beats + 1 if is_on_time else 0
        if self._steady_beats >= _STEADY_BEATS:
            await self.store.write(workers.retire_dead)

    def _went_away(self, error: Unavailable | Full) -> None:
        cause = error.cause if isinstance(error, Unavailable) else "its disk is full"
        if cause != self.problem:
            log.warning("job_store_away", cause=cause)
        self.problem = cause

    async def _keep_up(self) -> None:
        store, worker = self.store, self.worker
        if await store.write(_apply_times):
            worker.wake()
        if (ended := await store.write(outcomes.wind_up)) is not None:
            worker.count(ended)
            self._upkeep.wake()
        if await store.write(files.purge):
            self._upkeep.wake()

    async def _look(self) -> None:
        metrics = self.worker.recorder.metrics
        metrics.job_store_up[()].value = int(not self.problem)
        self.overview = await self.store.read(overview)
        metrics.job_lines_waiting[()].value = self.overview.lines_waiting
        metrics.job_store_held[()].value = self.overview.held_bytes


def _apply_times(tx: Transaction) -> bool:
    """Whether it has moved lines to the queue."""
    batches.expire(tx)
    for topic in (batches, requests, provider_batches):
        topic.forget_old(tx)
    return requests.apply_deadlines(tx)
