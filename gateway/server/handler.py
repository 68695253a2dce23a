"""The proxy's one handler: identify, read, route, wait, respond."""

import asyncio

import structlog
from aiohttp import web

from gateway.batching.base import Json, parse_body
from gateway.clock import now_ms
from gateway.config.file import DEFAULT, Config
from gateway.config.settings import MB, Settings
from gateway.errors import Code, GatewayError
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.direct import pass_through
from gateway.pipeline.planner import Planner
from gateway.pipeline.request import Request, Response
from gateway.pipeline.routing import Router
from gateway.server import respond, websocket
from gateway.server.bodies import Body
from gateway.server.callers import Caller, Callers, checked_name
from gateway.server.sessions import Place, Sessions
from gateway.telemetry.recorder import Recorder, request_id
from gateway.telemetry.traces import RequestSpan
from gateway.upstream.headers import Header

log = structlog.get_logger()


class Exchange:
    """What one request holds, to be let go of however it ends."""

    __slots__ = ("began_ms", "body", "caller", "place", "reply", "service", "span", "upstream")

    def __init__(self, span: RequestSpan | None) -> None:
        self.began_ms, self.span, self.upstream = now_ms(), span, "none"
        self.caller: Caller | None = None
        self.body: Body | None = None
        self.place: Place | None = None
        self.service: Planner | None = None
        self.reply: Response | None = None

    def use(self, service: Planner | None) -> None:
        if self.service:
            self.service.open -= 1
            if not (self.reply and self.reply.mode == "cache"):
                self.service.used_ms = now_ms()
        self.service = service
        if service:
            service.open += 1
            self.upstream = service.outlet.upstream.name

    def close(self) -> None:
        if self.reply and self.reply.stream:
            self.reply.stream.close()
            self.reply.stream = None
        if self.body:
            self.body.free()
        if self.place:
            self.place.leave()
        self.use(None)


class Handler:
    def __init__(self, settings: Settings, room: AdmissionControl, recorder: Recorder) -> None:
        self._settings, self._room, self._recorder = settings, room, recorder
        self._most_bytes = int(settings.max_body_mb * MB)
        self._sessions = Sessions()
        self.draining = False
        # Requests being handled, and how many there have been.
        self.open = self.begun = 0

    def configure(self, config: Config, services: dict[str, Planner]) -> None:
        """Before the first request, and whenever the config file has changed."""
        self._callers, self._router = Callers(self._settings, config), Router(config, services)

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        self.open += 1
        self.begun += 1
        tracer = self._recorder.tracer
        exchange = Exchange(tracer.request(http) if tracer else None)
        try:
            try:
                outcome = await self._answer(http, exchange)
            except GatewayError as error:
                outcome = Response.of(error)
            except web.HTTPException:
                raise
            except Exception:
                log.exception("request_failed", request_id=request_id(http))
                outcome = Response.of(GatewayError(Code.internal_error))
            if not isinstance(outcome, Response):
                return outcome
            exchange.reply = outcome
            if outcome.stream or exchange.place:
                return await self._respond_here(http, exchange, outcome)
            return self._last_if_need_be(http, respond.whole_response(outcome, http.raw_path))
        finally:
            exchange.close()
            self.open -= 1
            self._recorder.request_ended(http, exchange)

    async def _answer(
        self, http: web.BaseRequest, exchange: Exchange
    ) -> Response | web.StreamResponse:
        headers, target, upgrade = http.headers, http.raw_path, websocket.is_upgrade(http)
        if not target.startswith("/"):
            # The absolute form names a host, which is not the caller's to choose.
            target = "/" + http.rel_url.raw_path_qs.removeprefix("/")
        caller, noise = self._callers.identify(http.method, target, headers, websocket=upgrade)
        exchange.caller = caller
        if upgrade:
            exchange.reply = Response(101, mode="tunnel")
            service = self._router.service_for(http.query.get("model", ""))
            request = self._request(http, exchange, caller, noise, service)
            return await websocket.tunnel(http, request, service.outlet.client, self._most_bytes)
        if session := headers.get("X-Batchgate-Session"):
            exchange.place = self._sessions.join(caller.terms, checked_name("Session", session))
        body = exchange.body = Body(http, caller.terms, self._room, self._most_bytes)
        if _is_upload(http, caller, routed=bool(self._router.by_model)):
            if "Content-Length" in headers:
                noise.append(("Content-Length", headers["Content-Length"]))
            service = self._router.services[DEFAULT]
            request = self._request(http, exchange, caller, noise, service)
            return await pass_through(
                service.outlet, request, None, "unbatchable", upload=body.chunks()
            )
        callers = self._callers
        raw, plain = await body.read()
        if callers is not self._callers:
            # The config changed meanwhile, and the caller's routes may be out of date.
            caller, noise = self._callers.identify(http.method, target, headers, websocket=False)
        fields = parse_body(plain) if plain else None
        model = self._router.model_of(fields, plain)
        service = self._router.service_for(model)
        request = self._request(http, exchange, caller, noise, service)
        request.raw, request.plain, request.model = raw, plain, model
        if service.outlet.upstream.fallback:
            return await self._with_fallback(exchange, caller, service, request, fields)
        return await service.answer(request, fields, caller.ways)

    def _request(
        self,
        http: web.BaseRequest,
        exchange: Exchange,
        caller: Caller,
        noise: list[Header],
        service: Planner,
    ) -> Request:
        route = self._callers.route(caller, service.outlet.upstream)
        exchange.use(service)
        trace = exchange.span.traceparent if exchange.span else ""
        return Request(caller.terms, http.method, route, noise, b"", b"", trace)

    async def _with_fallback(
        self,
        exchange: Exchange,
        caller: Caller,
        first: Planner,
        request: Request,
        fields: Json | None,
    ) -> Response:
        try:
            reply = await first.answer(request, fields, caller.ways)
        except GatewayError as error:
            reply = Response.of(error)
        second = self._router.services.get(first.outlet.upstream.fallback or "")
        if not second or reply.status not in (502, 503) or reply.error == Code.queue_timeout.name:
            return reply
        try:
            request.route = self._callers.route(caller, second.outlet.upstream)
        except GatewayError:
            return reply
        if reply.stream:
            reply.stream.close()
        exchange.use(second)
        self._recorder.changed_upstream()
        reply = await second.answer(request, fields, caller.ways)
        reply.reason = "fallback"
        return reply

    async def _respond_here(
        self, http: web.BaseRequest, exchange: Exchange, reply: Response
    ) -> web.StreamResponse:
        """For a reply that must be written before the request lets go of what it holds."""
        # Holding a refusal back would defeat the bound that it keeps.
        if exchange.place and reply.error != Code.queue_full.name:
            await exchange.place.wait(reply)
        if exchange.body:
            exchange.body.free()
        try:
            if reply.stream:
                response = self._last_if_need_be(http, respond.streamed_response(reply))
                await respond.relay(http, response, reply, self._settings.upstream_timeout_s)
            else:
                response = self._last_if_need_be(http, respond.whole_response(reply, http.raw_path))
                await response.prepare(http)
                # A client that has stopped reading would hold up its session for ever.
                async with asyncio.timeout(self._settings.upstream_timeout_s):
                    await response.write_eof()
        except (ConnectionError, TimeoutError) as error:
            respond.break_off(http, discard=isinstance(error, TimeoutError))
        return response

    def _last_if_need_be(
        self, http: web.BaseRequest, response: web.StreamResponse
    ) -> web.StreamResponse:
        # What is left of an unread body would be taken for the next request, or the reverse.
        if self.draining or not http.content.is_eof():
            response.force_close()
        return response


def _is_upload(http: web.BaseRequest, caller: Caller, *, routed: bool) -> bool:
    """Whether the body is to be streamed on unread. curl labels JSON as a form unless told."""
    kind = http.headers.get("Content-Type", "")
    if kind == "application/json" or not http.body_exists:
        return False
    kind = kind.partition(";")[0].strip().lower()
    if caller.ways.native or caller.ways.composite:
        return kind.startswith("multipart/")
    if routed and kind in ("", "text/plain", "application/x-www-form-urlencoded"):
        return False
    return not kind.endswith(("/json", "+json"))
