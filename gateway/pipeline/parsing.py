"""Parsing as much of a request's body as is needed, and as the budget and the event loop allow."""

import sys

from gateway.apis.models import model_in_doubtful_body, read_fields
from gateway.batching import density
from gateway.batching.base import parse_body
from gateway.batching.items import parse_list_body
from gateway.batching.lists import ListBatcher
from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import LONG_PASS_BYTES, NO_ROOM, REQUEST, Claim
from gateway.pipeline.request import Request

# What is parsed from a body up to this size is part of every request's overhead.
TINY_BODY_BYTES = 2**10
SMALL_BODY_BYTES = 2**14
# Only a list gains from being read beyond this size: it can be split.
_MAX_MERGED_BODY_BYTES = 2**22


async def parse(request: Request, *, needs_model: bool) -> None:
    """Sets `fields`. If the body is to be forwarded unparsed, sets its model and its estimate.

    Raises GatewayError.
    """
    body, api = request.body, request.head.route.api
    claim = request.parsed = request.claim.another() if request.claim else None
    if len(body) <= SMALL_BODY_BYTES:
        request.fields = parse_body(body)
        if claim:
            # The second copy is in the merged call, or packed for Redis.
            claim.add(density.parsed_bytes(body) + len(body))
        return
    if (api.native or api.composite) and not request.head.batching.direct:
        await _parse_large(request, claim)
    if request.fields is None:
        if claim:
            claim.release()
        await _take_turn(request)
        fields = read_fields(body, ("model", *(path[0] for path in api.output_limits)))
        await _take_turn(request)
        if fields is None and needs_model:
            request.model = model_in_doubtful_body(body)
            await _take_turn(request)
        request.forward_unparsed(fields)
    await _take_turn(request)


async def _parse_large(request: Request, claim: Claim | None) -> None:
    body, batcher = request.body, request.head.route.api.native
    is_list = isinstance(batcher, ListBatcher)
    if is_list:
        await _take_turn(request)
        values = density.count_strings(body)
    else:
        values = density.count_values(body) if len(body) <= _MAX_MERGED_BODY_BYTES else sys.maxsize
    if values > density.MAX_VALUES:
        return
    await _take_turn(request)
    copy_bytes = min(len(body), _MAX_MERGED_BODY_BYTES)
    most = density.text_bytes(body) + values * density.VALUE_BYTES + copy_bytes
    if claim and request.claim:
        if request.claim.size + most > REQUEST.tenant * claim.budget.max_bytes:
            return
        if not await claim.wait(most, REQUEST, request.queue_timeout_ms):
            raise GatewayError(Code.queue_full, NO_ROOM)
    await _take_turn(request)
    if not isinstance(batcher, ListBatcher):
        request.fields = parse_body(body)
    elif parsed := parse_list_body(body, batcher.field):
        request.fields, size = parsed
        if claim:
            claim.resize(size + copy_bytes)


async def _take_turn(request: Request) -> None:
    if request.claim and len(request.body) > LONG_PASS_BYTES:
        await request.claim.budget.take_turn()
