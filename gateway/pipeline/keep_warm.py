"""Keeping an idle upstream's model loaded, with the smallest request that reaches it."""

import asyncio
import contextlib

import orjson
import structlog

from gateway.batching.base import Json
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.errors import GatewayError
from gateway.pipeline.direct import pass_through
from gateway.pipeline.planner import Planner
from gateway.pipeline.request import Request, TenantPolicy, make_route
from gateway.scheduling.model import Flow, Priority
from gateway.scheduling.redis.link import LinkError

log = structlog.get_logger()

_FLOW = Flow(f"{Priority.LOW:d}{'0' * 16}")
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_PROBES: dict[str, tuple[str, Json]] = {
    "chat": ("/v1/chat/completions", _CHAT),
    "messages": ("/v1/messages", _CHAT),
    "completions": ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
    "embeddings": ("/v1/embeddings", {"input": "Hi"}),
}


async def keep_warm(service: Planner) -> None:
    """Runs until cancelled. It follows the config, which may switch it on or off."""
    told_ms = 0.0
    while True:
        upstream = service.outlet.upstream
        idle_ms = (upstream.keep_warm_s or 0) * 1000
        await asyncio.sleep(min(idle_ms / 4000, 5) or 1)
        if not idle_ms:
            continue
        if service.outlet.calls.in_flight.value:
            service.used_ms = now_ms()
        fleet, left_ms = service.outlet.fleet, service.used_ms + idle_ms - now_ms()
        if left_ms >= 1:
            # While this key lives, some replica has used the upstream lately.
            if fleet and told_ms < service.used_ms:
                fleet.tell(("SET", f"{fleet.prefix}warm", 1, "PX", int(left_ms)))
                told_ms = now_ms()
            continue
        claimed: object = True
        if fleet:
            with contextlib.suppress(LinkError):
                claimed = await fleet.ask(
                    ("SET", f"{fleet.prefix}warm", 1, "NX", "PX", int(idle_ms))
                )
        if claimed:
            await _probe(service, upstream)
            service.used_ms = now_ms()


async def _probe(service: Planner, upstream: Upstream) -> None:
    path, fields = _PROBES[upstream.keep_warm_route]
    headers = [("Content-Type", "application/json")]
    if upstream.keep_warm_route == "messages":
        headers.append(("anthropic-version", "2023-06-01"))
    body = {"model": upstream.keep_warm_model, **fields}
    raw, settings = orjson.dumps(body), service.outlet.settings
    terms = TenantPolicy(
        "(keep-warm)", _FLOW, settings.queue_timeout_ms, settings.max_queued_per_tenant
    )
    route = make_route(upstream, path, headers, (), b"")
    request = Request(
        terms, "POST", route, (), raw, raw, model=upstream.keep_warm_model or "", buffered=True
    )
    try:
        status = (await pass_through(service.outlet, request, body, "warm")).status
    except GatewayError as error:
        status = error.status
    report = log.debug if status == 200 else log.warning
    report("keep_warm", upstream=upstream.name, status=status)
