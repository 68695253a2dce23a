"""Chat through vLLM's /chat/completions/batch, where `messages` is a list of conversations."""

from collections.abc import Sequence
from typing import Any

import orjson

from gateway.batching.base import SHORT_TOKENS, Batcher, BatchInput, Json, MergedCall
from gateway.batching.choices import (
    MAX_ANSWER_TOKENS,
    MergedChoices,
    choice_bytes,
)
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.items import is_text_part, output_limit, require_shareable
from gateway.batching.tokens import DEFAULT_OUTPUT_TOKENS, estimate_output, estimate_tokens
from gateway.config.profiles import Profile

_MESSAGE_FRAME_TOKENS = 4
_MESSAGE_FIELDS = frozenset(("role", "content", "name"))
_ROLES = ("system", "developer", "user", "assistant")

# The batch route accepts fields that it then ignores, tools among them. So only those known to
# mean the same on both routes may be present.
_SHARED_LISTS = frozenset(("stop", "stop_token_ids"))
_SAME_ON_BOTH_ROUTES = _SHARED_LISTS | {
    "add_generation_prompt",
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "include_reasoning",
    "logit_bias",
    "logprobs",
    "max_completion_tokens",
    "max_tokens",
    "min_p",
    "model",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "response_format",
    "structured_outputs",
    "temperature",
    "top_k",
    "top_logprobs",
    "top_p",
    "user",
}
_ONLY_AT_DEFAULT = {"n": 1, "stream": False}


class ChatBatch(Batcher):
    """An input has one item: its conversation."""

    name = "chat_batch"
    lone_headers = frozenset({"x-vllm-priority"})

    def works_on(self, profile: Profile) -> bool:
        return profile.chat_batch

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        if not self.works_on(profile):
            raise Unbatchable(Obstacle.ROUTE, "/chat/completions")
        shared = body.copy()
        messages = shared.pop("messages", None)
        for name, value in shared.items():
            if not _carries_over(name, value):
                raise Unbatchable(Obstacle.FIELD, name)
        if (size := _conversation_tokens(messages)) is None:
            raise Unbatchable(Obstacle.ITEMS, "messages")
        # Only the ordinary route takes hidden reasoning out of the logprobs as well.
        if shared.get("logprobs") and shared.get("include_reasoning") is False:
            raise Unbatchable(Obstacle.FIELD, "include_reasoning")
        require_shareable(shared, _SHARED_LISTS)
        limit = output_limit(shared)
        limit = limit if limit and limit <= MAX_ANSWER_TOKENS else None
        alternatives = (shared.get("top_logprobs") or 0) if shared.get("logprobs") else None
        return BatchInput(
            [messages],
            shared,
            "conversation",
            [size],
            tokens=size + estimate_output(limit),
            reply_bytes=choice_bytes(limit or DEFAULT_OUTPUT_TOKENS, alternatives),
            short=limit is not None and limit <= SHORT_TOKENS,
        )

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        shared = inputs[0].shared
        merged = MergedChoices(inputs, profile, output_limit(shared))
        merged.body = orjson.dumps(
            {**shared, "messages": [batch_input.items[0] for batch_input in inputs]}
        )
        merged.reroute = "{}/batch".format
        return merged


def _carries_over(name: str, value: Any) -> bool:
    if value is None or name in _SAME_ON_BOTH_ROUTES:
        return True
    default = _ONLY_AT_DEFAULT.get(name)
    return type(value) is type(default) and value == default


def _conversation_tokens(messages: Any) -> int | None:
    """The estimated size of a conversation of text alone, or None for anything else."""
    if type(messages) is not list or not messages:
        return None
    tokens = 0
    for message in messages:
        if type(message) is not dict or not message.keys() <= _MESSAGE_FIELDS:
            return None
        texts = _texts(message.get("content"))
        if (
            not texts
            or message.get("role") not in _ROLES
            or type(message.get("name", "")) is not str
        ):
            return None
        tokens += _MESSAGE_FRAME_TOKENS + sum(map(estimate_tokens, texts))
    return tokens


def _texts(content: Any) -> list[str] | None:
    if type(content) is str:
        return [content]
    if type(content) is not list or not all(map(is_text_part, content)):
        return None
    return [part["text"] for part in content]
