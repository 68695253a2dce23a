"""How many tokens a composite call may hold, and what its output limit must be."""

from collections.abc import Sequence

from gateway.batching.tokens import DEFAULT_OUTPUT_TOKENS, safely_under
from gateway.config.profiles import Profile

# An id with its quotes, colon and comma.
ITEM_FRAMING_TOKENS = 8

# Braces, a code fence and the end of the turn.
_CALL_FRAMING_TOKENS = 16
# Each caller's limit covers the reasoning about its own item. This is for that about the format.
_REASONING_TOKENS = 512
# The prompt and its answers, where the upstream's profile sets no limit.
_MAX_CALL_TOKENS = 100_000
# Items and answers, beside the shared prompt. Within the output limit of current hosted models.
MAX_ITEMS_TOKENS = 8192
# Long items may be mostly a template, which shows only once they are together. So a batch takes
# more of them than a call could, and is divided if they turn out to share too little.
_MAX_LONG_ITEMS_TOKENS = 4 * MAX_ITEMS_TOKENS
# A limit above this is a safeguard rather than a forecast, so such answers share their room.
_MAX_RESERVED_TOKENS = 1024
_ORDINARY_ITEM_TOKENS = 512


def size_class(tokens: int) -> int:
    """0 for any ordinary text, then one class for each factor of four."""
    return (((tokens - 1) // _ORDINARY_ITEM_TOKENS).bit_length() + 1) // 2


def call_overhead(*, reasons: bool) -> int:
    """Output tokens that a call needs once."""
    return _CALL_FRAMING_TOKENS + _REASONING_TOKENS * reasons


def reserved_tokens(limit: int | None) -> int:
    """The output tokens set aside for one answer."""
    return _framed(min(limit or DEFAULT_OUTPUT_TOKENS, _MAX_RESERVED_TOKENS))


def _framed(tokens: int) -> int:
    # Escaping quotes and line breaks makes text longer.
    return tokens + tokens // 8 + ITEM_FRAMING_TOKENS


def _room(base_tokens: int, profile: Profile, cap: int) -> int:
    whole = safely_under(min(profile.max_tokens or _MAX_CALL_TOKENS, _MAX_CALL_TOKENS))
    return max(1, min(whole - base_tokens, cap))


def batch_budget(item_tokens: int, base_tokens: int, profile: Profile) -> int:
    """For the items and answers of a batch whose items are about this size."""
    cap = _MAX_LONG_ITEMS_TOKENS if size_class(item_tokens) else MAX_ITEMS_TOKENS
    return _room(base_tokens, profile, cap)


def call_limit(
    limit: int, sizes: Sequence[int], base_tokens: int, profile: Profile, *, reasons: bool
) -> int:
    """The output limit of a call with items of these sizes, whose callers each asked `limit`."""
    room = _room(base_tokens, profile, MAX_ITEMS_TOKENS) - sum(sizes)
    answers = max(min(len(sizes) * _framed(limit), room), len(sizes) * reserved_tokens(limit))
    # A very large limit may be the model's maximum, so nothing is added to it.
    return max(limit, answers + call_overhead(reasons=reasons))


def allowed_chars(limit: int | None) -> int | None:
    """The length past which an answer is far over its caller's limit, in any common tokenizer."""
    return None if limit is None else 8 * limit + 16
