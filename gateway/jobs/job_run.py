"""One job on this replica: taking each claimed line through `submit` until it has an outcome."""

import asyncio
import contextlib
import random
import re
import time

import orjson
import structlog

from gateway.apis.registry import find_route
from gateway.config.file import DEFAULT, Config
from gateway.errors import Code, GatewayError
from gateway.jobs import line_policy, placement
from gateway.jobs.line_policy import Verdict
from gateway.jobs.records import DAY_S, Job, Line, Outcome, Problem, Status, Via
from gateway.jobs.store import batches
from gateway.jobs.templates import head_for
from gateway.jobs.worker import POLL_S, STORE_ERRORS, UNDER_WAY, Worker, in_thread_if_long
from gateway.pipeline.budget import Claim
from gateway.pipeline.request import Request, RequestHead
from gateway.pipeline.response import Response
from gateway.upstream.faults import retry_after_ms

log = structlog.get_logger()

_FIRST_RESULT_BYTES = 2**15
# A shorter body cannot list many inputs.
_SHORT_BODY_BYTES = 512
_SMOOTHING = 8
_JSON_START = re.compile(rb"\s*[\[{]")
_NOT_JSON = "The upstream's answer is not JSON, so a batch's output file cannot hold it."
_NEEDS_KEY = (
    "The upstream answered 401. Jobs never use a caller's key, so the gateway must hold one that "
    "works: set BATCHGATE_UPSTREAM_API_KEY, or that upstream's api_key_env."
)


class JobRun:
    def __init__(self, worker: Worker, job: Job) -> None:
        self._worker, self.job = worker, job
        self._api = find_route("POST", job.template.path.partition("?")[0]).api
        self._head: tuple[Config, RequestHead] | None = None
        # The lines that it holds until their outcomes are stored, and what is reserved for them.
        self.lines = self.reserved_bytes = 0
        self.tasks: set[asyncio.Task[None]] = set()
        self.has_more = True
        # Moving averages, which size its read-ahead.
        self.batch_size, self.result_bytes = 1.0, float(_FIRST_RESULT_BYTES)
        self._failing, self._paused_until_s, self._answered_at_s = 0, 0.0, 0.0
        self._stopped = asyncio.Event()
        self.stopped_at_s: float | None = None

    def stop(self) -> None:
        """Calls under way go on, but no other is made."""
        self.stopped_at_s = self.stopped_at_s or time.monotonic()
        self._stopped.set()

    async def outcome_of(self, line: Line, memory: Claim) -> Outcome | None:
        """None if the job was stopped first."""
        worker, tries, doubtful_tries = self._worker, 0, 0
        # For a deferred request. A batch has its completion window.
        ends_s = (began_s := time.monotonic()) + (DAY_S if not self.job.is_batch else float("inf"))
        while await self._may_send():
            response, upstream_name = await self._submit(line, memory)
            outcome = self._outcome(line, response)
            if response.status < 400:
                self._answered_at_s = time.monotonic()
                return outcome
            upstreams = worker.config.upstreams
            upstream = upstreams.get(upstream_name, upstreams[DEFAULT])
            verdict = line_policy.judge(response, outcome.body, upstream.profile)
            tries += 1
            doubtful_tries += line_policy.counts_against_line(
                verdict, self._failing, others_succeeded=self._answered_at_s > began_s
            )
            if time.monotonic() > ends_s or line_policy.gives_up(
                verdict, doubtful_tries, self._failing, holds_key=upstream.holds_key
            ):
                return await self._fail(line) if verdict is Verdict.KEY_REFUSED else outcome
            headers = {name.lower(): value for name, value in response.headers}
            asked_ms = retry_after_ms(headers, time.time(), outcome.body)
            if verdict is Verdict.RATE_LIMITED:
                # Further lines would only use up what live requests need.
                until_s = time.monotonic() + line_policy.backoff_s(1, asked_ms, 0)
                self._paused_until_s = max(self._paused_until_s, until_s)
            self._failing += 1
            try:
                await self._sleep(line_policy.backoff_s(tries, asked_ms, random.random()))
            finally:
                self._failing -= 1
        return None

    async def _may_send(self) -> bool:
        while not self.stopped_at_s and (left_s := self._paused_until_s - time.monotonic()) > 0:
            await self._sleep(left_s + 0.001)
        return not self.stopped_at_s

    async def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stopped.wait()

    def _current_head(self) -> RequestHead:
        worker = self._worker
        if not self._head or self._head[0] is not worker.config:
            self._head = worker.config, head_for(self.job, worker.settings, worker.config)
        return self._head[1]

    async def _submit(self, line: Line, memory: Claim) -> tuple[Response, str]:
        """A whole, decoded response, and the name of the upstream that it came from."""
        request = None
        try:
            head = self._current_head()
            if len(line.body) > _SHORT_BODY_BYTES:
                await self._reserve_for_list(head, line, memory)
            request = Request(head, line.body, line.body, buffered=True, claim=memory)
            response = await self._worker.pipeline.submit(request)
            await self._read_whole(response, memory)
        except GatewayError as error:
            response = Response.of(error)
        except Exception:
            log.exception("job_step_failed")
            response = Response.of(GatewayError(Code.internal_error))
        finally:
            if request and request.parsed:
                request.parsed.release()
        return response, request.upstream if request else ""

    async def _reserve_for_list(self, head: RequestHead, line: Line, memory: Claim) -> None:
        """A long list's result is far larger than the average that was reserved for it."""
        items = await in_thread_if_long(len(line.body), placement.item_count, head, line.body)
        if items > 1:
            size = min(placement.expected_result_bytes(head, items), self._worker.max_item_bytes)
            more = size + 2 * len(line.body) - memory.size
            if more > 0 and not await memory.wait(more, UNDER_WAY, 1000 * POLL_S):
                raise GatewayError(Code.queue_full)

    async def _read_whole(self, response: Response, memory: Claim) -> None:
        max_bytes = self._worker.max_item_bytes
        if stream := response.stream:
            chunks, size = [], 0
            try:
                while size <= max_bytes and (chunk := await stream.read()):
                    chunks.append(chunk)
                    size += len(chunk)
                    memory.resize(max(memory.size, size))
            finally:
                stream.close()
            response.body, response.stream = b"".join(chunks), None
        body = response.decoded(max_bytes)
        if body is None or len(body) > max_bytes:
            message = f"The reply is unreadable, or over a job's limit of {max_bytes:,} bytes."
            raise GatewayError(Code.body_too_large, message)
        response.body = body

    def _outcome(self, line: Line, response: Response) -> Outcome:
        if self.job.is_batch and response.status < 400 and not _JSON_START.match(response.body):
            response = Response.of(GatewayError(Code.upstream_error, _NOT_JSON))
        if error := response.error:
            body = orjson.dumps(self._api.error_shape(error.code, f"batchgate: {error}"))
            return Outcome(line.id, Via.QUEUE, response.status, body)
        if response.status < 400:
            self.batch_size += (response.batch_size - self.batch_size) / _SMOOTHING
            self.result_bytes += (len(response.body) - self.result_bytes) / _SMOOTHING
        outcome = Outcome(line.id, Via.QUEUE, response.status, response.body, usage=response.usage)
        for name, value in response.headers:
            if (name := name.lower()) == "content-type" and value.isascii():
                outcome.content_type = value
            elif name in ("x-request-id", "request-id") and value.isascii():
                outcome.request_id = value
        return outcome

    async def _fail(self, line: Line) -> Outcome:
        """Every other line would be refused too, so the whole batch fails."""
        problem = Problem(Code.invalid_api_key.name, _NEEDS_KEY)
        while self.job.is_batch:
            self.stop()
            with contextlib.suppress(*STORE_ERRORS):
                await self._worker.store.write(batches.stop, self.job.id, Status.FAILED, problem)
                self._worker.wake()
                break
            await asyncio.sleep(POLL_S)
        return self._outcome(line, Response.of(GatewayError(Code.invalid_api_key, _NEEDS_KEY)))
