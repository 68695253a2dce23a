"""Token counts: reading them in any provider's words, and dividing them among members."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

_OUTPUT_WORDS = ("completion", "output", "reasoning")
_ADDENDS = (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens"))
# Counts that some providers put beside the count they are a part of.
_PART_OF = {
    "reasoning_tokens": "completion_tokens",
    "cached_tokens": "prompt_tokens",
    "num_cached_tokens": "prompt_tokens",
    "prompt_token_details": "prompt_tokens",
}
_MAX_COUNT = 2**31
# Objects below this depth become null. A decoder accepts more nesting than recursion here could.
_MAX_DEPTH = 8


class Usage(NamedTuple):
    """The tokens of one request or call."""

    # Includes the cached ones.
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    # The part of the cached ones that the provider leaves out of its rate limits.
    exempt_tokens: int = 0
    # The upstream did not report it.
    estimated: bool = False

    @property
    def limited_tokens(self) -> int:
        """What counts toward a token limit or quota."""
        return self.input_tokens - self.exempt_tokens + self.output_tokens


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
    return _share(usage, input_weights, output_weights or input_weights, minimum=1, depth=0)


def _share(
    value: Any,
    input_weights: Sequence[int],
    output_weights: Sequence[int],
    minimum: int,
    depth: int,
) -> list[Any]:
    if type(value) is int:
        return apportion(value, input_weights, minimum=minimum)
    if type(value) is float and value.is_integer():
        return list(map(float, apportion(int(value), input_weights, minimum=minimum)))
    if type(value) is float:
        return [value * share / 10**9 for share in apportion(10**9, input_weights)]
    if type(value) is not dict or not value:
        return [value] * len(input_weights)
    if depth == _MAX_DEPTH:
        return [None] * len(input_weights)
    columns: dict[str, list[Any]] = {}
    for name in sorted(value, key=lambda name: name in _PART_OF or name.endswith("_details")):
        parent = _PART_OF.get(name) or name.removesuffix("_details")
        if parent in columns and _is_count(value[parent]):
            columns[name] = _share(value[name], columns[parent], columns[parent], 0, depth + 1)
        else:
            weights = (
                output_weights if any(word in name for word in _OUTPUT_WORDS) else input_weights
            )
            columns[name] = _share(value[name], weights, output_weights, minimum, depth + 1)
    for names in _ADDENDS:
        parts = [name for name in names if _is_count(value.get(name))]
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


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def add_usage(first: Any, second: Any, depth: int = 0) -> Any:
    """The sum of two usage objects, number by number."""
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    if type(first) is dict and type(second) is dict:
        if depth == _MAX_DEPTH:
            return None
        names = first | second
        return {name: add_usage(first.get(name), second.get(name), depth + 1) for name in names}
    return second if first is None else first


def zero_usage(usage: Any, depth: int = 0) -> Any:
    """The same shape with nothing counted, for an answer that cost no call."""
    if type(usage) is dict:
        if depth == _MAX_DEPTH:
            return None
        return {name: zero_usage(value, depth + 1) for name, value in usage.items()}
    return 0 if type(usage) in (int, float) else usage


def divide(total: Usage, weights: Sequence[Usage]) -> list[Usage]:
    """Shares of `total`, its input in proportion to their input, and its output to their output."""
    inputs = apportion(total.input_tokens, [each.input_tokens for each in weights])
    outputs = apportion(total.output_tokens, [each.output_tokens for each in weights])
    cached = apportion(total.cached_tokens, inputs)
    columns = inputs, outputs, cached, apportion(total.exempt_tokens, cached)
    return [Usage(*row, total.estimated) for row in zip(*columns, strict=True)]


_Count = Annotated[float, msgspec.Meta(ge=0)] | None
_GEMINI = {
    "gemini_input": "promptTokenCount",
    "gemini_cached": "cachedContentTokenCount",
    "gemini_output": "candidatesTokenCount",
    "gemini_thoughts": "thoughtsTokenCount",
    "gemini_total": "totalTokenCount",
}


class _Counts(msgspec.Struct, rename=_GEMINI):
    """A usage object, under every provider's names."""

    prompt_tokens: _Count = None
    input_tokens: _Count = None
    prompt_eval_count: _Count = None
    gemini_input: _Count = None
    completion_tokens: _Count = None
    output_tokens: _Count = None
    eval_count: _Count = None
    gemini_output: _Count = None
    gemini_thoughts: _Count = None
    total_tokens: _Count = None
    gemini_total: _Count = None
    cached_tokens: _Count = None
    prompt_cache_hit_tokens: _Count = None
    gemini_cached: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    prompt_tokens_details: Any = None
    input_tokens_details: Any = None
    iterations: Any = None


def read_usage(counts: Any) -> Usage | None:
    """The tokens in a usage object of any provider. None if it has no counts, or bad ones."""
    try:
        named = msgspec.convert(counts, _Counts)
    except msgspec.ValidationError:
        return None
    own = _usage_in(named)
    if type(named.iterations) is not list:
        return own
    # Anthropic leaves some steps of a turn, such as compaction, out of its top-level counts.
    steps = [
        read_usage(step | {"iterations": None}) for step in named.iterations if type(step) is dict
    ]
    summed = Usage._make([*(sum(step[at] for step in steps if step) for at in range(4)), False])
    return summed if own is None or summed.limited_tokens > own.limited_tokens else own


def _usage_in(n: _Counts) -> Usage | None:
    prompt = n.prompt_tokens or n.input_tokens or n.prompt_eval_count or n.gemini_input or 0
    output = n.completion_tokens or n.output_tokens or n.eval_count or n.gemini_output or 0
    read, cached = n.cache_read_input_tokens or 0, n.cached_tokens or n.prompt_cache_hit_tokens
    if type(details := n.prompt_tokens_details or n.input_tokens_details) is dict:
        cached = (
            details.get("cached_tokens") if type(details.get("cached_tokens")) is int else cached
        )
    exempt = 0.0
    if n.prompt_tokens is None:
        # Anthropic counts what it read from its cache, and wrote to it, apart from the input.
        prompt, exempt = prompt + read + (n.cache_creation_input_tokens or 0), read
    # A total above its parts holds hidden reasoning, or else an input that was not itemised.
    if (rest := (n.total_tokens or n.gemini_total or 0) - prompt - output) > 0:
        is_output = prompt and (output or n.gemini_thoughts)
        prompt, output = (prompt, output + rest) if is_output else (prompt + rest, output)
    if not (prompt or output):
        return Usage() if 0 in msgspec.structs.astuple(n) else None
    if not prompt + output < _MAX_COUNT:
        return Usage(_MAX_COUNT)
    cached = read or cached or n.gemini_cached
    return Usage(
        int(prompt), int(output), int(max(0, min(cached, prompt))) if cached else 0, int(exempt)
    )
