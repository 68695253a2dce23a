"""A tenant's `models`: every model that a request names must be among them.

What cannot be read is refused, since the upstream might read it.
"""

import re
from collections.abc import AsyncIterator, Sequence
from fnmatch import fnmatchcase

from gateway.apis.model_names import models_in_json, models_in_pairs, models_in_path
from gateway.apis.models import MAX_MODEL_CHARS
from gateway.errors import Code, GatewayError
from gateway.pipeline.aliases import Names
from gateway.pipeline.request import Request

_UNREADABLE = (
    "This tenant may use only some models, and the request's model cannot be read. Name it once, "
    "in valid JSON with a standard Content-Encoding, or at the start of a form."
)
_UNNAMED = "This tenant may use only some models, so its requests must name one."
# More than any server would take for a form's `model` field.
_FORM_FIELD = re.compile(rb"(?i)\bname[*\d]{0,3}\s{0,8}=\s{0,8}[\"']?(?:[\w-]{0,16}'')?model\b")
_FORM_FIELD_BYTES = 64


def is_allowed(model: str, patterns: Sequence[str] | None) -> bool:
    if patterns is None:
        return True
    # Gemini's API writes a name both with this prefix and without.
    names = {model, model.removeprefix("models/")} if len(model) <= MAX_MODEL_CHARS else ()
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _require(models: Sequence[str] | None, patterns: Sequence[str]) -> None:
    if models is None:
        raise GatewayError(Code.not_allowed, _UNREADABLE)
    if not all(is_allowed(model, patterns) for model in set(models) if model):
        raise GatewayError(Code.not_allowed, "This tenant may not use that model.")


def check_message(message: bytes, patterns: Sequence[str], *, must_name: bool) -> None:
    """For what a client sends over a WebSocket. Raises GatewayError."""
    models = models_in_json(message)
    _require(models, patterns)
    if must_name and not any(models or ()):
        raise GatewayError(Code.not_allowed, _UNNAMED)


async def check(request: Request, names: Names, patterns: Sequence[str]) -> None:
    """`names` are those by which it is routed. Raises GatewayError."""
    route, (path, _, query) = request.head.route, request.head.path.partition("?")
    in_path = [names.in_path] if names.in_path else [] if route.api.path else models_in_path(path)
    _require([*names, *in_path], patterns)
    _require(models_in_pairs(query), patterns)
    await request.take_turn()
    in_body = _models_in_body(request, is_named=bool(in_path))
    _require(in_body, patterns)
    # With no name, a server uses the model that it has. A provider's batch names them in a file.
    is_inference = route.api.runs_model and bool(route.api.path) and not route.api.socket_events
    is_batch = request.head.method == "POST" and path.rstrip("/").endswith("/batches")
    if (is_inference and not any(names)) or (is_batch and not any(in_body or ())):
        raise GatewayError(Code.not_allowed, _UNNAMED)
    if request.upload and route.api.runs_model:
        request.upload = _naming_no_more(request.upload, fields=int(bool(names.in_body)))


def _models_in_body(request: Request, *, is_named: bool) -> list[str] | None:
    """Beyond the one in a multipart form. None if they cannot be read."""
    if request.hides_model:
        return None
    if request.upload:
        # A file names no model, but JSON may be sent under any type.
        api = request.head.route.api
        is_stored = not api.runs_model and api.stateful and "/batches" not in request.head.path
        return [] if request.model or is_named or is_stored else None
    if not request.body:
        return []
    in_json = models_in_json(request.body)
    if "urlencoded" not in request.head.header("content-type").lower():
        return in_json
    # curl labels JSON as a form unless told, so the upstream may take it for either.
    in_form = models_in_pairs(request.body.decode("latin-1"))
    if in_form is None or (in_json is None and request.body.lstrip()[:1] == b"{"):
        return None
    return [*(in_json or ()), *in_form]


async def _naming_no_more(upload: AsyncIterator[bytes], fields: int) -> AsyncIterator[bytes]:
    """Breaks a form off before a further `model` field, since servers go by the last."""
    tail = b""
    async for chunk in upload:
        text = tail + chunk
        # A match at the very end may yet turn out to be another name, such as `model_id`.
        fields -= sum(len(tail) <= found.end() < len(text) for found in _FORM_FIELD.finditer(text))
        if fields < 0:
            raise GatewayError(Code.not_allowed, _UNREADABLE)
        tail = text[-_FORM_FIELD_BYTES:]
        yield chunk
