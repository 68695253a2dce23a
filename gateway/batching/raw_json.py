"""Taking a JSON reply apart and putting it together without decoding its values.

A vector that is never parsed cannot be re-rounded, and costs almost nothing to move.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import GenericAlias
from typing import Any, TypeVar

import msgspec
import orjson
from msgspec import Raw

from gateway.batching import density
from gateway.batching.base import BrokenResult, Json, SplitError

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
# Less than this is cheap to decode, whatever it holds.
_CHEAP_BYTES = 2**18
# An object or a field takes three bytes at least, and two of them count as one value.
_MIN_DENSE_BYTES = 6 * density.MAX_VALUES
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_EMPTY_LIST = re.compile(rb"[\[\s]+\]")
# A float32 NaN of either sign, in base64.
_PACKED_NANS = (b'"AADAf', b'"AADA/')


def decode(decoder: msgspec.json.Decoder[T], raw: bytes | Raw | None) -> T:
    if raw is not None and len(raw) > _CHEAP_BYTES:
        _refuse_dense(decoder, raw)
    try:
        return decoder.decode(b"" if raw is None else raw)
    except (ValueError, RecursionError):
        if type(raw) is bytes and (b"NaN" in raw or b"Infinity" in raw):
            raise BrokenResult("the reply has a value that is not a number") from None
        raise SplitError("the reply is not the JSON that was expected") from None


def _refuse_dense(decoder: msgspec.json.Decoder[Any], raw: bytes | Raw) -> None:
    if decoder is VALUE or decoder is ARRAY:
        values = density.count_values(bytes(raw))
    elif type(raw) is bytes and len(raw) > _MIN_DENSE_BYTES:
        # A part of a reply has no more objects than the whole, which is decoded first.
        values = (density.count_rare(raw, b":") + density.count_rare(raw, b"{")) // 2
    else:
        return
    if values > density.MAX_VALUES:
        raise SplitError("the reply has too many values")


def fields_unless_error(raw: bytes) -> Fields:
    """Some servers report a failure under a 200."""
    fields = decode(OBJECT, raw)
    if is_filled(fields.get("error")):
        raise BrokenResult("the reply reports an error")
    return fields


def refuse_broken(results: Iterable[bytes]) -> None:
    for result in results:
        if result.startswith(b"["):
            # A label may well be "null", so strings are left out before the search is believed.
            has_gap = _has_gap(result) and _has_gap(_STRING.sub(b"", result))
            is_broken = has_gap or _EMPTY_LIST.match(result) is not None
        else:
            is_broken = result in (b"null", b'""', b"{}") or result.startswith(_PACKED_NANS)
        if is_broken:
            raise BrokenResult("a result is null, empty or not a number")


def _has_gap(raw: bytes) -> bool:
    # A search for one byte is much the faster, and a number has neither letter.
    return (b"n" in raw and b"null" in raw) or (b"N" in raw and b"NaN" in raw)


def in_index_order(rows: Sequence[Fields], count: int, field: str = "index") -> list[Fields]:
    """The rows in the order of their index, which is taken out of them."""
    indexes = [row.pop(field, None) for row in rows]
    # Gemini leaves out an index of 0. With more than one missing there is more than one reading.
    numbers = [0 if index is None else decode(VALUE, index) for index in indexes]
    if set(map(type, numbers)) - {int} or sorted(numbers) != list(range(count)):
        raise SplitError(f"wanted indexes 0 to {count - 1}, each once")
    return [row for _, row in sorted(zip(numbers, rows, strict=True))]


@lru_cache(maxsize=8)
def _exactly(count: int) -> msgspec.json.Decoder[Any]:
    """It stops at the first entry too many, where a list's decoder would build them all."""
    return msgspec.json.Decoder(GenericAlias(tuple, (Raw,) * count))


def by_position(raw: bytes | Raw | None, count: int, openings: bytes) -> list[bytes]:
    """The entries of a list that has no indexes. Each must start with one of `openings`."""
    if not is_filled(raw):
        raise BrokenResult("the reply has no results")
    is_large = raw is not None and len(raw) > _CHEAP_BYTES
    rows = list(map(bytes, decode(_exactly(count) if is_large else ARRAY, raw)))
    if openings != b'"':
        refuse_broken(rows)
    if len(rows) != count or not all(row[0] in openings for row in rows):
        raise SplitError(f"wanted a list of {count} results")
    return rows


def array(rows: Iterable[bytes]) -> bytes:
    return b"[%s]" % b",".join(rows)


def braced(object_members: bytes) -> bytes:
    """The JSON object with these members, as `members` gives them."""
    return b"{%s}" % object_members[1:]


def is_filled(raw: bytes | Raw | None) -> bool:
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
