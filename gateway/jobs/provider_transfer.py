"""Streaming a provider batch's lines out of the store, and its results in, in bounded memory."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from gateway.apis.registry import find_route
from gateway.batching.usage import read_usage
from gateway.jobs.input_file import Splitter
from gateway.jobs.providers.base import Content, Provider
from gateway.jobs.records import Line, Outcome, ProviderBatch
from gateway.jobs.results import is_success
from gateway.jobs.store import outcomes, provider_batches
from gateway.jobs.worker import Worker, in_thread_if_long, take_room
from gateway.telemetry.records import UsageRecord

_GROUP_LINES, _GROUP_BYTES = 500, 2**19


class Transfer:
    def __init__(self, worker: Worker, batch: ProviderBatch, provider: Provider) -> None:
        self._worker, self._store = worker, worker.store
        self._batch, self._provider = batch, provider
        self._usage = find_route("POST", batch.endpoint).api.usage

    async def content(self) -> Content:
        """Its lines are read twice, so that the upload has a length and needs no file."""
        lines = size = 0
        async for count, chunk in self._pages():
            lines, size = lines + count, size + len(chunk)
        return Content(lines, size, lambda: (chunk async for _, chunk in self._pages()))

    async def _pages(self) -> AsyncIterator[tuple[int, bytes]]:
        after, memory = 0, self._worker.memory()
        while True:
            memory.release()
            ids, size = await self._store.read(provider_batches.next_page, self._batch.id, after)
            if not ids:
                return
            await take_room(memory, 3 * size)
            page, after = await self._store.read(provider_batches.lines_among, ids), ids[-1]
            yield len(page), await in_thread_if_long(size, self._render, page)

    def _render(self, page: list[Line]) -> bytes:
        return b"".join(map(self._provider.render, page))

    async def collect(self) -> None:
        """Even a batch that was cancelled or has expired may hold results that are paid for."""
        for path in self._provider.result_paths():
            async with aclosing(self._provider.download(path)) as chunks:
                await self._collect_from(chunks)

    async def _collect_from(self, chunks: AsyncIterator[bytes]) -> None:
        splitter, memory = Splitter(self._worker.max_item_bytes), self._worker.memory()
        group: list[Outcome] = []
        size = 0
        async for chunk in chunks:
            await take_room(memory, 2 * len(chunk))
            found = await in_thread_if_long(splitter.held_bytes, self._read, splitter, chunk)
            group += found
            size += sum(len(each.body) for each in found)
            if not chunk or len(group) >= _GROUP_LINES or size >= _GROUP_BYTES:
                await self._finish(group)
                group, size = [], 0
            memory.resize(2 * (size + splitter.held_bytes))
        memory.release()

    def _read(self, splitter: Splitter, chunk: bytes) -> list[Outcome]:
        lines = filter(None, splitter.feed(chunk))
        found = list(filter(None, map(self._provider.read_result, lines)))
        for outcome in found:
            if is_success(outcome.status):
                outcome.usage = read_usage(self._usage.counts_in(outcome.body))
        return found

    async def _finish(self, group: list[Outcome]) -> None:
        finished = await self._store.write(outcomes.finish, group)
        self._worker.count(finished.counts)
        for tenant, usages in finished.usages.items():
            for input_tokens, output_tokens, cached_tokens, *_ in usages:
                counts = input_tokens, cached_tokens, output_tokens
                self._worker.recorder.used(UsageRecord(tenant, self._batch.model, *counts, False))
