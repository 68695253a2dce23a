"""OpenAI's /moderations. A list of parts gets one verdict, so only strings are items."""

from collections.abc import Sequence
from typing import Any

from gateway.formats import slices
from gateway.formats.base import Json
from gateway.formats.lists import ListFormat, Sheet

_VERDICT_BYTES = 2048


class Moderations(ListFormat):
    name = "moderations"
    field = "input"

    def row_bytes(self, shared: Json) -> int:
        return _VERDICT_BYTES

    def read(self, raw: bytes, count: int) -> Sheet:
        fields = slices.decode(slices.OBJECT, raw)
        rows = slices.by_position(fields.pop("results", None), count, b"{")
        head, counts = slices.take_head(fields, count, "usage")
        return Sheet(head, rows, counts)

    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        return b"".join((b'{"results":', slices.array(rows), slices.closing(head, counts)))
