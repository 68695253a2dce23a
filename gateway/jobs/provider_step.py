"""One step of a provider batch. Each stage is stored before it begins, so any can be resumed."""

import hashlib
import secrets
import time
from collections.abc import Collection, Sequence

import structlog

from gateway.errors import GatewayError, NeverSent
from gateway.jobs import provider_policy as policy
from gateway.jobs.provider_transfer import Transfer
from gateway.jobs.providers import PROVIDERS
from gateway.jobs.providers.base import Progress, Provider, QueueFull, Refused, Undecided
from gateway.jobs.records import Stage
from gateway.jobs.store import provider_batches as stored
from gateway.jobs.store.provider_batches import Due, Retry
from gateway.jobs.worker import STORE_ERRORS, Worker
from gateway.upstream.endpoint import Endpoint

log = structlog.get_logger()


def _account(endpoint: Endpoint) -> str:
    """It stays the same when the key is rotated, and holds nothing of it."""
    named = endpoint.config.shown_url.rstrip("/"), endpoint.config.api_key_env or ""
    return hashlib.blake2b("\n".join(named).encode(), digest_size=8).hexdigest()


def _endpoint_of(account: str, endpoints: Sequence[Endpoint]) -> Endpoint | None:
    """A lone endpoint may have been renamed. If it is another account's, it answers 404."""
    lone = endpoints[0] if len(endpoints) == 1 else None
    return next((each for each in endpoints if _account(each) == account), lone)


class Step:
    _provider: Provider

    def __init__(self, worker: Worker, due: Due) -> None:
        self._worker, self._store, self._batch = worker, worker.store, due.batch
        self._is_needed, self._clock_offset_s = due.is_needed, due.now - time.monotonic()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset_s

    async def take(self) -> None:
        batch, planner = self._batch, self._worker.pipeline.planners.get(self._batch.upstream)
        if batch.stage == Stage.READY:
            if (
                not (self._is_needed and planner)
                or planner.upstream.resolved_batch_api != batch.api
            ):
                await self._delete()
                return
            usable = planner.dispatcher.sender.pool.usable
            batch.account = _account(usable[batch.id % len(usable)])
        if not batch.account:
            await self._delete()
            return
        endpoints = planner.dispatcher.sender.pool.endpoints if planner else []
        endpoint = _endpoint_of(batch.account, endpoints)
        if not (planner and endpoint):
            # Another replica may still have it in its config.
            await self._stall("its endpoint is not configured", may_give_up=True)
            return
        pool, self._provider = planner.dispatcher.sender.pool, PROVIDERS[batch.api](endpoint, batch)
        pool.occupy(endpoint, runs_model=False)
        try:
            await self._advance()
        except STORE_ERRORS:
            raise
        except (Refused, GatewayError) as error:
            await self._stall(_cause(error), may_give_up=not self._is_needed)
        finally:
            pool.release(endpoint, runs_model=False)

    async def _advance(self) -> None:
        match self._batch.stage:
            case Stage.READY:
                await self._submit()
            case Stage.UPLOADING:
                await self._submit_again(policy.retry(self._batch.failures), "interrupted")
            case Stage.CREATING:
                await self._look_up()
            case Stage.RUNNING:
                await self._poll()
            case _:
                await self._provider.clean_up()
                self._batch.account = ""
                await self._delete()

    async def _submit(self) -> None:
        batch, provider = self._batch, self._provider
        batch.token = secrets.token_hex(12)
        content = await Transfer(self._worker, batch, provider).content()
        if not content.lines:
            await self._delete()
            return
        try:
            await self._enter(Stage.UPLOADING)
            batch.remote_file = await provider.upload(content)
            batch.submitted_at, batch.submitted_lines = self._now(), content.lines
            await self._enter(Stage.CREATING)
            batch.remote_id = await provider.create(content)
        except STORE_ERRORS:
            raise
        except (Refused, GatewayError) as error:
            await self._after_refusal(error)
            return
        await self._created()

    async def _after_refusal(self, error: Refused | GatewayError) -> None:
        batch, retry = self._batch, policy.retry(self._batch.failures)
        if isinstance(error, QueueFull):
            await self._after_full_queue(error)
        elif isinstance(error, Refused) and error.status == 413 and await self._has_several():
            await self._submit_again(Retry(0, parts=2), _cause(error))
        elif isinstance(error, Refused) and policy.may_try_key_again(error.status, batch.failures):
            await self._submit_again(retry, _cause(error))
        elif isinstance(error, Refused) and error.is_final:
            await self._use_queue(_cause(error))
        elif batch.stage == Stage.CREATING and _may_have_worked(error):
            raise error
        else:
            if isinstance(error, NeverSent) and not batch.remote_file:
                # There is nothing to clean up.
                batch.account = ""
            await self._submit_again(retry, _cause(error))

    async def _has_several(self) -> bool:
        return (await self._store.read(stored.held, self._batch.id))[0] > 1

    async def _after_full_queue(self, full: QueueFull) -> None:
        _, size = await self._store.read(stored.held, self._batch.id)
        retry = policy.retry_after_full_queue(self._batch.failures, size, full.token_limit)
        await self._submit_again(retry, "its token queue is full")

    async def _look_up(self) -> None:
        """For a batch that may or may not have been created. Creating it again could bill twice."""
        batch = self._batch

        async def known(remote_ids: Collection[str]) -> set[str]:
            return await self._store.read(stored.known_among, remote_ids)

        try:
            batch.remote_id = await self._provider.find(known)
        except Undecided:
            await self._put_back(policy.poll_s(self._now() - batch.submitted_at))
            return
        if batch.remote_id:
            await self._created()
        elif batch.misses < policy.LOOKS:
            await self._miss("it is not in the provider's list")
        else:
            await self._submit_again(policy.retry(batch.failures), "it was never created")

    async def _created(self) -> None:
        batch = self._batch
        batch.stage, batch.stalls, batch.misses = Stage.RUNNING, 0, 0
        facts = {"upstream": batch.upstream, "id": batch.remote_id, "lines": batch.submitted_lines}
        log.info("provider_batch_created", **facts)
        await self._put_back(policy.poll_s(0))

    async def _poll(self) -> None:
        batch, provider = self._batch, self._provider
        try:
            progress = await provider.poll()
            if progress.has_ended:
                batch.remote_results = " ".join(progress.result_files)
                await self._enter(Stage.RUNNING)
                await Transfer(self._worker, batch, provider).collect()
        except QueueFull as full:
            await self._after_full_queue(full)
            return
        except Refused as refusal:
            if refusal.status != 404:
                raise
            if batch.misses < policy.LOST_POLLS:
                await self._miss(_cause(refusal))
            else:
                await provider.cancel()
                await self._use_queue("the provider has lost it")
            return
        await self._after_poll(progress)

    async def _after_poll(self, progress: Progress) -> None:
        batch = self._batch
        if (
            progress.blames_a_line
            and batch.submitted_lines > 1
            and policy.may_bisect(batch.bisections)
        ):
            # Otherwise one tenant's request would cost all the others their discount.
            await self._submit_again(Retry(0, 2, is_bisection=True), "a line failed validation")
        elif progress.has_ended:
            unanswered, _ = await self._store.read(stored.held, batch.id)
            is_short = unanswered > max(0, batch.submitted_lines - progress.succeeded)
            if is_short and batch.misses < policy.LOOKS:
                await self._miss("it counts more results than it has given")
            else:
                await self._use_queue(progress.status)
        elif self._is_needed:
            batch.stalls = batch.misses = 0
            await self._put_back(policy.poll_s(self._now() - batch.submitted_at))
        else:
            if not progress.is_cancelling:
                await self._provider.cancel()
            await self._stall("", may_give_up=True)

    # What is stored.

    async def _enter(self, stage: Stage) -> None:
        self._batch.stage = stage
        await self._store.write(stored.save, self._worker.id, self._batch)

    async def _put_back(self, delay_s: float) -> None:
        await self._store.write(stored.put_back, self._worker.id, self._batch, delay_s)

    async def _stall(self, cause: str, *, may_give_up: bool) -> None:
        """With no `cause` nothing is wrong, as while a cancel takes effect."""
        batch = self._batch
        batch.stalls += 1
        if may_give_up and batch.stalls >= policy.MAX_STALLS:
            log.warning("provider_batch_abandoned", upstream=batch.upstream, id=batch.remote_id)
            await self._delete()
            return
        if cause:
            facts = {"upstream": batch.upstream, "id": batch.remote_id, "cause": cause}
            log.warning("provider_batch_stalled", **facts)
        await self._put_back(policy.stall_s(batch.stalls))

    async def _miss(self, cause: str) -> None:
        self._batch.misses += 1
        await self._stall(cause, may_give_up=False)

    async def _submit_again(self, retry: Retry, cause: str) -> None:
        batch = self._batch
        batch.stage, batch.stalls = Stage.CLEANING, 0
        await self._store.write(stored.hand_to_new, self._worker.id, batch, retry)
        facts = {"cause": cause, "delay_s": retry.delay_s, "parts": retry.parts}
        log.info("provider_batch_retried", upstream=batch.upstream, **facts)
        await self._put_back(0)

    async def _use_queue(self, cause: str) -> None:
        batch = self._batch
        batch.stage, batch.stalls = Stage.CLEANING, 0
        left = await self._store.write(stored.hand_to_queue, self._worker.id, batch)
        facts = {"upstream": batch.upstream, "id": batch.remote_id, "cause": cause}
        report = log.warning if left else log.info
        report("provider_batch_ended", **facts, lines_to_queue=left)
        await self._put_back(0)
        self._worker.wake()

    async def _delete(self) -> None:
        self._batch.stage, self._batch.account = Stage.CLEANING, ""
        await self._store.write(stored.delete, self._worker.id, self._batch)
        self._worker.wake()


def _may_have_worked(error: Refused | GatewayError) -> bool:
    return not isinstance(error, NeverSent) and (error.status >= 500 or error.status == 408)


def _cause(error: Refused | GatewayError) -> str:
    """A provider's message may name its account, or quote a prompt."""
    return f"status {error.status}" if isinstance(error, Refused) else error.code.name
