"""Asking an endpoint for its model list: a call that costs nothing, and that no caller shapes."""

import asyncio

from gateway.apis import anthropic, paths
from gateway.apis.registry import find_route
from gateway.errors import GatewayError
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import is_bad_key

_ERROR_BYTES = 2**14
# A restricted key may be valid, and still not be allowed to list models.
_SCOPE_MARKS = (b"missing scopes", b"insufficient permissions", b"permissiondenied")


async def ask_for_models(endpoint: Endpoint) -> tuple[int, bytes]:
    """The status, and the start of a refusal that may be about the key. Raises GatewayError."""
    version = anthropic.MESSAGES.required_headers if endpoint.profile.kind == "anthropic" else ()
    headers = endpoint.authorised(find_route("GET", paths.MODEL_LIST).api, version)
    response = await endpoint.client.send("GET", endpoint.url.join(paths.MODEL_LIST), headers, None)
    try:
        body = await response.read_some(_ERROR_BYTES) if response.status in (400, 401) else b""
    finally:
        response.close()
    return response.status, response.decoded(body)


async def fails_check(endpoint: Endpoint, timeout_s: float) -> bool:
    """Whether it does not answer, says that it is down, or refuses the held key altogether."""
    try:
        async with asyncio.timeout(timeout_s):
            status, body = await ask_for_models(endpoint)
    except (GatewayError, TimeoutError):
        return True
    if endpoint.config.holds_key and is_bad_key(status, body, endpoint.profile):
        return not any(mark in body.lower() for mark in _SCOPE_MARKS)
    return status in (502, 503, 504)
