"""What the gateway tells telemetry about requests. Calls are recorded in `calls`."""

import os
import re
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, Any

import structlog
from aiohttp import web

from gateway.clock import now_ms
from gateway.errors import Code
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.faults import Failure
from gateway.pipeline.request import Response
from gateway.pipeline.savings import tokens_in
from gateway.telemetry.metrics import PRIORITIES, Metrics
from gateway.telemetry.traces import Tracer
from gateway.upstream.faults import Fault

if TYPE_CHECKING:
    from gateway.server.handler import Exchange

log = structlog.get_logger()

# The status, by nginx's custom, when the caller left before there was a reply.
LEFT = 499

_NO_REPLY = Response(LEFT)
_NO_TENANT = "(unknown)"
_REFUSALS = {code.name for code in Code if code.status < 500 or code is Code.queue_timeout}
_SANE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
# A flow's id starts with its priority's digit.
_PRIORITY_OF = {str(rank): name for rank, name in enumerate(PRIORITIES)}


def request_id(http: web.BaseRequest) -> str:
    """The caller's own, if it is sane. Otherwise one is made, the first time it is needed."""
    given = http.headers.get("X-Request-Id", "")
    if _SANE_ID.fullmatch(given):
        return given
    state = vars(http)
    made: str = state.setdefault("batchgate_id", os.urandom(8).hex())
    return made


class Recorder:
    def __init__(self, *, debug: bool = False) -> None:
        self.metrics, self.apart, self.debug = Metrics(), Diagnostics(), debug
        self.tracer: Tracer | None = None

    def request_ended(self, http: web.BaseRequest, exchange: "Exchange") -> None:
        """This runs for every request, so the usual case makes no call that it can do without."""
        metrics, caller, reply = self.metrics, exchange.caller, exchange.reply or _NO_REPLY
        took_ms, mode = now_ms() - exchange.began_ms, reply.mode
        if reply.reason and caller:
            terms = caller.terms
            metrics.queue_wait[_PRIORITY_OF[terms.flow.id[0]]].add(reply.queue_ms / 1000)
            if reply.input_tokens:
                metrics.tokens[terms.tenant, "input"].value += reply.input_tokens
            if reply.output_tokens:
                metrics.tokens[terms.tenant, "output"].value += reply.output_tokens
            if mode == "direct":
                self.apart.went_alone(reply.reason, caller.ways)
        elif mode != "tunnel":
            mode = "none"
            self._unanswered(exchange, reply, took_ms)
        metrics.requests[exchange.upstream, mode, reply.status].value += 1
        metrics.request_duration[mode].add(took_ms / 1000)
        if exchange.span or self.debug:
            self._describe(http, exchange, reply, mode, took_ms)

    def _unanswered(self, exchange: "Exchange", reply: Response, took_ms: float) -> None:
        terms = exchange.caller.terms if exchange.caller else None
        if reply.error in _REFUSALS:
            self.metrics.rejections[terms.tenant if terms else _NO_TENANT, reply.error].value += 1
        # Leaving out those that waited in vain would flatter the percentiles.
        waited_ms = reply.queue_ms or (took_ms if reply.error == Code.queue_timeout.name else 0)
        if terms and waited_ms:
            self.metrics.queue_wait[PRIORITIES[terms.flow.priority]].add(waited_ms / 1000)

    def _describe(
        self,
        http: web.BaseRequest,
        exchange: "Exchange",
        reply: Response,
        mode: str,
        took_ms: float,
    ) -> None:
        span = exchange.span
        if not (self.debug or (span and span.sampled)):
            return
        facts: dict[str, Any] = {"request_id": request_id(http), "upstream": exchange.upstream}
        if exchange.caller:
            terms = exchange.caller.terms
            facts |= {"tenant": terms.tenant, "priority": PRIORITIES[terms.flow.priority]}
        facts |= {"mode": mode, "queue_ms": round(float(reply.queue_ms), 1)}
        if reply.batch_id:
            facts |= {"batch_id": reply.batch_id, "batch_size": reply.batch_size}
        if reply.reason:
            facts["reason"] = reply.reason
        if span:
            span.end(reply.status, reply.error, facts)
            facts["trace_id"] = span.trace_id
        if self.debug:
            if reply.error:
                facts["error"] = reply.error
            log.debug("request", **facts, status=reply.status, took_ms=round(took_ms, 1))

    def flushed(self, reason: str) -> None:
        self.metrics.flushes[reason].value += 1

    def fell_back(self, failure: Failure) -> None:
        if failure.try_plain:
            reason = "option_refused"
        elif failure.fault is None:
            reason = "unusable_reply"
        else:
            reason = "server_error" if failure.fault is Fault.SERVER else "content_error"
        self.metrics.fallbacks[reason].value += 1

    def changed_upstream(self) -> None:
        self.metrics.fallbacks["other_upstream"].value += 1
        self.metrics.calls_saved.value -= 1

    def lost(self) -> None:
        self.metrics.fallbacks["resubmitted"].value += 1

    def timed_out(self, priority: int) -> None:
        self.metrics.queue_timeouts[PRIORITIES[priority]].value += 1

    def looked_up(self, found: Sequence[object], items: Sequence[Sized]) -> None:
        """One request's items, and what the cache had for each."""
        metrics = self.metrics
        hits = [item for item, value in zip(items, found, strict=True) if value is not None]
        metrics.cache_lookups["hit"].value += len(hits)
        metrics.cache_lookups["miss"].value += len(items) - len(hits)
        metrics.calls_saved.value += len(hits) == len(items)
        metrics.tokens_saved.value += sum(map(tokens_in, hits))

    def reloaded(self, result: str) -> None:
        self.metrics.config_reloads[result].value += 1
