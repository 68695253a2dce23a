"""A request that cannot merge: take a turn if any limit applies, then pass it through."""

import os
import re
from collections.abc import AsyncIterator

from gateway.batching.base import Json
from gateway.batching.items import output_limit
from gateway.clock import now_ms
from gateway.errors import Code, GatewayError
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.faults import FAILED_TOKENS, tell_sdks_not_to_retry
from gateway.pipeline.request import Request, Response
from gateway.pipeline.streams import Relay
from gateway.scheduling.model import Feedback, Permit
from gateway.upstream.faults import classify
from gateway.upstream.headers import offering_readable_encodings
from gateway.upstream.meter import Meter

_USUAL_OUTPUT_TOKENS = 256
# Clients often ask for far more than they get, and others wait for what is only estimated.
_MOST_OUTPUT_TOKENS = 4096
_ATTACHMENT = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/\\]{1024,}+')
_ATTACHMENT_TOKENS = 1000


def estimate(request: Request, body: Json | None) -> int:
    if body is None:
        return 1
    size, attachments = len(request.plain), 0
    if size > 4 * _ATTACHMENT_TOKENS:
        for match in _ATTACHMENT.finditer(request.plain):
            size, attachments = size - (match.end() - match.start()), attachments + 1
    generates = "messages" in body or "prompt" in body
    output = output_limit(body) or (_USUAL_OUTPUT_TOKENS if generates else 0)
    return 1 + size // 4 + attachments * _ATTACHMENT_TOKENS + min(output, _MOST_OUTPUT_TOKENS)


async def pass_through(
    outlet: Dispatcher,
    request: Request,
    body: Json | None,
    reason: str,
    *,
    upload: AsyncIterator[bytes] | None = None,
    repeat: bool = False,
) -> Response:
    """Raises GatewayError. The reply's stream, if it has one, holds the slot until it is closed."""
    reply, noise = Response(0, reason=reason), request.noise
    permit: Permit | None = None
    tokens = 0
    if outlet.is_limited(request.terms):
        began_ms, tokens = now_ms(), estimate(request, body)
        permit = await outlet.turn(request.terms, tokens)
        reply.queue_ms = now_ms() - began_ms
    if permit or request.buffered:
        noise = offering_readable_encodings(noise)
    reply.batch_id = permit.id if permit else os.urandom(8).hex()
    flow, record = request.terms.flow.id, outlet.calls.of_request(reply, request)

    def finish(meter: Meter) -> None:
        reply.input_tokens, reply.output_tokens = given, made = meter.tokens
        if permit:
            used = tokens if given is None else given + made
            if given is None and reply.status >= 300:
                used = 0 if reply.status == 429 else min(tokens, FAILED_TOKENS)
            outlet.scheduler.release(permit, Feedback({flow: used}))
            outlet.scheduler.close(permit)
        record.tokens = [(given, made)]
        record.end()

    meter, answer = Meter(), None
    try:
        route, content = request.route, upload or request.raw or None
        headers = record.sending([*route.headers, *noise], request.raw)
        answer = await outlet.client.send(
            request.method, route.url, headers, content, repeat=repeat
        )
        reply.status, reply.headers = answer.status, answer.relayed_headers
        record.status = answer.status
        whole = (
            await answer.read_all() if request.buffered or answer.status == 429 else answer.whole()
        )
        if whole is None or request.method == "HEAD":
            reply.stream = Relay(answer, finish)
            return reply
        reply.body, plain = whole, answer.decoded(whole)
        meter.feed(plain)
        if answer.status == 429:
            tell_sdks_not_to_retry(reply, classify(429, plain, outlet.profile))
        return reply
    except GatewayError as error:
        record.failed(error)
        if answer is None and error.code is Code.upstream_unreachable:
            tokens = min(tokens, FAILED_TOKENS)
        raise
    finally:
        if not reply.stream:
            if answer:
                answer.close()
            finish(meter)
