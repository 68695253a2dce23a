"""Dividing one call's token counts among its members, and adding them up again."""

from collections.abc import Sequence
from typing import Any

from gateway.batching.base import Json

_OUTPUT_WORDS = ("completion", "output", "reasoning")
_ADDENDS = (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens"))
# Counts that some providers put beside the count they are a part of.
_PART_OF = {
    "reasoning_tokens": "completion_tokens",
    "cached_tokens": "prompt_tokens",
    "num_cached_tokens": "prompt_tokens",
    "prompt_token_details": "prompt_tokens",
}
_CACHED_INPUT = ("cache_creation_input_tokens", "cache_read_input_tokens")


def apportion(total: int, weights: Sequence[int], *, minimum: int = 0) -> list[int]:
    """Whole shares in proportion to the weights that add up to exactly `total`."""
    whole = sum(weights)
    if not whole:
        weights, whole = [1] * len(weights), len(weights)
    shares, running, given = [], 0, 0
    for weight in weights:
        running += weight
        due = total * running // whole
        shares.append(due - given)
        given = due
    if min(shares) < minimum <= total // len(shares):
        return [minimum + share for share in apportion(total - minimum * len(shares), weights)]
    return shares


def share_usage(
    usage: Any, input_weights: Sequence[int], output_weights: Sequence[int] = ()
) -> list[Any]:
    """One copy of `usage` per member, each number replaced by that member's share.

    Output counts go by `output_weights`, if there are any. A share stays consistent:
    its total is the sum of its parts, and no detail exceeds the count it belongs to.
    """
    return _share(usage, input_weights, output_weights or input_weights, minimum=1)


def _share(
    value: Any, input_weights: Sequence[int], output_weights: Sequence[int], minimum: int
) -> list[Any]:
    if type(value) is int:
        return apportion(value, input_weights, minimum=minimum)
    if type(value) is float and value.is_integer():
        return list(map(float, apportion(int(value), input_weights, minimum=minimum)))
    if type(value) is float:
        return [value * share / 10**9 for share in apportion(10**9, input_weights)]
    if type(value) is not dict or not value:
        return [value] * len(input_weights)
    columns: dict[str, list[Any]] = {}
    for name in sorted(value, key=lambda name: name in _PART_OF or name.endswith("_details")):
        parent = _PART_OF.get(name) or name.removesuffix("_details")
        if parent in columns and type(value[parent]) is int:
            columns[name] = _share(value[name], columns[parent], columns[parent], minimum=0)
        else:
            weights = (
                output_weights if any(word in name for word in _OUTPUT_WORDS) else input_weights
            )
            columns[name] = _share(value[name], weights, output_weights, minimum)
    for names in _ADDENDS:
        parts = [name for name in names if type(value.get(name)) is int]
        total = value.get("total_tokens")
        if (
            parts
            and type(total) is int
            and (rest := total - sum(map(value.__getitem__, parts))) >= 0
        ):
            addends = [apportion(rest, output_weights), *(columns[name] for name in parts)]
            columns["total_tokens"] = list(map(sum, zip(*addends, strict=True)))
            break
    ordered = [columns[name] for name in value]
    return [dict(zip(value, row, strict=True)) for row in zip(*ordered, strict=True)]


def add_usage(first: Any, second: Any) -> Any:
    """The sum of two usage objects, number by number."""
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    if type(first) is dict and type(second) is dict:
        return {name: add_usage(first.get(name), second.get(name)) for name in first | second}
    return second if first is None else first


def zero_usage(usage: Any) -> Any:
    """The same shape with nothing counted, for an answer that cost no call."""
    if type(usage) is dict:
        return {name: zero_usage(value) for name, value in usage.items()}
    return 0 if type(usage) in (int, float) else usage


def count_tokens(usage: Json | None) -> tuple[int | None, int]:
    """Input and output tokens in a usage object of any provider. Input is None if it has none."""
    if type(usage) is not dict:
        return None, 0
    output = _count(usage, "completion_tokens", "output_tokens", "eval_count") or 0
    given = _count(usage, "prompt_tokens", "prompt_eval_count")
    if given is None and (given := _count(usage, "input_tokens")) is not None:
        # Anthropic counts cached input apart.
        given += sum(_count(usage, name) or 0 for name in _CACHED_INPUT)
    if given is None and (total := _count(usage, "total_tokens")) is not None:
        given = max(0, total - output)
    return given, output


def _count(usage: Json, *names: str) -> int | None:
    for name in names:
        value = usage.get(name)
        if type(value) is int and 0 <= value < 2**32:
            return value
    return None
