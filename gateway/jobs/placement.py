"""Which way a line goes out: in a provider's batch, and with which others, or through the queue."""

import orjson

from gateway.apis.affinity import keeps_state
from gateway.batching import density, raw_json
from gateway.batching.lists import ListBatcher
from gateway.config.file import Config
from gateway.jobs.providers import PROVIDERS
from gateway.jobs.records import Destination, Job, Placement
from gateway.jobs.worker import Worker
from gateway.pipeline.request import Request, RequestHead

# What surrounds a body in a provider's batch, besides its model.
_ENVELOPE_BYTES = 160


def uses_providers(config: Config) -> bool:
    return any(each.resolved_batch_api != "off" for each in config.upstreams.values())


def item_count(head: RequestHead, body: bytes) -> int:
    """At least the inputs of a list, which each get a result. 1 for any other request."""
    batcher = head.route.api.native
    if not isinstance(batcher, ListBatcher):
        return 1
    if (strings := density.count_strings(body)) + body.count(b"[") > density.MAX_VALUES:
        return strings // 2 + body.count(b"[")
    try:
        items = bytes(raw_json.OBJECT.decode(body).get(batcher.field, b""))
    except (ValueError, RecursionError):
        return 1
    if not items.startswith(b"["):
        return 1
    if b'"' not in items:
        return max(1, items.count(b"[") - 1)
    return max(1, items.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') // 2)


def expected_result_bytes(head: RequestHead, items: int) -> int:
    batcher = head.route.api.native
    return items * batcher.row_bytes({}) if isinstance(batcher, ListBatcher) else 0


async def place(worker: Worker, job: Job, head: RequestHead, body: bytes) -> Placement | None:
    """None for the queue. Raises GatewayError if its tenant may not send it."""
    request, api, tenant = Request(head, body, body), head.route.api, head.tenant
    upstream = await worker.pipeline.route(request)
    provider = PROVIDERS.get(upstream.resolved_batch_api)
    if not provider or density.count_strings(body) > density.MAX_VALUES:
        return None
    # Azure goes by the deployment in the path, whatever the body says.
    model, items = request.head.route.model or request.model, item_count(head, body)
    size = len(body) + len(model.encode()) + _ENVELOPE_BYTES
    capacity = provider.capacity
    if not (
        model
        and model.isprintable()
        and provider.takes(api.path, upstream.profile.kind, body)
        and size <= capacity.bytes
        and items <= capacity.items
        and expected_result_bytes(head, items) <= worker.max_item_bytes
        # What it names may be stored under another of the pool's accounts.
        and not (upstream.is_pool and keeps_state(api, body))
    ):
        return None
    flow = tenant.flow
    tokens_ms = flow.token_ms and flow.token_ms * request.estimate().limited_tokens
    quota_s = max(flow.request_ms, tokens_ms) / 1000
    headers = [each for each in head.headers if each[0].startswith(provider.header_prefix)]
    destination = Destination(
        *(upstream.name, upstream.resolved_batch_api, "/v1" + api.path, model),
        orjson.dumps(sorted(headers)).decode(),
        job.id if job.is_batch else 0,
        tenant.name if tenant.isolate or quota_s else "",
    )
    return Placement(destination, capacity, size, items, quota_s)
