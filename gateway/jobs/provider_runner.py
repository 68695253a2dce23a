"""The way out through providers' Batch APIs: claiming and stepping the batches that are due."""

import asyncio

import structlog

from gateway.jobs.provider_step import Step
from gateway.jobs.store import provider_batches
from gateway.jobs.store.provider_batches import Due
from gateway.jobs.worker import POLL_S, STORE_ERRORS, Duty, Worker

log = structlog.get_logger()

_MAX_STEPS = 8


class ProviderRunner:
    def __init__(self, worker: Worker) -> None:
        self._worker, self.duty = worker, Duty(self._claim, POLL_S / 2)
        # By the id of their batch.
        self._steps: dict[int, asyncio.Task[None]] = {}
        worker.on_work.append(self.duty.wake)

    @property
    def is_busy(self) -> bool:
        return bool(self._steps)

    async def stop(self) -> None:
        tasks = list(self._steps.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _claim(self) -> None:
        worker, busy = self._worker, list(self._steps)
        if worker.is_draining or len(busy) == _MAX_STEPS:
            return
        for due in await worker.claim(provider_batches.claim_due, busy, _MAX_STEPS - len(busy)):
            self._steps[due.batch.id] = asyncio.create_task(self._step(due))

    async def _step(self, due: Due) -> None:
        """After a failure the batch is claimed again, and goes on from what was last stored."""
        try:
            await Step(self._worker, due).take()
        except Exception as error:
            if not isinstance(error, STORE_ERRORS):
                log.exception("job_step_failed")
            await asyncio.sleep(POLL_S)
        finally:
            del self._steps[due.batch.id]
            self.duty.wake()
