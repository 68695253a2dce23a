"""One model list: what the upstreams list, and the aliases, as far as a tenant may use them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.apis import anthropic, paths
from gateway.batching import density
from gateway.batching.base import Json, parse_body
from gateway.config.file import DEFAULT, Upstream
from gateway.errors import Code, GatewayError
from gateway.pipeline.allowed_models import is_allowed
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.pipeline.routing import Router

# An upstream that takes longer is left out, so that it cannot hold up the others' lists.
_TIMEOUT_S = 5
_MAX_LIST_BYTES = 2**23
_MERGED_PATHS = (paths.MODEL_LIST, "/models")
_VERSION_HEADER = anthropic.MESSAGES.required_headers[0]

Ask = Callable[[str, Request], Awaitable[Response]]


async def list_models(
    request: Request, router: Router, upstreams: Mapping[str, Upstream], ask: Ask
) -> Response:
    """`ask` sends a request to the upstream of that name."""
    tenant = request.head.tenant
    own = [name for name in upstreams if tenant.upstreams is None or name in tenant.upstreams]
    # Under any other path, such as Gemini's and Ollama's, lists have shapes of their own.
    is_merged = request.head.path.partition("?")[0].rstrip("/") in _MERGED_PATHS
    asked = [name for name in own if is_merged and name != DEFAULT and upstreams[name].models]
    asked = [DEFAULT, *asked] if DEFAULT in own or not asked else asked
    responses = await asyncio.gather(
        *(_ask(ask, name, _for(upstreams[name], request), len(asked)) for name in asked)
    )
    lists = {name: found for name, r in zip(asked, responses, strict=True) if (found := _read(r))}
    aliases = [
        alias
        for alias, name in router.aliases.items()
        if is_merged and name in own and is_allowed(alias, tenant.models)
    ]
    request.upstream, first = asked[0], responses[0]
    is_refused = DEFAULT in own and first.status in (401, 403)
    if not lists and (is_refused or not aliases):
        return first

    def is_usable(model: Any, name: str) -> bool:
        if type(model) is not str or not is_allowed(model, tenant.models):
            return False
        claimant = router.claimant(model) or router.claimant(model.removeprefix("models/"))
        return (claimant or DEFAULT) == name

    rows = {
        row["id"]: row
        for name, listed in lists.items()
        for row in _rows(listed, "data")
        if is_usable(row.get("id"), name)
    }
    rows = {alias: {"id": alias} for alias in aliases} | rows if aliases else rows
    name = next(iter(lists), DEFAULT)
    document = lists.get(name, {"object": "list"})
    if "models" in document:
        named = ((row, row.get("name", row.get("id"))) for row in _rows(document, "models"))
        document["models"] = [row for row, model in named if is_usable(model, name)]
    if rows or "models" not in document or "data" in document:
        _set_rows(document, list(rows.values()), bool(request.head.header(_VERSION_HEADER[0])))
    # A browser needs these to read the list.
    headers = [each for each in first.headers if each[0].lower().startswith("access-control-")]
    response = Response(200, [("Content-Type", "application/json"), *headers])
    response.body = msgspec.json.encode(document)
    response.mode, response.reason = Mode.DIRECT, Reason.UNBATCHABLE
    return response


def _for(upstream: Upstream, request: Request) -> Request:
    """Anthropic's list needs a version header, and comes in short pages."""
    head = request.head
    if upstream.profile.kind == "anthropic":
        version = () if head.header(_VERSION_HEADER[0]) else (_VERSION_HEADER,)
        path = head.path.partition("?")[0] + "?limit=1000"
        head = head.changed(path=path, headers=[*head.headers, *version])
    return replace(request, head=head, buffered=True)


async def _ask(ask: Ask, name: str, request: Request, upstreams: int) -> Response:
    try:
        async with asyncio.timeout(_TIMEOUT_S if upstreams > 1 else None):
            return await ask(name, request)
    except TimeoutError:
        return Response.of(GatewayError(Code.upstream_timeout))


def _read(response: Response) -> Json | None:
    """None unless it is a list of models."""
    body = response.decoded(_MAX_LIST_BYTES) if response.status == 200 else None
    if not body or len(body) > _MAX_LIST_BYTES or density.count_values(body) > density.MAX_VALUES:
        return None
    document = parse_body(body) or {}
    return document if list in (type(document.get("data")), type(document.get("models"))) else None


def _rows(document: Json, field: str) -> list[Json]:
    rows = document.get(field)
    return [row for row in rows if type(row) is dict] if type(rows) is list else []


def _set_rows(document: Json, rows: list[Json], is_anthropic: bool) -> None:
    """Each row gets the fields that the caller's SDK requires, whoever listed it."""
    for row in rows:
        required: Json = {"object": "model", "created": 0, "owned_by": "batchgate"}
        if is_anthropic:
            created_at = "1970-01-01T00:00:00Z"
            required = {"type": "model", "display_name": row["id"], "created_at": created_at}
        row.update(required | row)
    document["data"] = rows
    if is_anthropic or "has_more" in document:
        first_id, last_id = (rows[0]["id"], rows[-1]["id"]) if rows else (None, None)
        document |= {"has_more": False, "first_id": first_id, "last_id": last_id}
