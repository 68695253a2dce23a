"""Accounting for a WebSocket: each response created over it takes a permit, and is settled."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace

from gateway.apis.base import read_event
from gateway.apis.model_names import renamed_in_json
from gateway.apis.models import read_fields
from gateway.batching.usage import read_usage
from gateway.clock import now_ms
from gateway.errors import Code, GatewayError, NeverSent
from gateway.pipeline.accounting import CallOutcome, cost
from gateway.pipeline.allowed_models import check_message
from gateway.pipeline.placement import own_endpoint
from gateway.pipeline.planner import Planner
from gateway.pipeline.request import Request
from gateway.pipeline.target import Target
from gateway.scheduling.model import Permit
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.health import FAILURES_TO_EJECT

# Responses that an upstream has not ended. Past this, the oldest keeps its estimate.
_MAX_OPEN_RESPONSES = 64


class _Pending(NamedTuple):
    request: Request
    permit: Permit | None
    # That of the client's event which asked for it.
    event_id: object = None


class MeteredSocket:
    """The upstream's end of a tunnel. Show it every text message before passing that on."""

    def __init__(
        self,
        planner: Planner,
        request: Request,
        endpoint: Endpoint,
        socket: aiohttp.ClientWebSocketResponse,
    ) -> None:
        self._pool, self._endpoint = planner.dispatcher.sender.pool, endpoint
        self.socket, self._planner, self._request = socket, planner, request
        self._api = request.head.route.api
        # The responses that the client has asked for, and those that the upstream has started.
        self._asked: deque[_Pending] = deque()
        self._started: deque[_Pending] = deque()
        # What responses that shared another's permit have used, to be settled with that permit.
        self._unsettled = 0

    @classmethod
    async def open(
        cls,
        planner: Planner,
        request: Request,
        target: Target,
        protocols: Sequence[str],
        max_bytes: int,
    ) -> "MeteredSocket":
        """Raises GatewayError if the upstream does not accept it."""
        pool, sent = planner.dispatcher.sender.pool, (*target.headers, *request.noise)
        headers = [each for each in sent if not each[0].lower().startswith("sec-websocket-")]
        tried: list[Endpoint] = []
        while True:
            endpoint, began_ms = own_endpoint(request, pool.usable), now_ms()
            url, own = endpoint.url.join(target.path), endpoint.authorised(target.api, headers)
            planner.open_requests += 1
            pool.occupy(endpoint, runs_model=False)
            try:
                socket = await endpoint.client.websocket(url, own, protocols, max_bytes)
            except BaseException as error:
                planner.open_requests -= 1
                pool.release(endpoint, runs_model=False)
                if not isinstance(error, NeverSent):
                    raise
                endpoint.health.failed(began_ms, now_ms())
                pool.follow_health(endpoint, now_ms())
                tried.append(endpoint)
                # It keeps state, so it goes elsewhere only once its endpoint has been ejected.
                attempts = tried.count(own_endpoint(request, pool.usable))
                if not pool.is_balanced or attempts >= FAILURES_TO_EJECT:
                    raise
            else:
                endpoint.health.succeeded(began_ms, now_ms())
                pool.follow_health(endpoint, now_ms())
                return cls(planner, request, endpoint, socket)

    def renamed(self, message: str) -> str:
        """A client's message as it is passed on: with the upstream's name for an alias."""
        aliases = self._planner.upstream.aliases
        if not (aliases and '"model"' in message):
            return message
        body = message.encode()
        model = (read_fields(body, ("model",)) or {}).get("model")
        if type(model) is not str or model not in aliases:
            return message
        return (renamed_in_json(body, model, aliases[model]) or body).decode()

    async def from_client(self, message: str) -> None:
        """Waits for a permit if it asks for a response. Raises GatewayError if it gets none."""
        events, patterns = self._api.socket_events, self._request.head.tenant.models
        event = read_event(message) if events else None
        is_request = bool(events and event and event.type == events.request)
        if patterns:
            must_name = is_request and not self._request.model
            check_message(message.encode(), patterns, must_name=must_name)
        if event and is_request:
            await self._admit(self._asked, message.encode(), event.event_id)

    def check_binary(self) -> None:
        """For a client's binary message, which may name a model. Raises GatewayError."""
        if self._request.head.tenant.models:
            message = "This tenant may use only some models, so its messages must be JSON text."
            raise GatewayError(Code.not_allowed, message)

    async def from_upstream(self, message: str) -> None:
        """Raises GatewayError if it starts a response unasked, and that gets no permit."""
        events = self._api.socket_events
        if events is None:
            return
        event = read_event(message)
        kind = event.type
        if kind == events.started and self._asked:
            self._started.append(self._asked.popleft())
            self._trim(self._started)
        elif kind == events.started and self._started:
            # It shares the permit of those that are open: their ends are behind this message.
            self._started.appendleft(_Pending(self._request, None))
            self._trim(self._started)
        elif kind == events.started:
            await self._admit(self._started, b"")
        elif kind in events.ended:
            unasked = _Pending(self._request, None)
            pending = (self._started or self._asked or deque([unasked])).popleft()
            self._settle(pending, CallOutcome.PROCESSED, message.encode())
        elif kind == events.error and self._asked and event.answers(self._asked[0].event_id):
            self._settle(self._asked.popleft(), CallOutcome.REFUSED)
        elif kind == events.error and events.error_ends_response and self._started:
            self._settle(self._started.popleft(), CallOutcome.UNKNOWN)

    async def close(self) -> None:
        self._planner.open_requests -= 1
        for pending in self._asked:
            self._settle(pending, CallOutcome.UNKNOWN)
        for pending in self._started:
            self._settle(pending, CallOutcome.PROCESSED)
        try:
            await self.socket.close(code=aiohttp.WSCloseCode.GOING_AWAY)
        finally:
            self._pool.release(self._endpoint, runs_model=False)

    async def _admit(self, queue: deque[_Pending], body: bytes, event_id: object = None) -> None:
        fields = read_fields(body, ("model", "max_output_tokens", "response"))
        request = replace(self._request.with_body(body), fields=fields)
        model = (fields or {}).get("model")
        request.model = model if type(model) is str else request.model
        request.drop_body()
        dispatcher = self._planner.dispatcher
        permit = await dispatcher.permit(request) if dispatcher.is_limited(request) else None
        if permit:
            self._pool.occupy(self._endpoint, runs_model=True)
        queue.append(_Pending(request, permit, event_id))
        self._trim(queue)

    def _trim(self, queue: deque[_Pending]) -> None:
        if len(queue) > _MAX_OPEN_RESPONSES:
            self._settle(queue.popleft(), CallOutcome.UNKNOWN)

    def _settle(self, pending: _Pending, outcome: CallOutcome, event: bytes = b"") -> None:
        (request, permit, _), dispatcher = pending, self._planner.dispatcher
        usage = read_usage(self._api.usage.counts_in(event)) or request.estimate()
        if outcome is CallOutcome.PROCESSED:
            dispatcher.ledger.record(request, usage)
        self._unsettled += cost(outcome, usage)
        if permit:
            self._pool.release(self._endpoint, runs_model=True)
            dispatcher.ledger.release(permit, [request], [self._unsettled])
            self._unsettled = 0
            dispatcher.scheduler.close(permit)
