"""Which requests stream. A job's result is one JSON document, so none of its requests may."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.apis.base import Api
from gateway.batching.raw_json import Fields

_STREAM_FIELDS = ("stream", "stream_options")
# Ollama's.
_STREAMS_UNLESS_TOLD = ("/api/chat", "/api/generate")


def always_streams(api: Api) -> bool:
    return "stream" in api.path.lower()


def asks_for_stream(api: Api, fields: Mapping[str, Any]) -> bool:
    if api.path in _STREAMS_UNLESS_TOLD:
        return fields.get("stream") is not False
    return bool(fields.get("stream")) or fields.get("stream_format") == "sse"


def without_streaming(api: Api, fields: Fields) -> bytes | None:
    """The body as it must be sent, or None if it can stay as it is."""
    if api.path in _STREAMS_UNLESS_TOLD:
        return msgspec.json.encode({**fields, "stream": False})
    if fields.keys().isdisjoint(_STREAM_FIELDS):
        return None
    kept = {name: value for name, value in fields.items() if name not in _STREAM_FIELDS}
    return msgspec.json.encode(kept)
