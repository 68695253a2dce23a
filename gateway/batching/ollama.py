"""Ollama's /api/embed."""

from collections.abc import Sequence
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import Json
from gateway.batching.embeddings import vector_bytes
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.usage import Usage, read_usage


class OllamaEmbed(ListBatcher):
    name = "ollama_embed"
    field = "input"

    def row_bytes(self, shared: Json) -> int:
        return vector_bytes(shared.get("dimensions"))

    def usage_in(self, counts: Json) -> Usage | None:
        return read_usage(counts)

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields = raw_json.fields_unless_error(raw)
        rows = raw_json.by_position(fields.pop("embeddings", None), count, b"[")
        # The durations are not shared out: every member waited for the whole call.
        head, counts = raw_json.take_head(fields, count, "prompt_eval_count")
        return ListResponse(head, rows, counts)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        return b"".join((b'{"embeddings":', raw_json.array(rows), raw_json.closing(head, counts)))
