"""Reading a request's items, and deciding whether its other fields can be shared."""

import sys
from collections.abc import Container
from typing import Any, NamedTuple

import msgspec
import orjson

from gateway.batching import density, raw_json
from gateway.batching.base import Json
from gateway.batching.details import NOT_JSON, TOO_LARGE, Obstacle, Unbatchable
from gateway.batching.tokens import estimate_tokens

# The caller names its request, and the server builds the reply's id or its own records on that.
_REQUEST_NAMES = ("rid", "request_id")
_MAX_SHARED_BYTES = 2**16
_MAX_TOKEN_ARRAYS, _MAX_ARRAY_BYTES = 2**15, 2**21
_decode_texts = msgspec.json.Decoder(str | list[str]).decode


class TokenArrays(list[bytes]):
    """Each as its JSON, which takes a tenth of the memory that a list of numbers does."""


class Items(NamedTuple):
    values: list[Any]
    variant: str
    sizes: list[int]


def is_text(value: Any) -> bool:
    # Servers disagree on blank text, and some treat it differently inside a list.
    return type(value) is str and bool(value) and not value.isspace()


def is_text_part(part: Any) -> bool:
    """Whether a part of a message's content is text and nothing else."""
    return (
        type(part) is dict
        and len(part) == 2
        and part.get("type") == "text"
        and type(part.get("text")) is str
    )


def _is_tokens(value: Any) -> bool:
    return (
        type(value) is list
        and set(map(type, value)) == {int}
        and min(value) >= 0
        and max(value) < 2**32
    )


def parse_list_body(body: bytes, field: str) -> tuple[Json, int]:
    """The fields of a body with few strings, and their size. Raises Unbatchable."""
    try:
        raws = raw_json.OBJECT.decode(body)
        if (raw := raws.pop(field, None)) is None:
            raise Unbatchable(Obstacle.ITEMS, field)
        shared_bytes = sum(len(name) + len(each) for name, each in raws.items())
        if shared_bytes > _MAX_SHARED_BYTES:
            raise Unbatchable(*TOO_LARGE)
        fields = {name: raw_json.VALUE.decode(each) for name, each in raws.items()}
        try:
            items: Any = _decode_texts(raw)
        except msgspec.ValidationError:
            items = _token_arrays(bytes(raw))
    except (ValueError, RecursionError):
        raise Unbatchable(*NOT_JSON) from None
    if items is None:
        raise Unbatchable(Obstacle.ITEMS, field)
    size = sys.getsizeof(items) if type(items) is str else sum(map(sys.getsizeof, items))
    count = 0 if type(items) is str else len(items)
    return fields | {field: items}, size + (count + shared_bytes // 4) * density.VALUE_BYTES


def _token_arrays(raw: bytes) -> TokenArrays | None:
    """`raw` is known to be JSON, so what it holds besides digits and commas shows its shape."""
    brackets = raw.translate(None, b"0123456789, \t\r\n")
    count = len(brackets) // 2 - 1
    if count > _MAX_TOKEN_ARRAYS or brackets != b"[%s]" % (b"[]" * count):
        return None
    if len(raw) > (count or 1) * _MAX_ARRAY_BYTES:
        return None
    raw = raw.translate(None, b" \t\r\n")
    if not count:
        return TokenArrays([raw]) if raw != b"[]" else None
    arrays, start = TokenArrays(), 1
    for _ in range(count):
        end = raw.index(b"]", start) + 1
        if raw[start] != ord("[") or end == start + 2:
            return None
        arrays.append(raw[start:end])
        start = end + 1
    return arrays if start == len(raw) else None


def read_items(value: Any, *, tokens: bool = True) -> Items | None:
    """The items in a text, a token list, or a list of either. None if in any doubt."""
    if is_text(value):
        return Items([value], "text", [estimate_tokens(value)])
    if tokens and type(value) is TokenArrays:
        return Items(list(value), "tokens", [each.count(b",") + 1 for each in value])
    if type(value) is not list or not value:
        return None
    if all(map(is_text, value)):
        return Items(value, "text", list(map(estimate_tokens, value)))
    if tokens and _is_tokens(value):
        return Items([value], "tokens", [len(value)])
    if tokens and all(map(_is_tokens, value)):
        return Items(value, "tokens", list(map(len, value)))
    return None


def take_items(fields: Json, name: str, *, tokens: bool = True) -> Items:
    """Removes the field that holds the items, and reads it. Raises Unbatchable."""
    items = read_items(fields.pop(name, None), tokens=tokens)
    if items is None:
        raise Unbatchable(Obstacle.ITEMS, name)
    return items


def require_list(fields: Json, name: str) -> None:
    """For an upstream that refuses a bare text, which merging would turn into a valid item."""
    if type(fields.get(name)) is not list:
        raise Unbatchable(Obstacle.ITEMS, name)


def refuse_fields(fields: Json, *names: str) -> None:
    """Raises Unbatchable if one of these is set to anything but a null, false or empty value."""
    for name in names:
        if fields.get(name):
            raise Unbatchable(Obstacle.FIELD, name)


def require_shareable(shared: Json, lists: Container[str] = ()) -> None:
    """Raises Unbatchable unless these fields mean the same in a call with other callers' items.

    `lists` names the list fields that apply to every item. Any other may hold one value per item,
    as SGLang's `cache_salt` can.
    """
    for name, value in shared.items():
        if value and (name in _REQUEST_NAMES or (type(value) is list and name not in lists)):
            raise Unbatchable(Obstacle.FIELD, name)
    require_encodable(shared)


def require_encodable(fields: Json) -> None:
    """Raises Unbatchable unless these fields can be written into a new body."""
    if not _can_encode(fields):
        name = next(name for name, value in fields.items() if not _can_encode({name: value}))
        raise Unbatchable(Obstacle.FIELD, name)


def _can_encode(fields: Json) -> bool:
    try:
        orjson.dumps(fields)
    except TypeError:  # An integer beyond 64 bits, or very deep nesting.
        return False
    return True


def output_limit(body: Json) -> int | None:
    """The explicit limit on an answer's tokens, if the request has a valid one."""
    for field in ("max_completion_tokens", "max_tokens", "max_output_tokens"):
        limit = body.get(field)
        if type(limit) is int and limit > 0:
            return limit
    return None
