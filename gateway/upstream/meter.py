"""Reading token usage on the side of a reply that is only passing through."""

import re
import zlib

from gateway.batching.usage import count_tokens
from gateway.upstream.headers import READABLE_ENCODINGS

# Inside a JSON string a quote is escaped, so a model's text cannot match.
_COUNT = re.compile(
    rb'"((?:prompt|completion|total|input|output|cache_creation_input|cache_read_input)_tokens'
    rb'|prompt_eval_count|eval_count)"\s{0,8}:\s{0,8}(\d{1,9})(?=\D)'
)
_LONGEST_MATCH = 64
_MOST_INFLATED_BYTES = 2**22


class Meter:
    __slots__ = ("_counts", "_inflater", "_tail")

    def __init__(self, encoding: str = "") -> None:
        self._counts: dict[str, int] = {}
        self._tail = b""
        compressed = encoding.lower() in READABLE_ENCODINGS
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if compressed else None

    def feed(self, chunk: bytes) -> None:
        if self._inflater:
            try:
                chunk = self._inflater.decompress(chunk, _MOST_INFLATED_BYTES)
            except zlib.error:
                self._inflater = None
                return
            if self._inflater.unconsumed_tail:
                self._inflater = None
        text = self._tail + chunk
        self._tail = text[-_LONGEST_MATCH:]
        first = text.find(b'_tokens"')
        if first < 0:
            first = text.find(b'_count"')
        if first >= 0:
            # Streams repeat counts as they grow, so the last one holds.
            for name, count in _COUNT.findall(text, max(0, first - _LONGEST_MATCH)):
                self._counts[name.decode()] = int(count)

    @property
    def tokens(self) -> tuple[int | None, int]:
        """Input (None if the reply gave none) and output."""
        return count_tokens(self._counts)
