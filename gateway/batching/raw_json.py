"""Taking a JSON reply apart and putting it together without decoding its values.

A vector that is never parsed cannot be re-rounded, and costs almost nothing to move.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import orjson
from msgspec import Raw

from gateway.batching.base import Json, SplitError

T = TypeVar("T")
Fields = dict[str, Raw]
# A reply's own fields as `members` gives them, and how its id starts if it has one.
Head = tuple[bytes, str | None]

OBJECT = msgspec.json.Decoder(Fields)
ARRAY = msgspec.json.Decoder(list[Raw])
OBJECTS = msgspec.json.Decoder(list[Fields])
VALUE: msgspec.json.Decoder[Any] = msgspec.json.Decoder()

_EMPTY = re.compile(rb'null|""|\[\s*\]|\{\s*\}')
_ID_PREFIX = re.compile(r"[A-Za-z]{1,16}[-_]")


def decode(decoder: msgspec.json.Decoder[T], raw: bytes | Raw | None) -> T:
    try:
        return decoder.decode(b"" if raw is None else raw)
    except (ValueError, RecursionError):
        raise SplitError("the reply is not the JSON that was expected") from None


def in_index_order(rows: Sequence[Fields], count: int, field: str = "index") -> list[Fields]:
    """The rows in the order of their index, which is taken out of them."""
    indexes = [row.pop(field, None) for row in rows]
    # Gemini leaves out an index of 0. With more than one missing there is more than one reading.
    numbers = [0 if index is None else decode(VALUE, index) for index in indexes]
    if set(map(type, numbers)) - {int} or sorted(numbers) != list(range(count)):
        raise SplitError(f"wanted indexes 0 to {count - 1}, each once")
    return [row for _, row in sorted(zip(numbers, rows, strict=True))]


def by_position(raw: bytes | Raw | None, count: int, openings: bytes) -> list[bytes]:
    """The entries of a list that has no indexes. Each must start with one of `openings`."""
    rows = list(map(bytes, decode(ARRAY, raw)))
    if len(rows) != count or not all(row[0] in openings for row in rows):
        raise SplitError(f"wanted a list of {count} results")
    return rows


def array(rows: Iterable[bytes]) -> bytes:
    return b"[%s]" % b",".join(rows)


def braced(object_members: bytes) -> bytes:
    """The JSON object with these members, as `members` gives them."""
    return b"{%s}" % object_members[1:]


def is_filled(raw: Raw | None) -> bool:
    """False for a field that is absent, null or empty."""
    return raw is not None and _EMPTY.fullmatch(memoryview(raw)) is None


def refuse_unknown_lists(fields: Mapping[str, Raw], count: int) -> None:
    """An unknown list with an entry per item may be about the items: neither copy nor cut it."""
    if count > 1 and any(_has_list(decode(VALUE, raw), count) for raw in fields.values()):
        raise SplitError("an unknown field has one entry per item")


def _has_list(value: Any, count: int) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if type(value) is list and len(value) == count:
            return True
        if type(value) is dict:
            pending.extend(value.values())
    return False


@lru_cache(maxsize=256)
def _label(name: str) -> bytes:
    return b"," + orjson.dumps(name) + b":"


def members(fields: Mapping[str, Raw | bytes]) -> bytes:
    """The fields as JSON object members, each with a comma before it."""
    parts: list[Any] = []
    for name, raw in fields.items():
        parts += (_label(name), raw)
    return b"".join(parts)


def encoded_members(values: Json) -> bytes:
    """As `members`, for values that have been decoded."""
    return b"," + msgspec.json.encode(values)[1:-1] if values else b""


def take_values(fields: Fields, names: Iterable[str]) -> Json:
    """Remove those of these fields that are present, and return them decoded."""
    return {name: decode(VALUE, fields.pop(name)) for name in names if name in fields}


def take_id_prefix(fields: Fields) -> str | None:
    """Remove the reply's id, if it has one, and return what its members' ids should start with."""
    upstream_id = decode(VALUE, fields["id"]) if "id" in fields else None
    if type(upstream_id) is not str:
        return None
    del fields["id"]
    return id_prefix(upstream_id)


def id_prefix(upstream_id: str) -> str:
    match = _ID_PREFIX.match(upstream_id)
    return match.group() if match else ""


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def id_member(prefix: str | None) -> bytes:
    return b"" if prefix is None else b',"id":"%s"' % new_id(prefix).encode()


def take_head(fields: Fields, count: int, *counted: str) -> tuple[Head, Json]:
    """What remains of a reply once its rows are out, and its `counted` fields, decoded."""
    refuse_unknown_lists(fields, count)
    counts = take_values(fields, counted)
    prefix = take_id_prefix(fields)
    return (members(fields), prefix), counts


def closing(head: Head, counts: Json) -> bytes:
    """The end of a reply, after its rows: the head's fields, a new id and these counts."""
    fields, prefix = head
    return b"".join((fields, id_member(prefix), encoded_members(counts), b"}"))
