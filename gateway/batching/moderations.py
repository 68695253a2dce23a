"""OpenAI's /moderations. A list of parts gets one verdict, so only strings are items."""

from collections.abc import Sequence
from typing import Any

from gateway.batching import raw_json
from gateway.batching.base import Json
from gateway.batching.lists import ListBatcher, ListResponse

_VERDICT_BYTES = 2048


class Moderations(ListBatcher):
    name = "moderations"
    field = "input"

    def row_bytes(self, shared: Json) -> int:
        return _VERDICT_BYTES

    def read(self, raw: bytes, count: int) -> ListResponse:
        fields = raw_json.fields_unless_error(raw)
        rows = raw_json.by_position(fields.pop("results", None), count, b"{")
        head, counts = raw_json.take_head(fields, count, "usage")
        return ListResponse(head, rows, counts)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        return b"".join((b'{"results":', raw_json.array(rows), raw_json.closing(head, counts)))
