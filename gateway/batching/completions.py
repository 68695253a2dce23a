"""OpenAI's /completions, whose `prompt` may be a list."""

from collections.abc import Sequence
from typing import Any

import orjson

from gateway.batching.base import SHORT_TOKENS, Batcher, BatchInput, Demux, Json, MergedCall
from gateway.batching.choice_index import choices_per_prompt
from gateway.batching.choices import (
    MAX_ANSWER_TOKENS,
    MergedChoices,
    choice_bytes,
)
from gateway.batching.completion_stream import CompletionDemux
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.items import refuse_fields, require_shareable, take_items
from gateway.batching.tokens import DEFAULT_OUTPUT_TOKENS, estimate_output
from gateway.config.profiles import Profile

_MAX_CHOICES = 128
_RUNNING = "continuous_usage_stats"

# With one of these set, even to 0, the answer depends on the call as a whole.
_ALONE_IF_SET = (
    "seed",
    "prompt_embeds",
    "kv_transfer_params",
    "bootstrap_room",
    # llama.cpp: a chosen slot, and its own names for `max_tokens` and `n`.
    "id_slot",
    "n_predict",
    "n_cmpl",
)
_ALONE_IF_TRUE = (
    "use_beam_search",
    "return_routed_experts",
    "return_cached_tokens_details",
    "return_hidden_states",
    "return_spec_tokens_details",
    "verbose",
)
_SHARED_LISTS = frozenset(
    (
        "allowed_token_ids",
        "bad_words",
        "dry_sequence_breakers",
        "guided_choice",
        "logit_bias",
        "logprob_token_ids",
        "lora",
        "samplers",
        "stop",
        "stop_regex",
        "stop_token_ids",
    )
)


class Completions(Batcher):
    """`BatchInput.extra` says whether a streaming caller asked for usage."""

    name = "completions"

    def works_on(self, profile: Profile) -> bool:
        return profile.prompt_lists

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        if not self.works_on(profile):
            raise Unbatchable(Obstacle.ROUTE, "/completions")
        shared = body.copy()
        items = take_items(shared, "prompt")
        _require_mergeable(shared)
        stream = shared.get("stream") is True
        wants_usage = stream and _take_usage_option(shared)
        limit = _limit(shared)
        answer = DEFAULT_OUTPUT_TOKENS if limit is None else limit
        prompts, used, n = len(items.values), sum(items.sizes), choices_per_prompt(shared)
        echoed = used // prompts if shared.get("echo") or shared.get("prompt_logprobs") else 0
        alternatives = shared.get("prompt_logprobs") or shared.get("logprobs")
        return BatchInput(
            items.values,
            shared,
            items.variant,
            items.sizes,
            tokens=used + estimate_output(limit, prompts * max(n, shared.get("best_of") or 1)),
            reply_bytes=prompts * n * choice_bytes(answer + echoed, alternatives),
            stream=stream,
            short=stream or (limit is not None and limit <= SHORT_TOKENS),
            extra=wants_usage,
        )

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        return MergedPrompts(inputs, profile, minimal=minimal)


class MergedPrompts(MergedChoices):
    def __init__(self, inputs: Sequence[BatchInput], profile: Profile, *, minimal: bool) -> None:
        super().__init__(inputs, profile, _limit(inputs[0].shared))
        self.numbers_choices = profile.numbers_choices
        self._wants_usage = [bool(batch_input.extra) for batch_input in inputs]
        body = {
            **self._shared,
            "prompt": [item for batch_input in inputs for item in batch_input.items],
        }
        options = body.get("stream_options") or {}
        # The call's usage comes after its slowest choice. Counts per choice let a caller who asked
        # for usage leave before that, and with exact figures.
        self._added_running = (
            any(self._wants_usage)
            and profile.running_usage
            and not minimal
            and _RUNNING not in options
        )
        if any(self._wants_usage):
            added = {_RUNNING: True} if self._added_running else {}
            body["stream_options"] = {**options, "include_usage": True, **added}
        self._asked_running = bool(options.get(_RUNNING))
        self.body = orjson.dumps(body)

    def demux(self) -> Demux:
        return CompletionDemux(
            self._index_map,
            self._profile,
            self._wants_usage,
            running=self._asked_running or self._added_running,
            hide_running=self._added_running,
            on_verified=None if self.numbers_choices else self._verified,
        )

    def _verified(self) -> None:
        self.numbers_choices = True

    def refuses_optional_fields(self, status: int, error: bytes) -> bool:
        return self._added_running and status in (400, 422) and _RUNNING.encode() in error


def _require_mergeable(shared: Json) -> None:
    stream, options = shared.get("stream"), shared.get("stream_options")
    best_of = shared.get("best_of")
    is_fine = {
        "stream": _is_flag(stream),
        "stream_options": options is None
        or (stream and type(options) is dict and _is_flag(options.get("include_usage"))),
        "n": _is_count(shared.get("n")),
        # The best candidates are known only at the end, so servers do not stream them.
        "best_of": _is_count(best_of) and not (stream and (best_of or 1) > 1),
    } | {name: shared.get(name) is None for name in _ALONE_IF_SET}
    for name, fine in is_fine.items():
        if not fine:
            raise Unbatchable(Obstacle.FIELD, name)
    refuse_fields(shared, *_ALONE_IF_TRUE)
    require_shareable(shared, _SHARED_LISTS)


def _is_flag(value: Any) -> bool:
    return value is None or type(value) is bool


def _is_count(value: Any) -> bool:
    return value is None or (type(value) is int and 1 <= value <= _MAX_CHOICES)


def _limit(shared: Json) -> int | None:
    """This route knows only `max_tokens`, and 0 is valid: with `echo` it scores a prompt."""
    limit = shared.get("max_tokens")
    return limit if type(limit) is int and 0 <= limit <= MAX_ANSWER_TOKENS else None


def _take_usage_option(shared: Json) -> bool:
    """Remove `include_usage`, so that callers with and without it can share a call."""
    options = dict(shared.get("stream_options") or {})
    if options.get(_RUNNING):
        # Whether this takes effect depends on `include_usage`, so both must match.
        return bool(options.get("include_usage"))
    wanted = bool(options.pop("include_usage", None))
    shared.pop("stream_options", None)
    if options:
        shared["stream_options"] = options
    return wanted
