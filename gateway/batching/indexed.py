"""List APIs that answer as OpenAI's embeddings do: `data` has one row for each item, numbered."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from gateway.batching import raw_json
from gateway.batching.base import BrokenResult, Json, SplitError
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.raw_json import Fields


class _UsualReply(msgspec.Struct, forbid_unknown_fields=True):
    data: list[Fields]
    id: Raw = Raw()
    object: Raw = Raw()
    created: Raw = Raw()
    model: Raw = Raw()
    usage: Raw = Raw()


_USUAL_REPLY = msgspec.json.Decoder(_UsualReply)


def fields_and_rows(raw: bytes, count: int) -> tuple[Fields, list[Fields]]:
    """A reply's other fields, and its rows in the items' order. Raises SplitError."""
    try:
        # A reply with only the usual fields takes one pass over its rows, and any other more.
        known = msgspec.structs.asdict(raw_json.decode(_USUAL_REPLY, raw))
        rows = known.pop("data")
        fields = {name: value for name, value in known.items() if value}
    except SplitError:
        fields = raw_json.fields_unless_error(raw)
        data = fields.pop("data", None)
        rows = raw_json.decode(raw_json.OBJECTS, data) if raw_json.is_filled(data) else []
    if not rows:
        raise BrokenResult("the reply has no results")
    return fields, raw_json.in_index_order(rows, count)


class IndexedList(ListBatcher):
    """A row is its members but for `index`, as JSON."""

    # The field of a row that holds its result.
    result: ClassVar[str]

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields, rows = fields_and_rows(raw, count)
        result = self.result
        raw_json.refuse_broken(bytes(row.get(result, b"null")) for row in rows)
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
