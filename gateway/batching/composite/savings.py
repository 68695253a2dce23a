"""Estimating the tokens that a composite prompt saved. What was never sent cannot be counted."""

from collections.abc import Sequence

import msgspec

from gateway.batching.base import BatchInput
from gateway.batching.composite.budget import ITEM_FRAMING_TOKENS


def tokens_saved(answered: Sequence[BatchInput], body_bytes: int, input_tokens: int) -> float:
    """What the answered inputs would have cost alone, less what the call cost. It may be negative.

    The call's own ratio of input tokens to bytes prices the prompts that were not sent.
    """
    shared = answered[0].shared
    prompt_bytes = len(msgspec.json.encode([shared.get("system"), shared["messages"]]))
    alone_bytes = sum(prompt_bytes + len(each.items[0].encode()) for each in answered)
    return input_tokens * (alone_bytes / body_bytes - 1) - ITEM_FRAMING_TOKENS * len(answered)
