"""Estimating the tokens that a composite prompt saves. What is never sent cannot be counted."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.batching.base import BatchInput
from gateway.batching.composite import prompt
from gateway.batching.composite.budget import ITEM_FRAMING_TOKENS
from gateway.batching.composite.formats import AnswerFormat
from gateway.batching.composite.template import Template
from gateway.batching.tokens import estimate_tokens

# An id stands in the items, the schema and the reply.
_ID_TOKENS = 2 * ITEM_FRAMING_TOKENS
# Two more turns, and the schema around the ids.
_WRAPPING_TOKENS = 64
# The default of COMPOSITE_MAX_SIZE. A prompt that loses at this size gains little at any.
_FULL_CALL = 16


@dataclass(slots=True)
class Caller:
    """What the composite batcher keeps of a request, as its `BatchInput.extra`."""

    answer_format: AnswerFormat
    # All that the upstream bills it for but its item: instructions, earlier turns and tools.
    prompt_tokens: int
    prompt_bytes: int
    instruction_tokens: int
    # In its stream.
    wants_usage: bool = False


def _saved_by_sharing(caller: Caller, count: int) -> int:
    added = caller.instruction_tokens + _WRAPPING_TOKENS + count * _ID_TOKENS
    return (count - 1) * caller.prompt_tokens - added


def prompt_can_pay(batch_input: BatchInput) -> bool:
    """Whether a full call of such requests would save tokens even without a template."""
    return _saved_by_sharing(batch_input.extra, _FULL_CALL) > 0


def expected_saving(inputs: Sequence[BatchInput], template: Template) -> int:
    """The tokens that one call for these inputs would save. It may be negative."""
    texts = [each.items[0] for each in inputs]
    merged = prompt.template_text(template) + prompt.as_json(list(map(template.part_of, texts)))
    in_items = estimate_tokens("".join(texts)) - estimate_tokens(merged)
    return in_items + _saved_by_sharing(inputs[0].extra, len(inputs))


def tokens_saved(answered: Sequence[BatchInput], body_bytes: int, input_tokens: int) -> float:
    """What the answered inputs would have cost alone, less what the call cost. It may be negative.

    The call's own ratio of input tokens to bytes prices the prompts that were not sent.
    """
    alone_bytes: int = sum(
        each.extra.prompt_bytes + len(each.items[0].encode()) for each in answered
    )
    return input_tokens * (alone_bytes / body_bytes - 1) - ITEM_FRAMING_TOKENS * len(answered)
