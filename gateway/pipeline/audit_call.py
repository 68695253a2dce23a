"""An audit's lone call: the caller's request again, at low priority and at its tenant's expense."""

import asyncio
from dataclasses import replace
from typing import Any

import msgspec

from gateway.batching.agreement import answer_in
from gateway.batching.base import Batcher, parse_body
from gateway.config.profiles import Profile
from gateway.pipeline.accounting import follow_up_flow
from gateway.pipeline.budget import Claim
from gateway.pipeline.call import Call
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.request import Request
from gateway.pipeline.response import Response
from gateway.pipeline.target import Target
from gateway.pipeline.wire import user_agent_of
from gateway.scheduling.model import Priority

# A larger request or response is not audited: reading it would hold the event loop too long.
MAX_AUDITED_BYTES = 2**20
MAX_WAIT_S = 30


def copy_for_audit(request: Request, claim: Claim) -> Request:
    """It has none of the caller's per-request headers: an idempotency key would replay a reply."""
    tenant = request.head.tenant
    flow = tenant.flow._replace(id=f"{Priority.LOW:d}{tenant.flow.tenant}")
    head = replace(request.head, tenant=replace(tenant, priority=Priority.LOW, flow=flow))
    noise = [("Accept-Encoding", "identity"), ("User-Agent", user_agent_of(request) or "batchgate")]
    return Request(
        head,
        body=request.body,
        noise=noise,
        traceparent=request.traceparent,
        model=request.model,
        buffered=True,
        claim=claim,
    )


def prepare_body(request: Request, batcher: Batcher, profile: Profile) -> None:
    """Asks for a whole reply, and leaves out the ignored fields as the merged call did.

    With its `seed`, a lone call would repeat itself, and a merged call's sampling look like drift.
    """
    sent = fields = parse_body(request.body) or {}
    if profile.ignored_fields:
        fields = batcher.without_ignored(fields, profile.ignored_fields)
    if fields.get("stream"):
        fields = {name: v for name, v in fields.items() if name not in ("stream", "stream_options")}
    if fields != sent:
        request.body = msgspec.json.encode(fields)
    request.raw, request.fields = request.body, request.head.route.api.essentials(fields)


def answer_of(response: Response) -> Any:
    """None if it has none that can be compared."""
    if response.status != 200 or len(response.body) > MAX_AUDITED_BYTES:
        return None
    return answer_in(response.decoded(MAX_AUDITED_BYTES) or b"")


async def ask_alone(dispatcher: Dispatcher, request: Request, target: Target) -> Response:
    """Raises TimeoutError or GatewayError if there is no capacity for it.

    It queues as a retry does, so it takes none of its tenant's `rpm` or `max_queued`.
    """
    flow, tokens = follow_up_flow(request.flow), request.estimate().limited_tokens
    # It gives up before the queue would, because that counts as a caller's timeout.
    async with asyncio.timeout(MAX_WAIT_S):
        scope = target.scope(request.model)
        permit = await dispatcher.permit_for(flow, scope, tokens, 2000 * MAX_WAIT_S)
    try:
        call = Call(permit.id, target, request.model, [request], request.noise, request.raw)
        call.permit = permit
        result = await dispatcher.sender.send(call)
    finally:
        dispatcher.scheduler.close(permit)
    response = result.failure.response if result.failure else result.responses[0]
    assert response
    dispatcher.recorder.audit_called(response.usage.input_tokens if response.usage else 0)
    return response
