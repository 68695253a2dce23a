"""Which way a line goes out: in a provider's batch, and with which others, or through the queue."""

import orjson

from gateway.apis.affinity import keeps_state
from gateway.batching import density, raw_json
from gateway.batching.lists import ListBatcher
from gateway.config.file import Config, Upstream
from gateway.jobs.providers import PROVIDERS
from gateway.jobs.records import Destination, Job, Placement
from gateway.jobs.templates import head_for
from gateway.jobs.worker import Worker, in_thread_if_long
from gateway.pipeline.request import Request, RequestHead

# What surrounds a body in a provider's batch, besides its model.
_ENVELOPE_BYTES = 160


def uses_providers(config: Config) -> bool:
    return any(each.resolved_batch_api != "off" for each in config.upstreams.values())


def _fields(body: bytes) -> raw_json.Fields | None:
    """None if it is too dense to read cheaply, or cannot be read."""
    try:
        is_dense = density.count_strings(body) > density.MAX_VALUES
        return None if is_dense else raw_json.OBJECT.decode(body)
    except (ValueError, RecursionError):
        return None


def item_count(head: RequestHead, body: bytes) -> int:
    """About the inputs of a list, which each get a result. 1 for any other request."""
    batcher = head.route.api.native
    if not isinstance(batcher, ListBatcher):
        return 1
    fields = _fields(body)
    items = body if fields is None else bytes(fields.get(batcher.field, b""))
    if b'"' not in items:
        return max(1, items.count(b"[") - 1)
    return max(1, items.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') // 2)


def expected_result_bytes(head: RequestHead, items: int) -> int:
    batcher = head.route.api.native
    return items * batcher.row_bytes({}) if isinstance(batcher, ListBatcher) else 0


def head_to_place(worker: Worker, job: Job) -> RequestHead:
    """As if it would not merge, so that routing reads no more of a body than its model."""
    direct = job._replace(template=job.template._replace(mode="direct"))
    return head_for(direct, worker.settings, worker.config)


async def place(worker: Worker, job: Job, head: RequestHead, body: bytes) -> Placement | None:
    """None for the queue. Raises GatewayError if its tenant may not send it."""
    request = Request(head, body, body, claim=worker.memory())
    upstream = await worker.pipeline.route(request)
    if upstream.resolved_batch_api == "off":
        return None
    return await in_thread_if_long(
        len(body), _at_provider, job, request, upstream, worker.max_item_bytes
    )


def _at_provider(
    job: Job, request: Request, upstream: Upstream, max_result_bytes: int
) -> Placement | None:
    head, body, provider = request.head, request.body, PROVIDERS[upstream.resolved_batch_api]
    api, tenant, capacity = head.route.api, head.tenant, provider.capacity
    # Azure goes by the deployment in the path, whatever the body says.
    model, items = head.route.model or request.model, item_count(head, body)
    size = len(body) + len(model.encode()) + _ENVELOPE_BYTES
    if not (
        model
        and model.isprintable()
        and _fields(body) is not None
        and provider.takes(api.path, upstream.profile.kind, body)
        and size <= capacity.bytes
        and items <= capacity.items
        and expected_result_bytes(head, items) <= max_result_bytes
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
