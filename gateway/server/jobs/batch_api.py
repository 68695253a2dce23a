"""OpenAI's Batches API."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from gateway.apis.models import read_fields
from gateway.apis.registry import find_route, is_allowed_path
from gateway.batching.base import Json
from gateway.errors import Code, GatewayError
from gateway.jobs.records import DAY_S, HOUR_S, Batch, Order, Owner, Status
from gateway.jobs.store import batches
from gateway.jobs.store.database import Store
from gateway.jobs.streams import always_streams
from gateway.jobs.templates import template_for
from gateway.jobs.worker import Worker
from gateway.pipeline.response import Response
from gateway.server.job_heads import JobsHead
from gateway.server.jobs.documents import (
    ID,
    invalid,
    read_page,
    read_ttl_s,
    respond,
    respond_with_page,
)

_ORDER_FIELDS = (
    *("input_file_id", "endpoint", "completion_window"),
    *("metadata", "output_expires_after"),
)
_PATH = re.compile(r"/[\w./:@-]{1,512}", re.ASCII)
# A line sent there would get past the check that hides the gateway's own work at a provider.
_STORAGE = re.compile(r"/(files|batches)\b", re.IGNORECASE)
_WINDOW = re.compile(r"([0-9]{1,3})([hd])")
_MAX_WINDOW_S = 7 * DAY_S
_MAX_PAIRS, _MAX_KEY_CHARS, _MAX_VALUE_CHARS = 16, 64, 512


def _document(batch: Batch) -> Json:
    status, counts = batch.shown_status, (batch.total, batch.completed, batch.failed)
    is_cancelled, errors = batch.ending == Status.CANCELLED, orjson.loads(batch.errors)
    times = {
        "created_at": batch.created_at,
        "in_progress_at": batch.started_at,
        "expires_at": batch.expires_at,
        "finalizing_at": batch.ended_at if status == Status.COMPLETED else None,
        "cancelling_at": batch.ending_at if is_cancelled else None,
        **dict.fromkeys(("completed_at", "failed_at", "expired_at", "cancelled_at")),
        **({f"{status}_at": batch.ended_at} if batch.ended_at else {}),
    }
    return {
        "id": batch.public_id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "input_file_id": batch.input_file,
        "completion_window": batch.completion_window,
        "status": status,
        "output_file_id": batch.output_file,
        "error_file_id": batch.error_file,
        "errors": {"object": "list", "data": errors} if errors else None,
        **{name: at and int(at) for name, at in times.items()},
        "request_counts": {
            name: count if batch.started_at else 0
            for name, count in zip(("total", "completed", "failed"), counts, strict=True)
        },
        "usage": {
            "input_tokens": batch.input_tokens,
            "output_tokens": batch.output_tokens,
            "total_tokens": batch.input_tokens + batch.output_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
        },
        "metadata": orjson.loads(batch.metadata),
    }


async def retrieve(store: Store, owner: Owner, batch_id: str) -> Response:
    return respond(_document(await store.read(batches.find, owner, batch_id)))


async def page(store: Store, owner: Owner, query: Mapping[str, str]) -> Response:
    asked = read_page(query, 20, 100)
    found = await store.read(batches.page_of, owner, asked)
    return respond_with_page(list(map(_document, found)), asked)


async def cancel(worker: Worker, owner: Owner, batch_id: str) -> Response:
    batch = await worker.store.write(batches.cancel, owner, batch_id)
    worker.wake()
    return respond(_document(batch))


def read_order(body: bytes) -> Json:
    return read_fields(body, _ORDER_FIELDS) or {}


async def create(worker: Worker, head: JobsHead, prefix: str, fields: Json) -> Response:
    """`prefix` is what the caller puts before /batches."""
    if not ID.fullmatch(fields["input_file_id"]):
        raise GatewayError(Code.not_found, "No such file.")
    endpoint, window = fields.get("endpoint"), fields.get("completion_window", "24h")
    path = _path_of(worker, endpoint, prefix)
    expiry = fields.get("output_expires_after") or {}
    if type(expiry) is not dict:
        raise invalid("output_expires_after must be an object with anchor and seconds.")
    order = Order(
        *(fields["input_file_id"], str(endpoint), window, _window_s(window)),
        read_ttl_s("output_expires_after", expiry.get("anchor"), expiry.get("seconds")),
        _metadata(fields.get("metadata")),
    )
    template = template_for(head, path, head.mode)
    batch = await worker.store.write(batches.create, head.owner, template, order)
    worker.wake()
    return respond(_document(batch))


def _path_of(worker: Worker, endpoint: Any, prefix: str) -> str:
    """Where the lines go. A client of Azure's has /openai/v1 before every route."""
    if type(endpoint) is str and _PATH.fullmatch(endpoint) and not _STORAGE.search(endpoint):
        is_azure = prefix.startswith("/openai") and not endpoint.startswith("/openai")
        path = "/openai/v1" + endpoint.removeprefix("/v1") if is_azure else endpoint
        if path == "/chat/completions":
            # Azure's examples write it so, whatever the client's base URL.
            path = prefix + path
        route = find_route("POST", path)
        is_open = route.open_to_tenants or is_allowed_path(path, worker.settings.allow_paths or ())
        is_json = not (always_streams(route.api) or route.api.path == "/audio/speech")
        if is_open and route.api.runs_model and is_json:
            return path
    raise invalid(
        "endpoint must be an inference route that answers with JSON, such as /v1/chat/completions. "
        "BATCHGATE_ALLOW_PATHS can open one that the gateway does not know."
    )


def _window_s(window: Any) -> int:
    found = _WINDOW.fullmatch(window) if type(window) is str else None
    seconds = int(found[1]) * (HOUR_S if found[2] == "h" else DAY_S) if found else 0
    if not DAY_S <= seconds <= _MAX_WINDOW_S:
        raise invalid("completion_window must be from 24h to 7d.")
    return seconds


def _metadata(pairs: Any) -> str:
    if pairs is not None and not (
        type(pairs) is dict
        and len(pairs) <= _MAX_PAIRS
        and all(len(key) <= _MAX_KEY_CHARS for key in pairs)
        and all(type(value) is str and len(value) <= _MAX_VALUE_CHARS for value in pairs.values())
    ):
        raise invalid(
            f"metadata may have {_MAX_PAIRS} keys of up to {_MAX_KEY_CHARS} characters, "
            f"each with a string of up to {_MAX_VALUE_CHARS}."
        )
    return orjson.dumps(pairs).decode()
