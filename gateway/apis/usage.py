"""Reading token usage from where an API puts it, on the side of a response that passes through.

A model's own output may look like usage, so a count is believed only at its exact place in the
document. Memory is bounded: of a long document or event, only the start and the end are kept.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import islice
from typing import Any

import msgspec

from gateway.batching import raw_json
from gateway.batching.base import Json
from gateway.batching.tokens import BYTES_PER_TOKEN
from gateway.batching.usage import Usage, add_usage, read_usage

# The names that lead from the top of a JSON object to a value.
FieldPath = tuple[str, ...]

# A stream is scanned a block at a time, which costs less than an event at a time.
_BLOCK_BYTES = 2**14
# What is kept of each end of a long document.
_WINDOW_BYTES = 2**16
# Fields with the right name that are examined at each end.
_MAX_CANDIDATES = 8
_UNREADABLE = (ValueError, RecursionError)
_STREAM_TYPES = ("stream", "ndjson", "jsonl")
_decode_prefix = json.JSONDecoder().raw_decode


class UsageFormat:
    """Where an API reports usage, in a whole response and in the events of a stream."""

    def __init__(
        self,
        paths: tuple[FieldPath, ...] = (("usage",),),
        *,
        header: str = "",
        text_fields: tuple[str, ...] = (),
        renamed: Mapping[str, str] | None = None,
        sums_lists: bool = False,
    ) -> None:
        """Each path leads to an object of counts, or to one count.

        `header` counts the input. `text_fields` hold generated text, which gives an estimate.
        `renamed` gives the usual name of each count that has one of this API's own.
        With `sums_lists`, a list holds one result for each item, and each has its own counts.
        """
        self.paths, self.header = paths, header
        self._renamed, self._sums_lists = renamed, sums_lists
        self.marker = _field_pattern(tuple(path[-1] for path in paths), r"(?=[{\d])")
        self.text = text_fields and _field_pattern(text_fields, r'"((?:[^"\\]++|\\.)++)"')

    def counts_in(self, document: bytes) -> Json:
        """The counts in one JSON object. A list is read as a stream of objects, unless summed."""
        counts: Json = {}
        try:
            is_list = document.startswith(b"[")
            if is_list and self._sums_lists:
                items = map(bytes, raw_json.ARRAY.decode(document))
                return reduce(add_usage, map(self.counts_in, items), counts)
            for each in raw_json.ARRAY.decode(document) if is_list else (document,):
                top = raw_json.OBJECT.decode(each)
                for path in self.paths:
                    if path[0] in top and (value := _value_at(top, path)) is not None:
                        counts = _updated(
                            counts, value if type(value) is dict else {path[-1]: value}
                        )
        except _UNREADABLE:
            pass
        if self._renamed:
            return {self._renamed.get(name, name): count for name, count in counts.items()}
        return counts

    def counts_at_ends(self, start: bytes, end: bytes) -> Json:
        """The counts in a document whose middle is missing.

        A field's depth is proved by completing the JSON around it: that parses only if it is right.
        """
        counts: Json = {}
        opening = b"[" if start.startswith(b"[") else b""
        if opening and self._sums_lists:
            # The estimate is nearer than the counts of the few items at the ends.
            return counts
        for match in islice(self.marker.finditer(start), _MAX_CANDIDATES):
            with contextlib.suppress(*_UNREADABLE):
                value, _ = _decode_prefix(start[match.end() :].decode(errors="ignore"))
                closed = start[: match.end()] + msgspec.json.encode(value)
                for path in self.paths:
                    counts |= self.counts_in(closed + b"}" * len(path))
        for match in list(self.marker.finditer(end))[-_MAX_CANDIDATES:]:
            for path in self.paths:
                parents = "".join(f'{{"{name}":' for name in path[:-1]).encode()
                counts |= self.counts_in(b"%s%s{%s" % (opening, parents, end[match.start() :]))
        return counts


def _field_pattern(names: tuple[str, ...], value: str) -> re.Pattern[bytes]:
    return re.compile(rf'"(?:{"|".join(dict.fromkeys(names))})"\s*+:\s*+{value}'.encode())


def _value_at(top: raw_json.Fields, path: FieldPath) -> Any:
    raw = top.get(path[0])
    for name in path[1:]:
        is_object = raw is not None and memoryview(raw)[0] == ord("{")
        raw = raw_json.OBJECT.decode(raw).get(name) if raw and is_object else None
    return None if raw is None else raw_json.VALUE.decode(raw)


def _updated(counts: Json, later: Json) -> Json:
    """A null in a stream's later event does not take back an earlier count."""
    if not counts:
        return later
    return counts | {name: count for name, count in later.items() if count is not None}


class UsageReader:
    """Takes a response's decoded bytes, cut anywhere."""

    __slots__ = (
        *("_chunks", "_counts", "_format", "_is_stream", "_size", "_start"),
        *("_text_bytes", "_texts"),
    )

    def __init__(self, usage_format: UsageFormat, headers: Mapping[str, str]) -> None:
        self._format = usage_format
        content_type = headers.get("Content-Type", "")
        self._is_stream = content_type != "application/json" and any(
            word in content_type for word in _STREAM_TYPES
        )
        # Streams repeat their counts as they grow, so the last of each name holds.
        self._counts: Json = {}
        if usage_format.header and (count := headers.get(usage_format.header, "")[:10]).isdecimal():
            self._counts["input_tokens"] = int(count)
        self._chunks: list[bytes] = []
        self._size = self._texts = self._text_bytes = 0
        # The start of the present document or line, once that has outgrown the window.
        self._start = b""

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _BLOCK_BYTES:
            self._scan(b"".join(self._chunks))

    def finish(self) -> Usage | None:
        """What the upstream reported. Call it once, at the end."""
        rest = b"".join(self._chunks)
        if self._has_lines(rest):
            self._scan(rest + b"\n")
        else:
            self._read_document(rest)
            if not self._counts:
                self._measure_text(rest)
        return read_usage(self._counts)

    @property
    def estimated_output(self) -> int | None:
        """The tokens of the text that went by, after `finish`. None if the API writes no text."""
        if not self._format.text:
            return None
        return max(self._texts, self._text_bytes // BYTES_PER_TOKEN)

    def _has_lines(self, text: bytes) -> bool:
        """Some servers label a stream of events as JSON, or not at all."""
        self._is_stream = self._is_stream or (
            not self._start and text.startswith((b"data:", b"event:", b":"))
        )
        return self._is_stream

    def _scan(self, text: bytes) -> None:
        if self._has_lines(text) and b"\n" in text:
            lines, _, text = text.rpartition(b"\n")
            if self._start:
                end, _, lines = lines.partition(b"\n")
                self._read_document(end)
            self._measure_text(lines)
            for line in self._lines_with_usage(lines):
                self._read_document(line)
        if len(text) > 2 * _WINDOW_BYTES:
            self._start, text = self._start or text[:_WINDOW_BYTES], text[-_WINDOW_BYTES:]
        self._chunks, self._size = [text], 0

    def _lines_with_usage(self, lines: bytes) -> Iterator[bytes]:
        end = 0
        while match := self._format.marker.search(lines, end):
            start = lines.rfind(b"\n", 0, match.start()) + 1
            end = lines.find(b"\n", match.end()) % (len(lines) + 1)
            yield lines[start:end]

    def _read_document(self, text: bytes) -> None:
        start, self._start = self._start, b""
        opening = (start or text).removeprefix(b"data:").lstrip()
        counts = {} if start else self._format.counts_in(opening)
        # The ends also serve when the middle is not strict JSON, as with a logprob of -Infinity.
        if start or not (counts or (self._is_stream and b"Infinity" not in text)):
            counts = self._format.counts_at_ends(opening, text)
        self._counts = _updated(self._counts, counts)

    def _measure_text(self, text: bytes) -> None:
        if self._format.text:
            found = self._format.text.findall(text)
            self._texts += len(found)
            self._text_bytes += sum(map(len, found))
