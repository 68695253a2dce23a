"""Server-sent events, read from bytes that may be cut anywhere."""

import re
from codecs import BOM_UTF8
from typing import NamedTuple

from gateway.batching.base import SplitError

MAX_EVENT_BYTES = 4 * 2**20
DONE = b"data: [DONE]\n\n"

_LINE_END = re.compile(rb"\r\n|\n|\r")


class Event(NamedTuple):
    name: bytes
    data: bytes


def encode_event(data: bytes, name: bytes = b"") -> bytes:
    head = b"event: " + name + b"\n" if name else b""
    return head + b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"


class EventReader:
    def __init__(self) -> None:
        self._line = bytearray()
        self._name = b""
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._after_cr = False
        self._at_start = True

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes. Comments are dropped."""
        if not chunk:
            return []
        skip = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        *ended, rest = _LINE_END.split(chunk[1:] if skip else chunk)
        events = []
        for tail in ended:
            line = bytes(self._line) + tail
            self._line.clear()
            self._check_size(len(line))
            if self._at_start:
                line, self._at_start = line.removeprefix(BOM_UTF8), False
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
                self._data_bytes += len(line)
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif not line:
                if self._data:
                    events.append(Event(self._name, b"\n".join(self._data)))
                self._name, self._data, self._data_bytes = b"", [], 0
        self._line += rest
        self._check_size(len(self._line))
        return events

    def _check_size(self, line_bytes: int) -> None:
        if line_bytes + self._data_bytes > MAX_EVENT_BYTES:
            raise SplitError("an event is too large")
