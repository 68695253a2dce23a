"""Answering a list request from parts: items that are cached, and calls that each take a piece."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from gateway.batching.base import BatchInput, SplitError
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.usage import add_usage, zero_usage
from gateway.pipeline.cache import Cache, entry_name
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.groups import MergeableGroup
from gateway.pipeline.request import Request, Response
from gateway.upstream.client import MAX_REPLY_BYTES
from gateway.upstream.headers import Header, for_rebuilt_body, inflate

_PIECES_AT_ONCE = 4
# A reply that is put together here is held whole, several times over.
_MOST_ASSEMBLED_BYTES = MAX_REPLY_BYTES
_MOST_CACHED_REPLY_BYTES = 16 * 2**20
_JSON: list[Header] = [("Content-Type", "application/json")]


def is_over_cap(
    outlet: Dispatcher, family: MergeableGroup, job: BatchInput, body_bytes: int
) -> bool:
    """Whether the upstream would refuse this list for its size."""
    items, profile, lesson = len(job.items), outlet.profile, family.lesson
    # Before any reply has been seen, the estimate can be several times too high.
    if items == 1 or (items * lesson.row_bytes or job.reply_bytes // 4) > _MOST_ASSEMBLED_BYTES:
        return False
    # The estimate for text errs high by a quarter.
    tokens = job.tokens if job.variant == "tokens" else job.tokens * 3 // 4
    return (
        items > (profile.max_items or items)
        # An upstream that takes no list at all would not take the pieces either.
        or 1 < (lesson.max_items or 0) < items
        or body_bytes > (profile.max_bytes or body_bytes)
        or tokens > (profile.max_tokens or tokens)
    )


class ListRequest:
    def __init__(
        self,
        outlet: Dispatcher,
        request: Request,
        family: MergeableGroup,
        form: ListBatcher,
        job: BatchInput,
    ) -> None:
        self._outlet, self._request, self._family = outlet, request, family
        self._form, self._job = form, job

    async def answer(self, cache: Cache | None) -> Response:
        job, secret = self._job, self._family.secret
        if cache is None or job.reply_bytes > _MOST_CACHED_REPLY_BYTES:
            return (await self._fetch(self._request, job))[0]
        names = [entry_name(secret, self._request.terms.flow.tenant, item) for item in job.items]
        hits = await cache.get(secret, names)
        self._outlet.recorder.looked_up(hits, job.items)
        missing = [at for at, hit in enumerate(hits) if hit is None]
        rows = [hit and hit[1] for hit in hits]
        try:
            if not missing:
                head, _, counts = hits[0]
                body = self._form.write(head, rows, counts)
                return Response(200, _JSON, body, mode="cache", reason="cached", input_tokens=0)
            whole = len(missing) == len(hits)
            asked = (replace(self._request, buffered=True), job) if whole else self._piece(missing)
            reply, sheet = await self._fetch(*asked)
            if sheet:
                entries = [(sheet.head, row, zero_usage(sheet.counts)) for row in sheet.rows]
                cache.put(secret, [names[at] for at in missing], entries)
            if whole or reply.status != 200:
                return reply
            if sheet:
                for at, row in zip(missing, sheet.rows, strict=True):
                    rows[at] = row
                return self._rebuilt(reply, sheet, rows)
        except SplitError:
            pass
        return await self._outlet.merge(self._request, self._family, job)

    def _piece(self, places: Sequence[int]) -> tuple[Request, BatchInput]:
        job = self._job
        items, sizes = [job.items[at] for at in places], [job.sizes[at] for at in places]
        reply_bytes = job.reply_bytes * len(items) // len(job.items)
        part = replace(job, items=items, sizes=sizes, tokens=sum(sizes), reply_bytes=reply_bytes)
        return self._request.with_body(self._form.body_for(job.shared, items)), part

    def _rebuilt(self, reply: Response, sheet: ListResponse, rows: Sequence[Any]) -> Response:
        reply.body = self._form.write(sheet.head, rows, sheet.counts)
        reply.headers = for_rebuilt_body(reply.headers)
        return reply

    async def _fetch(
        self, request: Request, job: BatchInput
    ) -> tuple[Response, ListResponse | None]:
        """The reply, and its rows if it is a good one that can be read."""
        if is_over_cap(self._outlet, self._family, job, len(request.plain)):
            return await ListRequest(self._outlet, request, self._family, self._form, job)._cut_up()
        return await self._fetch_whole(request, job)

    async def _fetch_whole(
        self, request: Request, job: BatchInput
    ) -> tuple[Response, ListResponse | None]:
        reply = await self._outlet.merge(request, self._family, job)
        if reply.status != 200 or not request.buffered:
            return reply, None
        plain = inflate(reply.body, reply.header("content-encoding"), MAX_REPLY_BYTES)
        try:
            return reply, self._form.read(plain or b"", len(job.items))
        except SplitError:
            return reply, None

    def _cuts(self) -> list[range]:
        rules, cuts, start, tokens = self._family.rules, [], 0, 0
        for at, size in enumerate(self._job.sizes):
            if at > start and (at - start == rules.max_items or tokens + size > rules.max_tokens):
                cuts.append(range(start, at))
                start, tokens = at, 0
            tokens += size
        return [*cuts, range(start, len(self._job.sizes))]

    async def _cut_up(self) -> tuple[Response, ListResponse | None]:
        """All or nothing: the first piece that fails answers for the whole."""
        cuts, replies, sheets = self._cuts(), [], []
        at_once, held_bytes = min(_PIECES_AT_ONCE, self._request.terms.max_queued), 0
        for first in range(0, len(cuts), at_once):
            pieces = [self._fetch_whole(*self._piece(cut)) for cut in cuts[first : first + at_once]]
            for result in await asyncio.gather(*pieces, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                reply, sheet = result
                if reply.status != 200:
                    return reply, None
                held_bytes += len(reply.body)
                if sheet is None or held_bytes > _MOST_ASSEMBLED_BYTES:
                    return await self._fetch_whole(self._request, self._job)
                reply.body = b""
                replies.append(reply)
                sheets.append(sheet)
        counts = reduce(add_usage, (sheet.counts for sheet in sheets))
        whole = ListResponse(
            sheets[0].head, [row for sheet in sheets for row in sheet.rows], counts
        )
        reply = self._rebuilt(replies[0], whole, whole.rows)
        reply.headers = [self._summed(header, replies) for header in reply.headers]
        reply.reason = "cut"
        reply.input_tokens, reply.output_tokens = self._form.tokens_in(counts)
        return reply, whole

    def _summed(self, header: Header, replies: Sequence[Response]) -> Header:
        name = header[0].lower()
        counts = (
            [reply.header(name) for reply in replies]
            if name in self._form.counted_headers
            else [""]
        )
        return (name, str(sum(map(int, counts)))) if all(map(str.isdecimal, counts)) else header
