"""Estimating the tokens that merging saved. What was never sent cannot be counted."""

from collections.abc import Sequence, Sized

import msgspec

from gateway.batching.base import BatchInput
from gateway.batching.composite.budget import ITEM_FRAMING_TOKENS

_BYTES_A_TOKEN = 4


def tokens_in(item: Sized) -> float:
    """Of a text, a body, or a list of token ids."""
    return len(item) if type(item) is list else len(item) / _BYTES_A_TOKEN


def saved_by_composite(
    answered: Sequence[BatchInput], body_bytes: int, billed: int | None
) -> float:
    """What the answered jobs would have cost alone, less what the call cost. It may be negative.

    The call's own ratio of billed input tokens to bytes prices the prompts that were not sent.
    """
    cost = body_bytes / _BYTES_A_TOKEN if billed is None else billed
    if not answered:
        return -cost
    shared = answered[0].shared
    prompt_bytes = len(msgspec.json.encode([shared.get("system"), shared["messages"]]))
    alone_bytes = sum(prompt_bytes + len(job.items[0].encode()) for job in answered)
    return cost * (alone_bytes / body_bytes - 1) - ITEM_FRAMING_TOKENS * len(answered)
