"""Text Embeddings Inference's /embed: a bare list of vectors, with the counts in headers."""

from collections.abc import Sequence
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import Json
from gateway.batching.embeddings import TEI_HEADERS, vector_bytes
from gateway.batching.lists import ListBatcher, ListResponse


class TeiEmbed(ListBatcher):
    name = "tei_embed"
    field = "inputs"
    takes_tokens = True
    counted_headers = TEI_HEADERS

    def row_bytes(self, shared: Json) -> int:
        return vector_bytes(shared.get("dimensions"))

    def read(self, raw: bytes, count: int) -> ListResponse:
        if raw.startswith(b"{"):
            raw_json.fields_unless_error(raw)
        return ListResponse(b"", raw_json.by_position(raw, count, b"["), {})

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        return raw_json.array(rows)
