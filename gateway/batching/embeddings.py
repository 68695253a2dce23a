"""OpenAI's /embeddings, which most providers and servers also speak."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, BrokenResult, Json, SplitError
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.items import refuse_fields
from gateway.batching.lists import TOKENS_HEADER, ListBatcher, ListResponse
from gateway.batching.raw_json import Fields
from gateway.config.profiles import Profile

TEI_HEADERS = (TOKENS_HEADER, "x-compute-characters")

_USUAL_DIMENSIONS = 1536


def vector_bytes(dimensions: Any, *, packed: bool = False) -> int:
    """The expected size of one vector as JSON numbers, or packed as base64."""
    valid = type(dimensions) is int and 0 < dimensions <= 2**16
    numbers: int = dimensions if valid else _USUAL_DIMENSIONS
    return 64 + numbers * (6 if packed else 20)


class _UsualReply(msgspec.Struct, forbid_unknown_fields=True):
    data: list[Fields]
    id: Raw = Raw()
    object: Raw = Raw()
    created: Raw = Raw()
    model: Raw = Raw()
    usage: Raw = Raw()


_USUAL_REPLY = msgspec.json.Decoder(_UsualReply)


def _fields_and_rows(raw: bytes) -> tuple[Fields, list[Fields]]:
    """A reply with only the usual fields takes one pass over its vectors, and any other more."""
    try:
        known = msgspec.structs.asdict(raw_json.decode(_USUAL_REPLY, raw))
    except SplitError:
        fields = raw_json.fields_unless_error(raw)
        data = fields.pop("data", None)
        return fields, raw_json.decode(raw_json.OBJECTS, data) if raw_json.is_filled(data) else []
    rows = known.pop("data")
    return {name: value for name, value in known.items() if value}, rows


class Embeddings(ListBatcher):
    name = "embeddings"
    field = "input"
    takes_tokens = True
    counted_headers = TEI_HEADERS

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        # Late chunking (Jina) embeds each item in the context of the others in its list.
        refuse_fields(body, "late_chunking")
        if "messages" in body:
            raise Unbatchable(Obstacle.FIELD, "messages")
        return super().to_input(body, profile)

    def row_bytes(self, shared: Json) -> int:
        packed = shared.get("encoding_format") == "base64"
        return vector_bytes(shared.get("dimensions"), packed=packed)

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields, rows = _fields_and_rows(raw)
        if not rows:
            raise BrokenResult("the reply has no vectors")
        rows = raw_json.in_index_order(rows, count)
        raw_json.refuse_broken(bytes(row.get("embedding", b"null")) for row in rows)
        head, counts = raw_json.take_head(fields, count, "usage")
        return ListResponse(head, list(map(raw_json.members, rows)), counts)

    def divide(self, row: Any, index: int) -> tuple[bytes, Any]:
        return b'{"index":%d%s}' % (index, row), b""

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        parts = [b'{"data":[']
        for index, row in enumerate(rows):
            parts += (b'},{"index":%d' % index if index else b'{"index":0', row)
        parts += (b"}]", raw_json.closing(head, counts))
        return b"".join(parts)
