"""OpenAI's /embeddings, which most providers and servers also speak."""

from collections.abc import Sequence
from typing import Any

from gateway.formats import slices
from gateway.formats.base import Job, Json, SplitError
from gateway.formats.lists import TOKENS_HEADER, ListFormat, Sheet
from gateway.upstream.profiles import Profile

TEI_HEADERS = (TOKENS_HEADER, "x-compute-characters")

_USUAL_DIMENSIONS = 1536


def vector_bytes(dimensions: Any, *, packed: bool = False) -> int:
    """The expected size of one vector as JSON numbers, or packed as base64."""
    valid = type(dimensions) is int and 0 < dimensions <= 2**16
    numbers: int = dimensions if valid else _USUAL_DIMENSIONS
    return 64 + numbers * (6 if packed else 20)


class Embeddings(ListFormat):
    name = "embeddings"
    field = "input"
    takes_tokens = True
    counted_headers = TEI_HEADERS

    def recognise(self, body: Json, profile: Profile) -> Job | None:
        # Late chunking (Jina) embeds each item in the context of the others in its list.
        if body.get("late_chunking") or "messages" in body:
            return None
        return super().recognise(body, profile)

    def row_bytes(self, shared: Json) -> int:
        packed = shared.get("encoding_format") == "base64"
        return vector_bytes(shared.get("dimensions"), packed=packed)

    def read(self, raw: bytes, count: int) -> Sheet:
        fields = slices.decode(slices.OBJECT, raw)
        rows = slices.in_index_order(slices.decode(slices.OBJECTS, fields.pop("data", None)), count)
        if not all("embedding" in row for row in rows):
            raise SplitError("a row has no embedding")
        head, counts = slices.take_head(fields, count, "usage")
        return Sheet(head, list(map(slices.members, rows)), counts)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        parts = [b'{"data":[']
        for index, row in enumerate(rows):
            parts += (b'},{"index":%d' % index if index else b'{"index":0', row)
        parts += (b"}]", slices.closing(head, counts))
        return b"".join(parts)
