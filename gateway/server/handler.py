"""The proxy's one handler: identify, read, submit, respond, record."""

import asyncio
import os
import re
from functools import partial

import structlog
from aiohttp import web

from gateway.apis.registry import find_route
from gateway.clock import now_ms
from gateway.config.file import Config
from gateway.config.settings import MB, Settings
from gateway.errors import Code, GatewayError
from gateway.jobs.engine import Engine
from gateway.pipeline.budget import Claim, ClientWatch
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Response
from gateway.pipeline.submit import Pipeline
from gateway.server import respond, websocket
from gateway.server.bodies import Body, is_upload
from gateway.server.connection import WRITE_AHEAD_BYTES, connection_of
from gateway.server.heads import Heads, Identity, checked_name
from gateway.server.job_heads import JobsHead
from gateway.server.jobs.routes import JobRoutes
from gateway.server.sessions import Position, Sessions
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.records import CLIENT_CLOSED, RequestRecord
from gateway.telemetry.traces import RequestSpan

log = structlog.get_logger()

_SANE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_NO_RESPONSE = Response(CLIENT_CLOSED)


class _Exchange:
    """What one request has acquired so far, to be released however it ends."""

    __slots__ = ("began_ms", "body", "http", "position", "request", "response", "span")

    def __init__(self, http: web.BaseRequest) -> None:
        self.http, self.began_ms, self.response = http, now_ms(), _NO_RESPONSE
        self.span: RequestSpan | None = None
        self.request: Request | None = None
        self.body: Body | None = None
        self.position: Position | None = None

    def close(self) -> None:
        if self.response.stream:
            self.response.stream.close()
            self.response.stream = None
        if self.body:
            self.body.close()
        if self.position:
            self.position.leave()

    def record(self) -> RequestRecord:
        response, tenant = self.response, self.request and self.request.head.tenant
        return RequestRecord(
            self.request.upstream if self.request else "none",
            tenant.name if tenant else "",
            tenant.priority if tenant else 0,
            response.status,
            response.error.code.name if response.error else "",
            *(response.mode, response.reason or "", response.batch_id, response.batch_size),
            *(response.queue_ms, now_ms() - self.began_ms),
        )


class Handler:
    def __init__(
        self, settings: Settings, pipeline: Pipeline, recorder: Recorder, jobs: Engine | None
    ) -> None:
        self._settings, self._pipeline, self._recorder = settings, pipeline, recorder
        self._max_body_bytes = int(settings.max_body_mb * MB)
        self._sessions = Sessions()
        self._jobs = JobRoutes(jobs) if jobs else None
        self.draining = False
        # Requests being handled, and how many there have been.
        self.open = self.begun = 0

    def configure(self, config: Config) -> None:
        """Before the first request, and whenever the config file has changed."""
        self._heads = Heads(self._settings, config)

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        self.open += 1
        self.begun += 1
        exchange, recorder = _Exchange(http), self._recorder
        if recorder.tracer:
            route = find_route(http.method, http.rel_url.raw_path).api.path
            exchange.span = recorder.tracer.request(http.method, route, http.headers)
        try:
            try:
                outcome = await self._answer(exchange)
            except GatewayError as error:
                outcome = Response.of(error)
            except web.HTTPException:
                raise
            except Exception:
                log.exception("request_failed", request_id=_request_id(http))
                outcome = Response.of(GatewayError(Code.internal_error))
            if not isinstance(outcome, Response):
                return outcome
            exchange.response = outcome
            transport = http.transport
            if (
                outcome.stream
                or exchange.position
                or len(outcome.body) > WRITE_AHEAD_BYTES
                or (transport and transport.get_write_buffer_size())
            ):
                return await self._respond_here(exchange, outcome)
            return respond.for_aiohttp(http, outcome, is_last=self._is_last(http))
        except asyncio.CancelledError:
            if exchange.response is _NO_RESPONSE and (refusal := connection_of(http).refusal):
                exchange.response = Response.of(refusal)
            raise
        finally:
            exchange.close()
            self.open -= 1
            record, span = exchange.record(), exchange.span
            recorder.request_ended(record)
            if recorder.debug or (span and span.sampled):
                recorder.describe(record, _request_id(http), span)

    async def _answer(self, exchange: _Exchange) -> Response | web.StreamResponse:
        http, pipeline = exchange.http, self._pipeline
        is_upgrade = websocket.is_upgrade(http)
        head, noise, heads = self._identify(http, is_upgrade=is_upgrade)
        request = exchange.request = Request(head, noise=noise)
        request.traceparent = exchange.span.traceparent if exchange.span else ""
        claim = request.claim = Claim(pipeline.budget, head.tenant.name)
        body = exchange.body = Body(http, request, claim, pipeline, self._max_body_bytes)
        if is_upgrade:
            await body.admit(0)
            exchange.response = Response(101, mode=Mode.TUNNEL)
            return await websocket.tunnel(http, request, claim, pipeline, self._max_body_bytes)
        if session := http.headers.get("X-Batchgate-Session"):
            request.session = checked_name("Session", session)
            exchange.position = self._sessions.join(head.tenant, session)
            request.ordered = not exchange.position.is_first
        needs_model = pipeline.router.needs_model
        if is_upload(http, head.route.api, needs_model=needs_model) and not (
            isinstance(head, JobsHead) and head.creates_batch
        ):
            await body.stream(needs_model=needs_model)
        else:
            await body.read()
        if heads is not self._heads:
            # The config changed meanwhile, and the tenant's policy may have changed with it.
            request.head = self._identify(http, is_upgrade=False).head
        if self._jobs:
            return await self._jobs.answer(http, request, body)
        return await pipeline.submit(request)

    def _identify(self, http: web.BaseRequest, *, is_upgrade: bool) -> Identity:
        connection = connection_of(http)
        identity = connection.identity
        # A preflight is known partly by its empty body, which a repeated head does not show.
        if not (identity and identity.source is self._heads and http.method == "POST"):
            identity = connection.identity = self._heads.identify(http, is_upgrade=is_upgrade)
        return identity

    async def _respond_here(self, exchange: _Exchange, response: Response) -> web.StreamResponse:
        """For a response that must be written before the request releases what it holds."""
        http, request, pipeline = exchange.http, exchange.request, self._pipeline
        claim = (request and request.claim) or Claim(pipeline.budget, "")
        claim.add(len(response.body))
        watch = ClientWatch(claim, self._settings.upstream_timeout_s, is_sender=False)
        if exchange.body and request:
            if response.stream:
                watch.blocks_slot = partial(pipeline.blocks_slot, request)
            request.drop_body(estimate=bool(response.stream))
            exchange.body.free()
        # Holding a refusal back would defeat the bound that it keeps.
        if exchange.position and response.code is not Code.queue_full:
            try:
                await exchange.position.wait(response, claim)
            except GatewayError as error:
                if response.stream:
                    response.stream.close()
                response = exchange.response = Response.of(error)
        outgoing = respond.to_http(http, response, is_last=self._is_last(http))
        try:
            await respond.write(http, outgoing, response, watch)
        except ConnectionError:
            respond.break_off(http)
        finally:
            response.body = b""
        return outgoing

    def _is_last(self, http: web.BaseRequest) -> bool:
        # What is left of an unread body would be taken for the next request, or the reverse.
        return self.draining or not http.content.is_eof()


def _request_id(http: web.BaseRequest) -> str:
    """The caller's own, if it is sane. Otherwise one is made, the first time it is needed."""
    sent = http.headers.get("X-Request-Id", "")
    if _SANE_ID.fullmatch(sent):
        return sent
    generated: str = vars(http).setdefault("batchgate_id", os.urandom(8).hex())
    return generated
