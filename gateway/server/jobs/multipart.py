"""Reading a multipart form from chunks that may be cut anywhere. No I/O.

aiohttp's reader pulls from the connection itself. An upload's chunks have to pass through the
memory budget first, and may have to be forwarded unchanged afterwards.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

from aiohttp import hdrs
from aiohttp.helpers import parse_mimetype
from aiohttp.multipart import content_disposition_filename, parse_content_disposition

_MAX_HEAD_BYTES, _MAX_PARTS = 2**13, 64


class Part(NamedTuple):
    name: str
    filename: str | None


class FormReader:
    """Its methods raise ValueError for a malformed form."""

    def __init__(self, content_type: str) -> None:
        kind = parse_mimetype(content_type)
        if kind.type != "multipart" or not (boundary := kind.parameters.get("boundary")):
            raise ValueError("not a multipart form")
        self._delimiter = b"\r\n--" + boundary.encode()
        # The first delimiter needs no line break before it.
        self._buffer = b"\r\n"
        self._part: Part | None = None
        self._parts, self._is_at_head = 0, False
        self.has_ended = False

    def feed(self, chunk: bytes) -> Iterator[tuple[Part, bytes, bool]]:
        """Pieces of parts, each with whether it is the last of its part."""
        self._buffer += chunk if not self.has_ended else b""
        while not self.has_ended and (not self._is_at_head or self._read_head()):
            data, found, rest = self._buffer.partition(self._delimiter)
            if not found:
                # Its end may be the start of a delimiter.
                cut = max(0, len(data) - len(self._delimiter))
                data, rest = data[:cut], data[cut:]
            self._buffer, self._is_at_head = rest, bool(found)
            if self._part:
                yield self._part, data, bool(found)
            if not found:
                return

    def _read_head(self) -> bool:
        """After a delimiter. False if no part's content follows yet."""
        self.has_ended = self._buffer.startswith(b"--")
        head, found, rest = self._buffer.partition(b"\r\n\r\n")
        if not self.has_ended and (len(head) > _MAX_HEAD_BYTES or self._parts > _MAX_PARTS):
            raise ValueError("too large a head, or too many parts")
        if self.has_ended or not found:
            return False
        disposition = None
        for line in head.decode(errors="replace").split("\r\n"):
            name, _, value = line.partition(":")
            if name.lower() == hdrs.CONTENT_DISPOSITION.lower():
                disposition = value.strip()
        with warnings.catch_warnings(action="ignore"):
            _, params = parse_content_disposition(disposition)
        self._part = Part(params.get("name", ""), content_disposition_filename(params))
        self._buffer, self._parts, self._is_at_head = rest, self._parts + 1, False
        return True
