"""Answering a list request from parts: items that are cached, and calls that each take a piece."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway.batching.base import BatchInput, SplitError
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.usage import zero_usage
from gateway.clock import now_ms
from gateway.config.profiles import Profile
from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import NO_ROOM, OPTIONAL, PARSING, REQUEST, RESPONSE
from gateway.pipeline.cache import Cache, entry_name
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.groups import MAX_MERGED_REPLY_BYTES, MergeableGroup, oversized_group
from gateway.pipeline.latency_targets import LatencyTargets
from gateway.pipeline.list_assembly import Assembly
from gateway.pipeline.pieces import Pieces, is_worth_cutting
from gateway.pipeline.reading import SMALL_RESPONSE_BYTES
from gateway.pipeline.request import Request
from gateway.pipeline.response import MAX_HELD_BYTES, Reason, Response
from gateway.upstream.headers import Header, for_rebuilt_body

_PIECES_AT_ONCE = 4
# A larger response is written a row at a time, and not put together first.
_MAX_JOINED_BYTES = 2**22
_MAX_CACHED_REPLY_BYTES = 16 * 2**20

# A response, and its rows if it is a good one that can be read.
_Fetched = tuple[Response, ListResponse | None]


def is_over_cap(
    profile: Profile, group: MergeableGroup, batchable: BatchInput, body_bytes: int
) -> bool:
    """Whether the upstream would refuse this list for its size."""
    items = len(batchable.items)
    if items == 1:
        return False
    return (
        items > (profile.max_items or items)
        # An upstream that takes no list at all would not take the pieces either.
        or 1 < (group.size_limit.items or 0) < items
        or body_bytes > (profile.max_bytes or body_bytes)
        or batchable.tokens > (profile.max_tokens or batchable.tokens)
    )


class ListRequest:
    def __init__(
        self,
        dispatcher: Dispatcher,
        targets: LatencyTargets,
        group: MergeableGroup,
        batcher: ListBatcher,
    ) -> None:
        self._targets = targets
        self._dispatcher, self._group, self._batcher = dispatcher, group, batcher
        # Only its first part counts as a request against its tenant's quota.
        self._rpm_charged = False

    async def answer(
        self, request: Request, batchable: BatchInput, cache: Cache | None
    ) -> Response:
        seen_bytes = self._group.learned.row_bytes * len(batchable.items)
        if cache is None or (seen_bytes or 2 * batchable.reply_bytes) > _MAX_CACHED_REPLY_BYTES:
            return (await self._fetch(request, batchable))[0]
        # What is read from the cache, or is to go into it, is held whole.
        room, size = request.claim and request.claim.another(), seen_bytes or batchable.reply_bytes
        if room and size > SMALL_RESPONSE_BYTES and not room.take(size, REQUEST):
            return (await self._fetch(request, batchable))[0]
        try:
            if response := await self._answer_with(cache, request, batchable):
                return response
        except SplitError:
            pass
        return (await self._fetch_whole(request, batchable))[0]

    async def _answer_with(
        self, cache: Cache, request: Request, batchable: BatchInput
    ) -> Response | None:
        """Sends only the items that are not cached. None if the two parts cannot be joined."""
        secret, items = self._group.secret, batchable.items
        if batchable.ignored:
            # The batch key leaves these fields out, but a cache key keeps them.
            if not (digest := self._group.target.digest(secret.hex(), batchable.ignored)):
                return None
            secret = digest.secret
        names = [entry_name(secret, request.flow.tenant, item) for item in items]
        hits = await cache.get(secret, names, batchable.sizes)
        missing = [at for at, hit in enumerate(hits) if hit is None]
        rows = [hit and hit[1] for hit in hits]
        if not missing:
            head, _, counts = hits[0]
            return Response.cached(self._batcher.reply_for(batchable, head, rows, counts))
        whole = len(missing) == len(hits)
        asked = (
            (replace(request, buffered=True), batchable)
            if whole
            else self._piece(request, batchable, missing)
        )
        response, listed = await self._fetch(*asked)
        if listed:
            entries = [(listed.head, row, zero_usage(listed.counts)) for row in listed.rows]
            cache.put(secret, [names[at] for at in missing], entries)
        if whole or response.status != 200:
            return response
        if listed is None:
            return None
        for at, row in zip(missing, listed.rows, strict=True):
            rows[at] = row
        return self._rebuilt(response, listed, rows)

    def _piece(
        self, request: Request, batchable: BatchInput, places: Sequence[int]
    ) -> tuple[Request, BatchInput]:
        items, sizes = (
            [batchable.items[at] for at in places],
            [batchable.sizes[at] for at in places],
        )
        reply_bytes = batchable.reply_bytes * len(items) // len(batchable.items)
        piece = replace(
            batchable, items=items, sizes=sizes, tokens=sum(sizes), reply_bytes=reply_bytes
        )
        fields = batchable.shared | (batchable.ignored or {})
        return request.with_body(self._batcher.body_for(fields, items)), piece

    def _rebuilt(self, response: Response, listed: ListResponse, rows: Sequence[Any]) -> Response:
        response.body = self._batcher.write(listed.head, rows, listed.counts)
        response.headers = for_rebuilt_body(response.headers)
        return response

    async def _fetch(self, request: Request, batchable: BatchInput) -> _Fetched:
        profile, group = self._dispatcher.sender.profile, self._group
        if self._targets.may_cut(group, batchable, now_ms()):
            await self._targets.known()

        def wanted_tokens() -> float:
            return self._targets.piece_tokens(group, batchable, now_ms())

        items = len(batchable.items)
        if is_over_cap(profile, group, batchable, len(request.body)):
            max_items, max_tokens = group.rules.max_items, group.rules.max_tokens
        elif is_worth_cutting(items, batchable.tokens, wanted_tokens()):
            row_bytes = group.learned.row_bytes or batchable.reply_bytes // items
            max_items = max(1, MAX_MERGED_REPLY_BYTES // max(1, row_bytes))
            max_tokens = batchable.tokens
        else:
            return await self._fetch_whole(request, batchable)
        pieces = Pieces(batchable.sizes, max_items, max_tokens, wanted_tokens)
        return await self._fetch_in_pieces(request, batchable, pieces)

    async def _fetch_whole(
        self, request: Request, batchable: BatchInput, *, alone: bool = False
    ) -> _Fetched:
        request.rpm_charged, self._rpm_charged = self._rpm_charged, True
        group = oversized_group(self._group) if alone else self._group
        response = await self._dispatcher.batch(request, group, batchable)
        if response.status != 200 or not request.buffered:
            return response, None
        try:
            return response, self._batcher.read(response.decoded() or b"", len(batchable.items))
        except SplitError:
            return response, None

    async def _fetch_in_pieces(
        self, request: Request, batchable: BatchInput, pieces: Pieces
    ) -> _Fetched:
        """The first piece that fails answers for the whole, while the rest can be held."""
        responses = []
        claim = request.claim.another() if request.claim else None
        assembly = Assembly(self._batcher, claim)
        while pieces:
            for response, listed in await self._fetch_next(request, batchable, pieces):
                if response.status != 200:
                    return response, None
                if listed is None:
                    return await self._fetch_whole(request, batchable)
                assembly.add(listed, len(response.body))
                response.body = b""
                responses.append(response)
            if claim and not request.buffered and pieces:
                # It must not wait for room while it holds rows that it could write.
                is_large = claim.size > _MAX_JOINED_BYTES
                needed = self._expected_bytes(batchable, pieces.peek())
                if not claim.fits(needed, OPTIONAL if is_large else RESPONSE):
                    break
        response, whole = responses[0], None
        response.reason, response.headers = Reason.CUT, for_rebuilt_body(response.headers)
        if pieces:
            counted = self._batcher.counted_headers
            response.headers = [each for each in response.headers if each[0].lower() not in counted]
            assembly.fetch_more = partial(self._fetch_more, request, batchable, pieces)
        else:
            response.headers = [self._summed(header, responses) for header in response.headers]
        if pieces or (claim and claim.size > _MAX_JOINED_BYTES and not request.buffered):
            response.stream = assembly
        else:
            whole = assembly.whole()
            response.body = self._batcher.write(whole.head, whole.rows, whole.counts)
        return response, whole

    def _expected_bytes(self, batchable: BatchInput, places: range) -> int:
        # Before any response has been seen, the estimate can be several times too low.
        guess = 3 * batchable.reply_bytes // len(batchable.items)
        return min(len(places) * (self._group.learned.row_bytes or guess), MAX_HELD_BYTES)

    async def _fetch_next(
        self, request: Request, batchable: BatchInput, pieces: Pieces
    ) -> list[_Fetched]:
        """Takes one piece from `pieces`, and more if there is room. Raises GatewayError."""
        # Urgent requests get in between pieces that go alone, and one after another.
        alone = pieces.is_for_target
        at_once = 1 if alone else min(_PIECES_AT_ONCE, request.head.tenant.max_queued)
        # The other pieces skip the tenant's `rpm`, so they must not go before the first has.
        at_once = 1 if request.flow.request_ms and not self._rpm_charged else at_once
        now, room = [pieces.take()], request.claim.another() if request.claim else None
        try:
            if room:
                # No more than parsed lists leave free, or they could all wait for each other.
                share = int((RESPONSE.total - PARSING.total) * room.budget.max_bytes)
                needed = min(self._expected_bytes(batchable, now[0]), share)
                if not await room.wait(needed, RESPONSE, request.queue_timeout_ms):
                    raise GatewayError(Code.queue_full, NO_ROOM)
            while pieces and len(now) < at_once:
                if room and not room.take(self._expected_bytes(batchable, pieces.peek()), REQUEST):
                    break
                now.append(pieces.take())
            calls = [
                self._fetch_whole(*self._piece(request, batchable, each), alone=alone)
                for each in now
            ]
            fetched = []
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                fetched.append(outcome)
            return fetched
        finally:
            if room:
                room.release()

    async def _fetch_more(
        self, request: Request, batchable: BatchInput, pieces: Pieces, assembly: Assembly
    ) -> None:
        """For a response that has begun, which a failure can only break off."""
        for response, listed in (
            await self._fetch_next(request, batchable, pieces) if pieces else ()
        ):
            if listed is None:
                raise response.error or GatewayError(Code.upstream_error)
            assembly.add(listed, len(response.body))
            response.body = b""

    def _summed(self, header: Header, responses: Sequence[Response]) -> Header:
        name = header[0].lower()
        if name not in self._batcher.counted_headers:
            return header
        counts = [response.header(name) for response in responses]
        return (name, str(sum(map(int, counts)))) if all(map(str.isdecimal, counts)) else header
