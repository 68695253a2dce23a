"""The way out through the gateway's own queue: claiming lines and storing results, in groups."""

import asyncio
import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from gateway.jobs.job_run import JobRun
from gateway.jobs.records import Line, Outcome
from gateway.jobs.store import batches, lines, outcomes
from gateway.jobs.store.transaction import leading
from gateway.jobs.worker import JOBS, POLL_S, READ_AHEAD, STORE_ERRORS, Duty, Worker
from gateway.pipeline.budget import Claim

# The read-ahead of all jobs together is this many calls' worth, or twice the upstream's slots.
_MIN_CALLS, _MIN_CALLS_PER_JOB = 64, 4
_MAX_LINES_PER_JOB = 2048
_CLAIMED_LINES = 256
_WRITTEN_LINES, _WRITTEN_BYTES = 1024, 2**22
# The objects of a line's task and request.
_LINE_BYTES = 2**13
# After a batch has been stopped, its calls have this long to bring their results.
_GRACE_S = 10


class _Held(NamedTuple):
    run: JobRun
    reserved_bytes: int
    memory: Claim


class QueueRunner:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._runs: dict[int, JobRun] = {}
        # By line id, from its claim until its outcome has been stored.
        self._held: dict[int, _Held] = {}
        self._unwritten: deque[Outcome] = deque()
        # The store may have lines in this worker's name that it does not hold.
        self._has_strays = False
        self._poll_at_s = 0.0
        self._reader, self._writer = Duty(self._read_ahead), Duty(self._write)
        self.duties = (self._reader, self._writer)
        worker.on_work.append(self._poll_now)

    @property
    def is_busy(self) -> bool:
        return bool(self._held)

    async def stop(self) -> None:
        tasks = [task for run in self._runs.values() for task in run.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _poll_now(self) -> None:
        self._poll_at_s = 0
        self._reader.wake()

    async def _read_ahead(self) -> None:
        worker = self._worker
        if time.monotonic() >= self._poll_at_s:
            self._poll_at_s = time.monotonic() + POLL_S * 0.9
            await self._poll()
        if self._has_strays:
            self._has_strays = False
            try:
                await worker.store.write(lines.release, worker.id, list(self._held))
            except STORE_ERRORS:
                self._has_strays = True
                raise
            worker.wake()
        for run in list(self._runs.values()):
            if run.has_more and not (run.stopped_at_s or worker.is_draining):
                await self._claim(run)
            elif not run.lines:
                del self._runs[run.job.id]

    async def _poll(self) -> None:
        worker, runs = self._worker, self._runs
        if worker.is_draining:
            self._stop(set(runs), may_cut_off=False)
            return
        if runs:
            self._stop(await worker.store.read(lines.stopped_among, list(runs)), may_cut_off=True)
        for job in await worker.store.read(lines.jobs_to_run):
            if job.id not in runs:
                runs[job.id] = JobRun(worker, job)
            runs[job.id].has_more = True

    def _stop(self, job_ids: set[int], *, may_cut_off: bool) -> None:
        for run in (self._runs[each] for each in job_ids):
            run.stop()
            if may_cut_off and time.monotonic() - (run.stopped_at_s or 0) > _GRACE_S:
                for task in run.tasks:
                    task.cancel()
        if job_ids:
            self._worker.pipeline.recall(job_ids)

    async def _claim(self, run: JobRun) -> None:
        worker, budget = self._worker, self._worker.pipeline.budget
        jobs = max(1, sum(each.has_more for each in self._runs.values()))
        slots = max(
            each.dispatcher.sender.limits.slots for each in worker.pipeline.planners.values()
        )
        calls = max(_MIN_CALLS_PER_JOB, max(_MIN_CALLS, 2 * slots) // jobs)
        window = min(round(calls * run.batch_size), max(calls, _MAX_LINES_PER_JOB))
        all_bytes = int(READ_AHEAD.tenant * budget.max_bytes)
        free_bytes = min(
            all_bytes - budget.by_tenant.get(JOBS, 0),
            int(READ_AHEAD.total * budget.max_bytes) - budget.used_bytes,
        )
        room = min(free_bytes, all_bytes // jobs - run.reserved_bytes)
        # Half of the room is for what every line takes, and half for bodies, which count twice.
        line_bytes = _LINE_BYTES + int(run.result_bytes)
        count = min(window - run.lines, _CLAIMED_LINES, room // 2 // line_bytes)
        if not run.lines:
            count = max(count, 1)
        if count <= 0:
            return
        first_bytes = room // 4 if run.lines else free_bytes // 2
        try:
            claimed = await worker.claim(
                batches.claim_lines, run.job, count, room // 4, first_bytes
            )
        except STORE_ERRORS:
            # The claim may have been committed all the same.
            self._has_strays = True
            raise
        run.has_more = claimed is not None
        for line in claimed or ():
            # It holds one already if it was taken for dead meanwhile.
            if line.id not in self._held:
                self._start(run, line, line_bytes + 2 * len(line.body))
        if claimed:
            self._reader.wake()

    def _start(self, run: JobRun, line: Line, reserved_bytes: int) -> None:
        memory = self._worker.memory()
        memory.add(reserved_bytes)
        self._held[line.id] = _Held(run, reserved_bytes, memory)
        run.lines += 1
        run.reserved_bytes += reserved_bytes
        task = asyncio.create_task(self._run(run, line, memory))
        run.tasks.add(task)
        task.add_done_callback(run.tasks.discard)

    async def _run(self, run: JobRun, line: Line, memory: Claim) -> None:
        outcome = None
        try:
            outcome = await run.outcome_of(line, memory)
        finally:
            if outcome:
                memory.resize(2 * len(outcome.body))
                self._unwritten.append(outcome)
                self._writer.wake()
            else:
                self._let_go(line.id)
                self._has_strays = True

    def _let_go(self, line_id: int) -> None:
        run, reserved_bytes, memory = self._held.pop(line_id)
        memory.release()
        run.lines -= 1
        run.reserved_bytes -= reserved_bytes
        self._reader.wake()

    async def _write(self) -> None:
        """What arrives during one write makes up the next. A failed one is repeated."""
        worker, unwritten = self._worker, self._unwritten
        while unwritten:
            group = list(islice(unwritten, _WRITTEN_LINES))
            del group[len(leading([(0, len(each.body)) for each in group], _WRITTEN_BYTES)) :]
            finished = await worker.store.write(outcomes.finish, group)
            for _ in group:
                self._let_go(unwritten.popleft().line_id)
            worker.count(finished.counts)
