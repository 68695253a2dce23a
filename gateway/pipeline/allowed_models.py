"""A tenant's `models`: every model that a request names must be among them.

What cannot be read in only one way is refused, since the upstream might read it in another.
"""

from collections.abc import AsyncIterator, Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from gateway.apis.forms import PlainForm
from gateway.apis.model_names import models_in_json, models_in_pairs, models_in_path
from gateway.apis.models import MAX_MODEL_CHARS
from gateway.apis.registry import Route, is_allowed_path, is_ambiguous
from gateway.errors import Code, GatewayError
from gateway.pipeline.aliases import Names
from gateway.pipeline.request import Request

_UNREADABLE = (
    "This tenant may use only some models, and the request's model cannot be read. Name it once, "
    "in valid JSON with a standard Content-Encoding, or at the start of a plain form."
)
_UNNAMED = "This tenant may use only some models, so its requests must name one."
_UNKNOWN_ROUTE = (
    "This tenant may use only some models, and the gateway cannot tell which this route would use. "
    "BATCHGATE_ALLOW_PATHS can open it."
)
_FILE_ROUTES = ("/files", "/uploads")
_LISTS = ("/models", "/tags")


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


async def check(
    request: Request, names: Names, patterns: Sequence[str], allow_paths: Sequence[str]
) -> None:
    """`names` are those by which it is routed. Raises GatewayError."""
    route, (path, _, query) = request.head.route, request.head.path.partition("?")
    if not _is_understood(request, path, is_opened=is_allowed_path(path, allow_paths)):
        raise GatewayError(Code.not_allowed, _UNKNOWN_ROUTE)
    in_path = _models_in_path(route, path)
    _require([*names, *in_path], patterns)
    _require(models_in_pairs(query), patterns)
    await request.take_turn()
    in_body = _models_in_body(request, is_named=bool(names.in_path))
    _require(in_body, patterns)
    # With no name, a server uses the model that it has. A provider's batch names them in a file.
    is_inference = route.api.runs_model and bool(route.api.path) and not route.api.socket_events
    plain_path = unquote(path).rstrip("/")
    is_batch = request.head.method == "POST" and plain_path.endswith("/batches")
    is_inline = plain_path.endswith("/messages/batches") and any(in_body or ())
    # Ollama would describe the model in an older field, `name`.
    must_name = is_inference or route.api.path == "/api/show"
    if (must_name and not any(names)) or (is_batch and not is_inline):
        raise GatewayError(Code.not_allowed, _UNNAMED)
    if request.upload and not route.api.path.startswith(_FILE_ROUTES):
        try:
            form = PlainForm(request.head.header("content-type"), names.in_body)
        except ValueError:
            raise GatewayError(Code.not_allowed, _UNREADABLE) from None
        request.upload = _checked(request.upload, form)


def _is_understood(request: Request, path: str, *, is_opened: bool) -> bool:
    """Whether the gateway knows where this route names its models, or the operator vouches."""
    route = request.head.route
    if is_ambiguous(path):
        return False
    if route.open_to_tenants or is_opened:
        return True
    if route.api.runs_model:
        return False
    # An unknown route may fetch or delete something, but a list there would not be filtered.
    is_list = unquote(path).rstrip("/").lower().endswith(_LISTS)
    return bool(route.api.path) or not (request.raw or request.upload or is_list)


def _models_in_path(route: Route, path: str) -> list[str]:
    # Azure AI puts /models before routes that name their model in the body.
    if path.rstrip("/") == "/models" + route.api.path:
        return []
    # The route's own model may have two segments, and is checked whole.
    found = models_in_path(path)
    if "/" in route.model and (first := route.model.partition("/")[0]) in found:
        found.remove(first)
    return found


def _models_in_body(request: Request, *, is_named: bool) -> list[str] | None:
    """Beyond the one in a multipart form. None if they cannot be read."""
    types = sum(name.lower() == "content-type" for name, _ in request.head.headers)
    if request.hides_model or types > 1:
        return None
    if request.upload:
        # A file names no model. A route that takes JSON may read it under any type.
        api = request.head.route.api
        takes_form = api.runs_model and not (api.native or api.generates)
        is_file = api.path.startswith(_FILE_ROUTES)
        return [] if is_file or (takes_form and (request.model or is_named)) else None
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


async def _checked(upload: AsyncIterator[bytes], form: PlainForm) -> AsyncIterator[bytes]:
    """Breaks a form off before anything that may name another model."""
    try:
        async for chunk in upload:
            if passed := form.feed(chunk):
                yield passed
        yield form.feed(b"", is_last=True)
    except ValueError:
        raise GatewayError(Code.not_allowed, _UNREADABLE) from None
