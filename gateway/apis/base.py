"""The `Api` record: all that the gateway knows about one route."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from gateway.apis.error_shapes import ErrorShape, openai_error
from gateway.apis.models import MAX_MODEL_CHARS
from gateway.apis.usage import FieldPath, UsageFormat
from gateway.batching.base import Batcher, Json
from gateway.batching.details import Detail, Obstacle
from gateway.batching.tokens import estimate_body, estimate_output
from gateway.batching.usage import Usage
from gateway.config.profiles import Profile

READ = frozenset({"GET", "HEAD"})
WRITE = frozenset({"POST"})
# Not an HTTP method: the registry's name for a GET that asks for a WebSocket.
WEBSOCKET = "WEBSOCKET"
# Gemini's native routes take a bearer token for an OAuth one, and refuse an API key there.
GEMINI_KEY = {"gemini": "x-goog-api-key"}
_GOOGLE_OAUTH_PREFIX = "ya29."

Example = Callable[[str, str | None], Json]


class SocketEvents(NamedTuple):
    """The types of the WebSocket messages that mark a response's life."""

    # The client asks for a response.
    request: str
    # The upstream has begun one, asked or not.
    started: str
    ended: frozenset[str]
    # It answers a request that was refused. Some APIs also end a started response with it.
    error: str = "error"
    error_ends_response: bool = False


class _ErrorDetail(msgspec.Struct):
    event_id: Any = None


class SocketEvent(msgspec.Struct):
    """What the gateway reads of a WebSocket message."""

    type: str = ""
    event_id: Any = None
    error: _ErrorDetail | str | None = None

    def answers(self, event_id: Any) -> bool:
        """Whether this error may be about the client's event with that id."""
        return not isinstance(self.error, _ErrorDetail) or self.error.event_id in (None, event_id)


_decode_event = msgspec.json.Decoder(SocketEvent).decode


def read_event(message: str) -> SocketEvent:
    try:
        return _decode_event(message)
    except (ValueError, RecursionError):
        return SocketEvent()


class Native(NamedTuple):
    """How one kind of upstream batches a route whose path others use for other shapes."""

    batcher: Batcher
    example: Example


@dataclass(frozen=True, slots=True, eq=False)
class Api:
    # How the path ends. {model} is a model's name, and {rest} is any further segments, or none.
    path: str
    methods: frozenset[str] = WRITE
    # Its name in OpenTelemetry's GenAI conventions; "" if it has none.
    operation: str = ""
    # False: it takes no slot and spends no tokens.
    runs_model: bool = True
    # The upstream may keep something that a later request names.
    stateful: bool = False
    # Its response lists models, of which a tenant is shown those that it may use.
    lists_models: bool = False
    # Tenants may call it with a key that the gateway holds.
    open_to_tenants: bool = True
    # False: it is sent without the key that the gateway holds.
    takes_key: bool = True
    # The fields that may limit its output, in order of precedence.
    output_limits: tuple[FieldPath, ...] = ()
    # It writes text even when it is given no limit.
    generates: bool = False
    usage: UsageFormat = field(default_factory=UsageFormat)
    error_shape: ErrorShape = openai_error
    # By kind of upstream: the header for a held key, where that is not the profile's.
    key_headers: Mapping[str, str] = field(default_factory=dict)
    # For the gateway's own requests: a body about one text, with a system prompt if the API has a
    # composite batcher, and the headers that it must have.
    example: Example = lambda text, _: {"input": text}
    required_headers: tuple[tuple[str, str], ...] = ()
    native: Batcher | None = None
    # By kind of upstream, in place of `native` and `example`. `on` applies it.
    native_on: Mapping[str, Native] = field(default_factory=dict)
    composite: Batcher | None = None
    socket_events: SocketEvents | None = None
    # What a request is told when its route is what keeps it from merging.
    detail: Detail = field(init=False)

    def __post_init__(self) -> None:
        ending = self.path.removesuffix("{rest}") or "unknown"
        object.__setattr__(self, "detail", Detail(Obstacle.ROUTE, ending))

    def on(self, profile: Profile, model: str = "") -> "Api":
        """This route as that kind of upstream serves it. `model` is the one that the path names."""
        if own := self.native_on.get(profile.kind):
            return replace(self, native=own.batcher.for_model(model), example=own.example)
        return self

    def estimate(self, body: bytes, fields: Json | None) -> Usage:
        """The tokens of a request that no batcher has read. `fields` is the parsed body."""
        limit = self._output_limit(fields)
        output_tokens = estimate_output(limit) if limit or self.generates else 0
        return Usage(estimate_body(body), output_tokens, estimated=True)

    @property
    def essential_names(self) -> tuple[str, ...]:
        """The top-level fields that `essentials` reads."""
        return ("model", *(path[0] for path in self.output_limits))

    def essentials(self, fields: Json) -> Json:
        """All that routing and `estimate` need of a parsed body, in a bounded size."""
        limit = self._output_limit(fields)
        kept = _placed_at(self.output_limits[0], limit) if limit else {}
        if type(model := fields.get("model")) is str:
            kept["model"] = model[:MAX_MODEL_CHARS]
        return kept

    def _output_limit(self, fields: Json | None) -> int | None:
        for path in self.output_limits:
            if type(limit := _value_at(fields, path)) is int and limit > 0:
                return limit
        return None

    def key_header(self, profile: Profile, key: str, *, native: bool = True) -> tuple[str, str]:
        """The header that carries a held key. Under a provider's /openai, no route is `native`."""
        name = profile.auth_header
        if self.key_headers and native and not key.startswith(_GOOGLE_OAUTH_PREFIX):
            name = self.key_headers.get(profile.kind, name)
        return ("Authorization", f"Bearer {key}") if name == "authorization" else (name, key)


def _placed_at(path: FieldPath, value: Any) -> Json:
    return {path[0]: _placed_at(path[1:], value) if path[1:] else value}


def _value_at(value: Any, path: FieldPath) -> Any:
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value
