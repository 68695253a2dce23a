"""Reading a batch's input file: cutting it into lines, checking each, and ordering them. No I/O."""

import hashlib
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator

import msgspec
import orjson
from msgspec import Raw

from gateway.apis.base import Api
from gateway.batching import density, raw_json
from gateway.batching.lists import ListBatcher
from gateway.config.settings import MB
from gateway.jobs.records import NewLine, Problem
from gateway.jobs.streams import without_streaming

MAX_LINES = 100_000
MAX_FILE_BYTES = 256 * MB
_MAX_CUSTOM_ID_BYTES = 2048
_PROMPT_FIELDS = ("system", "instructions", "messages", "contents", "input", "prompt")
# Lines are grouped by a short start of their prompt, and within that by a longer one.
_PREFIX_BYTES = (256, 4096)
_RANK_BITS = 20
_MAX_RANKED = 2**14
_FORMAT = "The file must be UTF-8, with one JSON object a line."


class BadFile(Exception):
    def __init__(self, code: str, message: str, line: int | None, param: str | None = None) -> None:
        self.problem = Problem(code, message, line, param)


class Splitter:
    """Cuts bytes that arrive in chunks into lines."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._parts = max_bytes, list[bytes]()
        # Of the unfinished line, including what was not kept.
        self._size = 0

    @property
    def held_bytes(self) -> int:
        return self._size if self._parts else 0

    def feed(self, chunk: bytes) -> Iterator[bytes | None]:
        """None stands for a line that is too long. An empty chunk ends the last line."""
        *ends, rest = (chunk or b"\n").split(b"\n")
        for end in ends:
            line = b"".join((*self._parts, end)) if self._parts else end
            is_too_long = self._size + len(end) > self._max_bytes
            self._parts, self._size = [], 0
            yield None if is_too_long else line
        self._size += len(rest)
        if self._size > self._max_bytes:
            self._parts = []
        elif rest:
            self._parts.append(rest)


class _Row(msgspec.Struct):
    custom_id: Raw = Raw()
    method: Raw = Raw()
    url: Raw = Raw()
    body: Raw = Raw()


_decode_row = msgspec.json.Decoder(_Row).decode
_decode_text = msgspec.json.Decoder(str).decode


def _text(value: Raw) -> str:
    try:
        return _decode_text(value)
    except ValueError:
        return ""


class InputFile:
    """The same bytes always give the same lines, so a validation can be resumed."""

    def __init__(self, endpoint: str, api: Api, max_line_bytes: int) -> None:
        self._endpoint, self._api, self._max_line_bytes = endpoint, api, max_line_bytes
        self.splitter, self._order = Splitter(max_line_bytes), _Order(api)
        self._number = 0
        # Digests, which bound the memory that long ids take.
        self._custom_ids: set[bytes] = set()

    def feed(self, chunk: bytes) -> list[NewLine]:
        """An empty chunk ends the file. Raises BadFile."""
        lines = []
        for text in self.splitter.feed(chunk):
            self._number += 1
            if text is None:
                limit = f"{self._max_line_bytes / MB:.3g} MB"
                raise self._bad("invalid_request", f"This line is over the limit of {limit}.")
            if text := text.removeprefix(BOM_UTF8).strip():
                lines.append(self._read(text))
        if not (chunk or self._custom_ids):
            raise BadFile("empty_file", "The file has no requests.", None)
        return lines

    def _bad(self, code: str, message: str, param: str | None = None) -> BadFile:
        return BadFile(code, message, self._number, param)

    def _unreadable(self, error: Exception) -> BadFile:
        """The parser's message gives the cause and usually its offset, and quotes no text."""
        return self._bad("invalid_json_line", f"This line cannot be read: {error}. {_FORMAT}")

    def _read(self, text: bytes) -> NewLine:
        try:
            if not text.isascii():
                text.decode()
            row = _decode_row(text)
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None
        custom_id = self._new_custom_id(row.custom_id)
        if row.method and _text(row.method).upper() != "POST":
            raise self._bad("invalid_request", "This line's method must be POST.", "method")
        # Azure's examples write the endpoint without /v1, and the lines with it.
        if row.url and _text(row.url).removeprefix("/v1") != self._endpoint.removeprefix("/v1"):
            message = f"This line's url must be the batch's endpoint, {self._endpoint}."
            raise self._bad("url_mismatch", message, "url")
        body = bytes(row.body)
        if not body.startswith(b"{"):
            raise self._bad("invalid_request", "This line's body must be a JSON object.", "body")
        if density.count_strings(body) > density.MAX_VALUES:
            return NewLine(body, custom_id)
        try:
            fields = raw_json.OBJECT.decode(body)
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None
        body = without_streaming(self._api, fields) or body
        return NewLine(body, custom_id, self._order.key(fields))

    def _new_custom_id(self, value: Raw) -> bytes:
        custom_id = orjson.dumps(_text(value))
        if not 2 < len(custom_id) <= _MAX_CUSTOM_ID_BYTES + 2:
            message = f"This line needs a custom_id: a string of 1 to {_MAX_CUSTOM_ID_BYTES} bytes."
            raise self._bad("invalid_request", message, "custom_id")
        digest = hashlib.blake2b(custom_id, digest_size=12).digest()
        if digest in self._custom_ids:
            message = "An earlier line has this line's custom_id."
            raise self._bad("duplicate_custom_id", message, "custom_id")
        if len(self._custom_ids) == MAX_LINES:
            raise self._bad("too_many_tasks", f"A batch may have {MAX_LINES:,} requests.")
        self._custom_ids.add(digest)
        return custom_id


class _Order:
    """Sort keys that put lines with the same options together, so that they merge.

    Among those, lists go by length, which saves padding. Prompts go by how they start, which
    reuses the upstream's prompt cache. Otherwise the file's own order holds.
    """

    def __init__(self, api: Api) -> None:
        self._list_field = api.native.field if isinstance(api.native, ListBatcher) else ""
        self._item_fields = (self._list_field,) if self._list_field else _PROMPT_FIELDS
        self._options, self._prefixes = _Ranks(), [_Ranks() for _ in _PREFIX_BYTES]

    def key(self, fields: raw_json.Fields) -> int:
        checksum = 0
        for name, value in fields.items():
            if name not in self._item_fields:
                checksum = zlib.crc32(value, checksum)
        key = self._options.of(checksum)
        if self._list_field:
            return key << _RANK_BITS * len(_PREFIX_BYTES) | len(fields.get(self._list_field, b""))
        parts = [memoryview(fields[name]) for name in _PROMPT_FIELDS if name in fields]
        prompt = b"".join(part[: _PREFIX_BYTES[-1]] for part in parts)
        for ranks, size in zip(self._prefixes, _PREFIX_BYTES, strict=True):
            key = key << _RANK_BITS | ranks.of(zlib.crc32(prompt[:size]))
        return key


class _Ranks:
    """Numbers values in the order in which they first appear. It remembers only recent ones."""

    def __init__(self) -> None:
        self._ranks, self._count = dict[int, int](), 0

    def of(self, value: int) -> int:
        if value not in self._ranks:
            if len(self._ranks) == _MAX_RANKED:
                self._ranks.clear()
            self._count += 1
            self._ranks[value] = self._count
        return self._ranks[value]
