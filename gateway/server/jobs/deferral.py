"""Deferring an ordinary request, and keeping its connection alive while it waits."""

import asyncio

from aiohttp import web

from gateway.apis.models import read_fields
from gateway.jobs.engine import Engine
from gateway.jobs.streams import asks_for_stream
from gateway.jobs.templates import template_for
from gateway.jobs.worker import STORE_ERRORS
from gateway.pipeline.request import Request
from gateway.pipeline.response import Response
from gateway.server.bodies import Body
from gateway.server.job_heads import Deferral, JobsHead

PROCESSING_S = 5
_READ_FIELDS = ("stream", "stream_format", "background")


async def answer(
    engine: Engine, http: web.BaseRequest, request: Request, head: JobsHead, body: Body
) -> Response | None:
    """None if it is to go live after all. Raises GatewayError."""
    if not await _can_wait(engine, request, head):
        return None
    # Where the operator chose to defer, a store that is away or full must not fail the caller.
    may_go_live = head.deferral is Deferral.CONFIGURED
    if may_go_live and engine.problem:
        return None

    def on_stored() -> None:
        request.drop_body(estimate=False)
        body.close()

    template = template_for(head, head.path, head.mode if head.mode != "deferred" else "")
    processing = _Processing(http)
    try:
        return await engine.deferred.answer(request, head.owner, template, on_stored)
    except STORE_ERRORS:
        if may_go_live:
            return None
        raise
    finally:
        processing.stop()


async def _can_wait(engine: Engine, request: Request, head: JobsHead) -> bool:
    # The pipeline knows whether such a refusal applies to the upstream that it picks.
    if head.held_key_refusal or not 0 < len(request.body) <= engine.worker.max_line_bytes:
        return False
    await request.take_turn()
    fields = read_fields(request.body, _READ_FIELDS)
    if fields is None or asks_for_stream(head.route.api, fields) or fields.get("background"):
        return False
    return request.body.isascii() or _is_utf8(request.body)


def _is_utf8(body: bytes) -> bool:
    """One that is not would fail a provider's whole batch."""
    try:
        body.decode()
    except UnicodeDecodeError:
        return False
    return True


class _Processing:
    """Resets a client's read timeout. Unlike a 200 with padding, it leaves the status open."""

    def __init__(self, http: web.BaseRequest) -> None:
        self._http = http
        self._timer: asyncio.TimerHandle | None = None
        # Only these SDKs are known to cope. `requests` takes a 102 for the final response.
        if http.headers.get("X-Stainless-Lang") == "python" and http.version >= (1, 1):
            self._schedule()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(PROCESSING_S, self._send)

    def _send(self) -> None:
        transport = self._http.transport
        if transport and not transport.is_closing():
            if not transport.get_write_buffer_size():
                transport.write(b"HTTP/1.1 102 Processing\r\n\r\n")
            self._schedule()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
