"""Keeping an idle upstream's model loaded, with the smallest request that reaches it."""

import asyncio
import contextlib

import orjson
import structlog

from gateway.apis import paths
from gateway.apis.registry import find_route
from gateway.clock import now_ms
from gateway.config.file import Tenant
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.pipeline.planner import Planner
from gateway.pipeline.request import Affinity, Request, RequestHead
from gateway.pipeline.response import Reason
from gateway.pipeline.tenants import fleet_key, tenant_policy
from gateway.scheduling.model import Priority
from gateway.scheduling.redis.link import LinkError
from gateway.upstream.endpoint import Endpoint

log = structlog.get_logger()


async def keep_warm(planner: Planner, settings: Settings) -> None:
    """Runs until cancelled. It follows the config, which may switch it on or off."""
    pool, marked_ms = planner.dispatcher.sender.pool, 0.0
    while True:
        idle_ms = (planner.upstream.keep_warm_s or 0) * 1000
        await asyncio.sleep(min(idle_ms / 4000, 5) or 1)
        if idle_ms and planner.upstream.keep_warm_s:
            since_ms, marked_ms = marked_ms, now_ms()
            await asyncio.gather(
                *(_warm(planner, settings, each, idle_ms, since_ms) for each in pool.usable)
            )


async def _warm(
    planner: Planner, settings: Settings, endpoint: Endpoint, idle_ms: float, marked_ms: float
) -> None:
    """`marked_ms` is when Redis was last told which endpoints are in use."""
    redis = planner.dispatcher.redis
    # While this key lives, some replica has used the endpoint lately.
    key = f"{redis.prefix}warm:{endpoint.hash_key[:8].hex()}" if redis else ""
    used_ms = now_ms() if endpoint.in_flight else endpoint.last_call_ms
    if (left_ms := used_ms + idle_ms - now_ms()) >= 1:
        if redis and marked_ms < used_ms:
            redis.tell(("SET", key, 1, "PX", int(left_ms)))
        return
    claimed: object = True
    if redis:
        with contextlib.suppress(LinkError):
            claimed = await redis.ask(("SET", key, 1, "NX", "PX", int(idle_ms)))
    if claimed:
        await _probe(planner, settings, endpoint)


async def _probe(planner: Planner, settings: Settings, endpoint: Endpoint) -> None:
    upstream = planner.upstream
    path, model = paths.BY_NAME[upstream.keep_warm_route], upstream.keep_warm_model or ""
    route = find_route("POST", path)
    tenant = tenant_policy(settings, "(keep-warm)", Tenant(), Priority.LOW)
    headers = [("Content-Type", "application/json"), *route.api.required_headers]
    head = RequestHead(tenant, route, "POST", path, headers)
    fields = {"model": model, **route.api.example("Hi", None)}
    fields |= {"max_tokens": 1} if route.api.generates else {}
    body = orjson.dumps(fields)
    request = Request(head, body, body, model=model, buffered=True, fields=fields)
    request.affinity = Affinity(endpoint=endpoint)
    try:
        target = head.target_on(upstream, fleet_key(settings))
        status = (await planner.pass_through(request, target, Reason.WARM)).status
        planner.dispatcher.recorder.probed()
    except GatewayError as error:
        status = error.status
    report = log.debug if status == 200 else log.warning
    report("keep_warm", upstream=upstream.name, endpoint=endpoint.label, status=status)
