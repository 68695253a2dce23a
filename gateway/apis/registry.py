"""Finding the `Api` record for a method and a path."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from gateway.apis import (
    anthropic,
    cohere,
    gemini,
    mistral,
    ollama,
    openai,
    self_hosted,
    tei,
    voyage,
)
from gateway.apis.base import GEMINI_KEY, Api

APIS: tuple[Api, ...] = (
    *openai.APIS,
    *anthropic.APIS,
    *gemini.APIS,
    *cohere.APIS,
    *mistral.APIS,
    *voyage.APIS,
    *ollama.APIS,
    *tei.APIS,
    *self_hosted.APIS,
)
# Any other route is limited, settled on its top-level `usage`, and never merged.
UNKNOWN = Api(
    "",
    stateful=True,
    open_to_tenants=False,
    output_limits=openai.OUTPUT_LIMITS,
    key_headers=GEMINI_KEY,
)
# A browser's question about another request. Anyone may ask it, so it goes with no key.
PREFLIGHT = Api("", frozenset({"OPTIONS"}), runs_model=False, takes_key=False)
# These methods list, poll, download and delete.
_NO_MODEL_METHODS = ("GET", "HEAD", "OPTIONS", "DELETE")

_NAME = r"[\w-][\w.:@-]*"
_PLACEHOLDERS = {
    "{model}": rf"(?P<model>{_NAME}(/{_NAME})?)",
    "{id}": _NAME,
    "{rest}": rf"(/{_NAME})*",
}
_DEPLOYMENT = re.compile(rf"/openai/deployments/({_NAME})", re.ASCII)
# What providers and servers put before a route.
_KNOWN_PREFIX = re.compile(
    rf"{_DEPLOYMENT.pattern}|(/(?!v\d)[a-z]+)?/v\d[a-z0-9]*(/openai)?|/openai|/api|"
    r"|/models|/providers/mistral/azure",
    re.ASCII,
)
# Vertex AI keeps its administration under the same prefix, so only these routes may follow it.
_VERTEX_PREFIX = re.compile(
    rf"(/v\d[a-z0-9]*)?(/projects/{_NAME}/locations/{_NAME})?(/publishers/{_NAME}"
    r"(?=/models/)|/endpoints/openapi(?=/chat/completions\Z)|(?=/endpoints/|/interactions\Z))",
    re.ASCII,
)
# Servers differ on what these mean, so a path with one may not go where it seems to.
_AMBIGUOUS = re.compile(r"/\.\.?(/|$)|//|[\\;%?#\x00-\x20]")
_MAX_MATCHED_CHARS = 1024


class Route(NamedTuple):
    """What a request's method and path say."""

    api: Api
    # The model or Azure deployment that the path names; "" if it names none.
    model: str
    # Tenants may call it with a key that the gateway holds.
    open_to_tenants: bool


def _compile(api: Api) -> re.Pattern[str]:
    pattern = re.sub(r"\{\w+\}", lambda found: _PLACEHOLDERS[found[0]], api.path)
    return re.compile(pattern + r"\Z", re.ASCII)


_PATTERNS = [(_compile(api), api, api.path.rpartition("/")[2]) for api in APIS]
# By a path's last segment, the records that may match it. Under "" are those that may match any.
_CANDIDATES = {
    segment: [(pattern, api) for pattern, api, last in _PATTERNS if last == segment or "{" in last]
    for segment in ("", *(last for _, _, last in _PATTERNS))
}


def is_ambiguous(raw_path: str) -> bool:
    return bool(_AMBIGUOUS.search(unquote(raw_path)))


def is_allowed_path(raw_path: str, allowed: Sequence[str]) -> bool:
    """Whether ALLOW_PATHS opens this path to tenants."""
    path = unquote(raw_path).removesuffix("/")
    return not is_ambiguous(raw_path) and any(
        fnmatchcase(path, pattern) or path.startswith(pattern.rstrip("/") + "/")
        for pattern in allowed
    )


def _is_known_prefix(path: str, end: int) -> bool:
    if _KNOWN_PREFIX.fullmatch(path, 0, end):
        return True
    vertex = _VERTEX_PREFIX.match(path)
    return vertex is not None and vertex.end() == end


def find_route(method: str, raw_path: str) -> Route:
    """`raw_path` has no query. Of the records that match, the one that matches the most wins."""
    route = _match(method, raw_path)
    if route.api.key_headers and "/openai/" in raw_path:
        # A provider's copy of OpenAI's API takes its key as OpenAI does.
        return route._replace(api=replace(route.api, key_headers={}))
    return route


def _match(method: str, raw_path: str) -> Route:
    path = unquote(raw_path).removesuffix("/")
    start = max(0, len(path) - _MAX_MATCHED_CHARS)
    candidates = _CANDIDATES.get(path.rpartition("/")[2], _CANDIDATES[""])
    matches = [(found, api) for each, api in candidates if (found := each.search(path, start))]
    matches.sort(key=lambda match: match[0].start())
    usable = [(found, api) for found, api in matches if method in api.methods]
    # An ending is enough to merge and meter a request, but not to trust it with a key or to exempt
    # it from the limits: /v1/threads/x/embeddings ends like an inference route.
    certain = [
        api
        for found, api in usable
        if _is_known_prefix(path, found.start()) and not is_ambiguous(raw_path)
    ]
    deployment = _DEPLOYMENT.search(path)
    model = deployment[1] if deployment else ""
    is_exempt = not any(api.runs_model for api in certain)
    for found, api in usable:
        if api.runs_model or (is_exempt and api in certain):
            model = found.groupdict().get("model", model)
            return Route(api, model, any(each.open_to_tenants for each in certain))
    error_shape = matches[0][1].error_shape if matches else UNKNOWN.error_shape
    runs_model = method not in _NO_MODEL_METHODS
    return Route(replace(UNKNOWN, runs_model=runs_model, error_shape=error_shape), model, False)
