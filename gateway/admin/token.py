"""ADMIN_TOKEN: every admin route but the two probes needs it."""

import hmac
from base64 import b64decode
from collections.abc import Callable
from hashlib import sha256

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

_PROBES = ("/healthz", "/readyz")
_REFUSAL = "Send BATCHGATE_ADMIN_TOKEN as a bearer token, or as the password of any user name.\n"
# Basic makes a browser ask for the token, and send it with the page's own requests.
_HEADERS = (
    (hdrs.WWW_AUTHENTICATE, 'Basic realm="batchgate"'),
    (hdrs.WWW_AUTHENTICATE, 'Bearer realm="batchgate"'),
    (hdrs.CACHE_CONTROL, "no-store"),
)


def require_token(current: Callable[[], str | None]) -> Middleware:
    """`current` is asked for each request, because the token's file may have changed."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        token, header = current(), request.headers.get(hdrs.AUTHORIZATION, "")
        if not token or request.path in _PROBES or _is_equal(_offered(header), token.encode()):
            return await handler(request)
        return web.Response(status=401, text=_REFUSAL, headers=_HEADERS)

    return guard


def _offered(header: str) -> bytes:
    scheme, _, value = header.strip().partition(" ")
    sent = value.strip().encode(errors="surrogateescape")
    if scheme.lower() != "basic":
        return sent if scheme.lower() == "bearer" else b""
    try:
        return b64decode(sent, validate=True).partition(b":")[2]
    except ValueError:
        return b""


def _is_equal(offered: bytes, token: bytes) -> bool:
    """By digest, so that the time taken shows neither the token's length nor a matching part."""
    return hmac.compare_digest(sha256(offered).digest(), sha256(token).digest())
