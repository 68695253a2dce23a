"""Turning a new batch's file into lines. None of them can be sent until all have been checked."""

import asyncio
import contextlib
from collections.abc import Sequence

from gateway.apis.registry import find_route
from gateway.errors import GatewayError
from gateway.jobs import placement
from gateway.jobs.input_file import BadFile, InputFile
from gateway.jobs.records import Job, NewLine
from gateway.jobs.store import batches, files
from gateway.jobs.worker import Duty, Worker, take_room

_LINES_PER_TURN = 32


class Validator:
    """It reads one file at a time, which bounds the memory that the ids take."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.duty = worker, Duty(self._step)
        worker.on_work.append(self.duty.wake)

    async def _step(self) -> None:
        worker, problem = self._worker, None
        if worker.is_draining or not (claimed := await worker.claim(batches.claim_validation)):
            return
        try:
            if not await self._add_lines(claimed):
                return
        except BadFile as bad:
            problem = bad.problem
        await worker.store.write(batches.end_validation, claimed.job.id, problem)
        worker.wake()

    async def _add_lines(self, claimed: batches.Validation) -> bool:
        """False if another worker has taken over. Raises BadFile."""
        worker, store, job = self._worker, self._worker.store, claimed.job
        api = find_route("POST", job.template.path).api
        reader, memory = InputFile(claimed.endpoint, api, worker.max_line_bytes), worker.memory()
        start = count = 0
        while True:
            memory.release()
            await take_room(memory, 2 * (reader.splitter.held_bytes + files.CHUNK_BYTES))
            chunk = await store.read(files.content, claimed.file_id, start)
            lines = await asyncio.to_thread(reader.feed, chunk)
            start, count = start + len(chunk), count + len(lines)
            if new := lines[max(0, claimed.added - count + len(lines)) :]:
                if placement.uses_providers(worker.config):
                    await self._place(job, new)
                if not await store.write(batches.add_lines, job.id, count - len(new), new):
                    return False
            if not chunk:
                return True

    async def _place(self, job: Job, lines: Sequence[NewLine]) -> None:
        """A line that is refused goes to the queue, which refuses it again and records why."""
        worker = self._worker
        try:
            head = placement.head_to_place(worker, job)
        except GatewayError:
            return
        for number, line in enumerate(lines, 1):
            with contextlib.suppress(GatewayError):
                line.placement = await placement.place(worker, job, head, line.body)
            if not number % _LINES_PER_TURN:
                await asyncio.sleep(0)
