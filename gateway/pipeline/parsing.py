"""Parsing as much of a request's body as is needed, and as the budget and the event loop allow."""

import sys

from gateway.apis.models import model_in_doubtful_body, read_fields
from gateway.batching import density
from gateway.batching.base import Batcher, Json, parse_body
from gateway.batching.details import NOT_JSON, TOO_LARGE, Unbatchable
from gateway.batching.items import parse_list_body
from gateway.batching.lists import ListBatcher
from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import LIGHT_TENANT, LONG_PASS_BYTES, NO_ROOM, PARSING, Claim
from gateway.pipeline.request import Request

# What is parsed from a body up to this size is part of every request's overhead.
TINY_BODY_BYTES = 2**10
_SMALL_BODY_BYTES = 2**14
# Only a list gains from being read beyond this size: it can be split.
_MAX_MERGED_BODY_BYTES = 2**22


async def parse(request: Request, *, needs_model: bool) -> None:
    """Reads a list whole, since any upstream merges those, and the essentials of anything else.

    Raises GatewayError.
    """
    body, api = request.body, request.head.route.api
    is_list = isinstance(api.native, ListBatcher) and not request.head.batching.direct
    if is_list:
        try:
            await parse_whole(request, api.native)
            return
        except Unbatchable as refusal:
            request.unparsable = refusal.detail
    await request.take_turn()
    fields = read_fields(body, api.essential_names)
    if fields is None and needs_model:
        await request.take_turn()
        request.model = model_in_doubtful_body(body)
    keep_essentials(request, fields)
    if len(body) > LONG_PASS_BYTES:
        # Now, because nothing that may want it later can wait for a turn.
        await request.take_turn()
        request.estimate()


def keep_essentials(request: Request, fields: Json | None) -> None:
    """For a body that is forwarded as it is: only its model and its output limit are needed."""
    request.fields, request.unparsed = fields and request.head.route.api.essentials(fields), True
    if request.parsed:
        request.parsed.release()


async def parse_whole(request: Request, batcher: Batcher | None) -> None:
    """Raises Unbatchable if the body is not JSON or would cost too much, or else GatewayError."""
    body, list_field = request.body, ""
    if isinstance(batcher, ListBatcher) and batcher.has_plain_items:
        list_field = batcher.field if len(body) > _SMALL_BODY_BYTES else ""
    await request.take_turn()
    if list_field:
        values = density.count_strings(body)
    else:
        values = density.count_values(body) if len(body) <= _MAX_MERGED_BODY_BYTES else sys.maxsize
    if values > density.MAX_VALUES:
        raise Unbatchable(*TOO_LARGE)
    await request.take_turn()
    # This copy is in the merged call, or packed for Redis.
    copy_bytes = min(len(body), _MAX_MERGED_BODY_BYTES)
    size = density.text_bytes(body) + values * density.VALUE_BYTES
    claim = request.parsed = request.claim.another() if request.claim else None
    if claim and not await _take_room(request, claim, size + copy_bytes):
        raise Unbatchable(*TOO_LARGE)
    await request.take_turn()
    fields = None
    try:
        fields, size = parse_list_body(body, list_field) if list_field else (parse_body(body), size)
    finally:
        if claim:
            claim.resize(0 if fields is None else size + copy_bytes)
    if fields is None:
        raise Unbatchable(*NOT_JSON)
    request.fields, request.unparsed = fields, False
    await request.take_turn()


async def _take_room(request: Request, claim: Claim, size: int) -> bool:
    """False if there may never be room. Raises GatewayError if there is none in time."""
    if claim.take(size, PARSING) or claim.take(size, LIGHT_TENANT):
        return True
    # The bodies that wait here free nothing, so this one must fit beside all of them.
    waiting = Claim(claim.budget.waiting_to_parse, claim.tenant)
    waiting.add(request.claim.size if request.claim else 0)
    try:
        if not waiting.fits(size, PARSING):
            return False
        if not await claim.wait(size, PARSING, request.queue_timeout_ms):
            raise GatewayError(Code.queue_full, NO_ROOM)
        return True
    finally:
        waiting.release()
