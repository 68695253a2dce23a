"""Cohere's /embed: one list of vectors per embedding type, and an echo of the texts."""

from collections.abc import Sequence
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, BrokenResult, Json, SplitError
from gateway.batching.embeddings import vector_bytes
from gateway.batching.items import refuse_fields, require_list
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.usage import Usage, read_usage
from gateway.config.profiles import Profile

_COUNTED = ("billed_units", "tokens", "cached_tokens")
# Asked for no type, version 1 answers with a bare list of vectors, which a row keeps under this.
_UNTYPED = ""


class CohereEmbed(ListBatcher):
    """A row is (its vectors by type, its echoed text or None)."""

    name = "cohere_embed"
    field = "texts"
    shared_lists = ("embedding_types",)

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        refuse_fields(body, "images", "inputs")
        require_list(body, self.field)
        return super().to_input(body, profile)

    def row_bytes(self, shared: Json) -> int:
        types = shared.get("embedding_types")
        copies = len(types) if types and type(types) is list else 1
        return copies * vector_bytes(shared.get("output_dimension"))

    def usage_in(self, counts: Json) -> Usage | None:
        return read_usage(counts.get("meta", {}).get("billed_units"))

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields = raw_json.fields_unless_error(raw)
        embeddings = fields.pop("embeddings", None)
        if embeddings and memoryview(embeddings)[0] == ord("["):
            types = {_UNTYPED: embeddings}
        else:
            types = raw_json.decode(raw_json.OBJECT, embeddings)
        columns = {
            name: raw_json.by_position(types.pop(name), count, b'["')
            for name in list(types)
            if raw_json.is_filled(types[name])
        }
        if not columns:
            raise BrokenResult("the reply has no vectors")
        texts: Sequence[bytes | None] = [None] * count
        if raw_json.is_filled(fields.get("texts")):
            texts = raw_json.by_position(fields.pop("texts"), count, b'"')
        rows = [
            ({name: column[place] for name, column in columns.items()}, text)
            for place, text in enumerate(texts)
        ]
        meta, counts = _take_meta(fields, count)
        head, _ = raw_json.take_head(fields, count)
        return ListResponse((head, raw_json.members(types), meta), rows, counts)

    def divide(self, row: Any, index: int) -> tuple[bytes, Any]:
        vectors, text = row
        first = min(vectors)
        return vectors[first], ({first: b""} | vectors | {first: b""}, text)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        rest, unused_types, meta = head
        vectors, texts = zip(*rows, strict=True)
        if any(row.keys() != vectors[0].keys() for row in vectors):
            raise SplitError("the rows have different embedding types")
        columns = {name: raw_json.array(row[name] for row in vectors) for name in vectors[0]}
        listed = columns.get(_UNTYPED) or raw_json.braced(raw_json.members(columns) + unused_types)
        parts = [b'{"embeddings":', listed]
        if None not in texts:
            parts += (b',"texts":', raw_json.array(texts))
        if meta is not None:
            own = raw_json.encoded_members(counts.get("meta", {}))
            parts += (b',"meta":', raw_json.braced(meta + own))
        return b"".join((*parts, raw_json.closing(rest, {})))


def _take_meta(fields: raw_json.Fields, count: int) -> tuple[bytes | None, Json]:
    """Remove `meta`. Return its members that count nothing, and the counts."""
    if not raw_json.is_filled(fields.get("meta")):
        return None, {}
    meta = raw_json.decode(raw_json.OBJECT, fields.pop("meta"))
    if count > 1 and raw_json.is_filled(meta.get("warnings")):
        raise SplitError("a warning may be about one of the texts")
    raw_json.refuse_unknown_lists(meta, count)
    counts = raw_json.take_values(meta, _COUNTED)
    return raw_json.members(meta), {"meta": counts}
