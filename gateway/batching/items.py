"""Reading a request's items, and deciding whether its other fields can be shared."""

from collections.abc import Container
from typing import Any, NamedTuple

import orjson

from gateway.batching.base import Json
from gateway.batching.tokens import estimate_tokens

# The caller names its request, and the server builds the reply's id or its own records on that.
_REQUEST_NAMES = ("rid", "request_id")


class Items(NamedTuple):
    values: list[Any]
    variant: str
    sizes: list[int]


def _is_text(value: Any) -> bool:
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


def read_items(value: Any, *, tokens: bool = True) -> Items | None:
    """The items in a text, a token list, or a list of either. None if in any doubt."""
    if _is_text(value):
        return Items([value], "text", [estimate_tokens(value)])
    if type(value) is not list or not value:
        return None
    if all(map(_is_text, value)):
        return Items(value, "text", list(map(estimate_tokens, value)))
    if tokens and _is_tokens(value):
        return Items([value], "tokens", [len(value)])
    if tokens and all(map(_is_tokens, value)):
        return Items(value, "tokens", list(map(len, value)))
    return None


def can_share(shared: Json, lists: Container[str] = ()) -> bool:
    """Whether these fields mean the same in a call that holds other callers' items too.

    `lists` names the list fields that apply to every item. Any other may hold one value per item,
    as SGLang's `cache_salt` can.
    """
    for name, value in shared.items():
        if value and (name in _REQUEST_NAMES or (type(value) is list and name not in lists)):
            return False
    try:
        orjson.dumps(shared)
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
