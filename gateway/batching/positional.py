"""List APIs that answer with an object, one of whose fields lists the results in order."""

from collections.abc import Sequence
from typing import Any, ClassVar

from gateway.batching import raw_json
from gateway.batching.base import Json
from gateway.batching.lists import ListBatcher, ListResponse


class PositionalList(ListBatcher):
    """A row is its result, as JSON."""

    # The reply's field that holds the results, and how each of them starts.
    results: ClassVar[str]
    opening: ClassVar[bytes]
    # The reply's field that counts the whole call.
    counted: ClassVar[str] = "usage"

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields = raw_json.fields_unless_error(raw)
        rows = raw_json.by_position(fields.pop(self.results, None), count, self.opening)
        head, counts = raw_json.take_head(fields, count, self.counted)
        return ListResponse(head, rows, counts)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        start = b'{"%s":' % self.results.encode()
        return b"".join((start, raw_json.array(rows), raw_json.closing(head, counts)))
