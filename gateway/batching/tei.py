"""Text Embeddings Inference, whose replies are bare lists, with the counts in headers."""

import re
from collections.abc import Sequence
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, Json
from gateway.batching.classify import LABELS_BYTES
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.embeddings import TEI_HEADERS, vector_bytes
from gateway.batching.items import Items, is_text
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.tokens import estimate_tokens
from gateway.config.profiles import Profile

# A few hundred terms, each with its index and weight.
_SPARSE_BYTES = 8192
_UNNESTED = re.compile(rb"\s*\[\s*\{")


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


class TeiEmbedSparse(TeiEmbed):
    name = "tei_embed_sparse"

    def row_bytes(self, shared: Json) -> int:
        return _SPARSE_BYTES


class TeiPredict(TeiEmbed):
    """An item is a list of one text, or of a pair. Only a list of such lists is a batch.

    `BatchInput.extra` says whether the caller sent a batch, and so expects a list of results.
    """

    name = "tei_predict"
    has_plain_items = False

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        batch_input = super().to_input(body, profile)
        batch_input.extra = _is_batch(body[self.field])
        return batch_input

    def take_items(self, fields: Json) -> Items:
        value = fields.pop(self.field, None)
        items = value if _is_batch(value) else [[value] if type(value) is str else value]
        for item in items:
            if type(item) is not list or len(item) not in (1, 2) or not all(map(is_text, item)):
                raise Unbatchable(Obstacle.ITEMS, self.field)
        return Items(items, "text", [sum(map(estimate_tokens, item)) for item in items])

    def row_bytes(self, shared: Json) -> int:
        return LABELS_BYTES

    def read(self, raw: bytes, count: int) -> ListResponse:
        # A request that is no batch and went alone is answered with its one row.
        return super().read(raw_json.array([raw.strip()]) if _UNNESTED.match(raw) else raw, count)

    def reply_for(self, asked: BatchInput, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        return self.write(head, rows, counts) if asked.extra else bytes(rows[0])


def _is_batch(inputs: Any) -> bool:
    return type(inputs) is list and bool(inputs) and type(inputs[0]) is list
