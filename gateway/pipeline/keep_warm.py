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
from gateway.pipeline.request import Request, RequestHead
from gateway.pipeline.response import Reason
from gateway.pipeline.tenants import fleet_key, tenant_policy
from gateway.scheduling.model import Priority
from gateway.scheduling.redis.link import LinkError

log = structlog.get_logger()


async def keep_warm(planner: Planner, settings: Settings) -> None:
    """Runs until cancelled. It follows the config, which may switch it on or off."""
    sender, redis, marked_ms = planner.dispatcher.sender, planner.dispatcher.redis, 0.0
    while True:
        idle_ms = (planner.upstream.keep_warm_s or 0) * 1000
        await asyncio.sleep(min(idle_ms / 4000, 5) or 1)
        if not (idle_ms and planner.upstream.keep_warm_s):
            continue
        used_ms = now_ms() if sender.in_flight else sender.last_call_ms
        if (left_ms := used_ms + idle_ms - now_ms()) >= 1:
            # While this key lives, some replica has used the upstream lately.
            if redis and marked_ms < used_ms:
                redis.tell(("SET", f"{redis.prefix}warm", 1, "PX", int(left_ms)))
                marked_ms = now_ms()
            continue
        claimed: object = True
        if redis:
            with contextlib.suppress(LinkError):
                claimed = await redis.ask(
                    ("SET", f"{redis.prefix}warm", 1, "NX", "PX", int(idle_ms))
                )
        if claimed:
            await _probe(planner, settings)


async def _probe(planner: Planner, settings: Settings) -> None:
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
    try:
        target = head.target_on(upstream, fleet_key(settings))
        status = (await planner.pass_through(request, target, Reason.WARM)).status
        planner.dispatcher.recorder.probed()
    except GatewayError as error:
        status = error.status
    report = log.debug if status == 200 else log.warning
    report("keep_warm", upstream=upstream.name, status=status)
