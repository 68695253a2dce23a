"""From a record to a request: its route and its body."""

from typing import Any, NamedTuple

from gateway.apis import paths
from gateway.apis.registry import find_route
from gateway.batching.base import Json
from gateway.cli.compare.records import InputError, listed
from gateway.config.ignorable import may_ignore
from gateway.config.profiles import PROFILES, Profile

# By the body field that holds a request's items. {} is the model.
_ROUTES = paths.BY_ITEMS_FIELD | {
    "documents": "/v1/rerank",
    "queries": "/score",
    "text_1": "/score",
    "data_1": "/score",
    "content": "/v1beta/models/{}:embedContent",
    "requests": "/v1beta/models/{}:batchEmbedContents",
}
# The routes that score documents against a query, and their names for the two.
_PAIRS = {"/rerank": ("query", "documents"), "/score": ("text_1", "text_2")}
_RESPONSES = "/v1/responses"
# These tell a Responses body from an embeddings one, which also has an `input`.
_RESPONSES_FIELDS = ("instructions", "text", "max_output_tokens", "store", "tools", "temperature")
# Where OpenAI's, Anthropic's and Gemini's batch lines keep their request.
_WRAPPERS = ("body", "params", "request")
# Data sets also call their text `input` or `prompt`. No request has these beside it.
_DATA_FIELDS = frozenset(
    {"id", "idx", "label", "labels", "output", "completion", "answer", "response", "target"}
    | {"expected", "ideal", "category", "class", "instruction", "sentiment", "chosen", "gold"}
)
# Requests have these too, beside the fields that shape their answer.
_INCIDENTAL_FIELDS = frozenset({"user", "seed", "store", "metadata", "service_tier", "keep_alive"})


class Template(NamedTuple):
    """What the command line says about the requests."""

    path: str | None = None
    model: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    profile: Profile = PROFILES["generic"]
    column: str | None = None
    label_column: str | None = None
    # None: by the file's name and content.
    format: str | None = None
    query: str | None = None

    @property
    def chat_path(self) -> str:
        return paths.MESSAGES if self.profile.kind == "anthropic" else paths.CHAT


def route_of(path: str) -> str:
    return path.partition("?")[0]


def is_path(value: object) -> bool:
    return type(value) is str and value[:1] == "/" and all("!" <= char <= "~" for char in value)


def is_request(record: Json) -> bool:
    """Whether it is a request body or a batch line, and not a row of data."""
    if any(type(record.get(name)) is dict for name in _WRAPPERS):
        return True
    field = _items_field(record)
    if field is None or (field == "content" and type(record[field]) is not dict):
        return False
    is_text = type(record[field]) is str
    if "model" in record:
        # A log of answers names its model too. vLLM's /score takes an instruction.
        return not is_text or _DATA_FIELDS.isdisjoint(record.keys() - {"instruction"})
    # A data set may call its labels anything, so beside a bare text every field must be known.
    unknown = any(map(may_ignore, record.keys() - _INCIDENTAL_FIELDS))
    return _DATA_FIELDS.isdisjoint(record) and not (unknown and is_text)


def _items_field(body: Json) -> str | None:
    if "queries" in body:
        return "queries"
    return next(filter(body.get, _ROUTES), None)


def from_request(record: Json, template: Template) -> tuple[str, Json]:
    """Raises InputError."""
    wrapper = next((name for name in _WRAPPERS if type(record.get(name)) is dict), None)
    body = record[wrapper] if wrapper else record
    if not (field := _items_field(body)):
        raise InputError(f"is not a request: it needs one of {listed(_ROUTES)}")
    if field == "messages" and type(body[field]) is not list:
        raise InputError("has messages that are not a list")
    named = {"body": record.get("url"), "params": paths.MESSAGES}.get(wrapper or "")
    path = template.path or named or _usual_path(body, field, template)
    if not is_path(path):
        raise InputError(f"has a url that is not a path such as {paths.CHAT}")
    # Whole replies are compared, and streaming does not change them.
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return path, _with_model(body, path, template.model)


def _usual_path(body: Json, field: str, template: Template) -> str:
    items = body[field]
    first: Any = items[0] if type(items) is list and items else None
    if field == "messages":
        return template.chat_path
    if field == "input":
        has_turns = type(first) is dict and "role" in first
        if has_turns or any(name in body for name in _RESPONSES_FIELDS):
            return _RESPONSES
    if "{}" not in _ROUTES[field]:
        return _ROUTES[field]
    model = template.model or (first if type(first) is dict else body).get("model")
    if type(model) is not str:
        raise InputError("names no model: give --model")
    return _ROUTES[field].format(model.removeprefix("models/"))


def _with_model(body: Json, path: str, model: str | None) -> Json:
    if not model:
        return body
    if ":" not in route_of(path).rpartition("/")[2]:
        return body | {"model": model}
    # Gemini names the model in the path, and again in each entry.
    named = {"model": f"models/{model.removeprefix('models/')}"}
    if type(entries := body.get("requests")) is list:
        return body | {"requests": [e | named if type(e) is dict else e for e in entries]}
    return body | named


def from_text(text: str, template: Template) -> tuple[str, Json]:
    """Raises InputError."""
    if not template.model:
        raise InputError("is not a JSON request: for texts, give --model")
    path = template.path or template.chat_path
    route = find_route("POST", route_of(path))
    api = route.api.on(template.profile, route.model)
    if template.system and not api.composite:
        raise InputError(f"is for {route_of(path)}, which takes no --system")
    pair = _PAIRS.get(api.path)
    if bool(pair) != bool(template.query):
        need = "which scores it against a query: give" if pair else "which takes no"
        raise InputError(f"is for {route_of(path)}, {need} --query")
    body = api.example(text, template.system)
    if pair:
        body = {pair[0]: template.query, pair[1]: [text]}
    if template.max_tokens:
        is_responses = api.output_limits[:1] == (("max_output_tokens",),)
        body["max_output_tokens" if is_responses else "max_tokens"] = template.max_tokens
    return path, _with_model(body, path, template.model)
