"""OpenAI's /moderations. A list of parts gets one verdict, so only strings are items."""

from gateway.batching.base import Json
from gateway.batching.positional import PositionalList

_VERDICT_BYTES = 2048


class Moderations(PositionalList):
    name = "moderations"
    field = "input"
    results, opening = "results", b"{"

    def row_bytes(self, shared: Json) -> int:
        return _VERDICT_BYTES
