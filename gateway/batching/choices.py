"""Splitting a whole reply that has `choices` for several prompts or conversations."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from msgspec import Raw

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, BrokenResult, Json, MergedCall, Part, SplitError
from gateway.batching.choice_index import ChoiceIndexMap, numbered
from gateway.batching.raw_json import Fields
from gateway.batching.tokens import BYTES_PER_TOKEN
from gateway.batching.usage import add_usage, apportion, read_usage, share_usage, zero_usage
from gateway.config.profiles import Profile

# A limit above this is no guide to an answer's length.
MAX_ANSWER_TOKENS = 2**24

_WORD = re.compile(r"[A-Za-z]{1,8}|\S")


def choice_bytes(tokens: int, alternatives: Any) -> int:
    """The expected size of a choice. `alternatives` counts the logprobs asked for each token."""
    if type(alternatives) is not int:
        return 256 + 8 * tokens
    return 256 + 96 * tokens * (1 + min(max(alternatives, 0), 128))


def is_llamacpp(fields: Fields) -> bool:
    """It often runs behind the generic profile, and its `timings` give it away."""
    return "timings" in fields and b'"prompt_n"' in bytes(fields["timings"])


class MergedChoices(MergedCall):
    def __init__(self, inputs: Sequence[BatchInput], profile: Profile, limit: int | None) -> None:
        self._index_map = ChoiceIndexMap(inputs)
        self._inputs, self._shared = inputs, inputs[0].shared
        self._profile = profile
        self._limit = limit

    def split(self, raw: bytes, headers: Mapping[str, str]) -> list[Part]:
        if raw.lstrip().startswith(b"["):
            return self._split_array(raw)
        index_map = self._index_map
        fields = raw_json.decode(raw_json.OBJECT, raw)
        rows = raw_json.in_index_order(_take_choices(fields), index_map.choice_count)
        annotations = index_map.take_annotations(fields)
        index_map.refuse_unowned(fields)
        first_only = self._profile.first_prompt_usage or is_llamacpp(fields)
        counts = raw_json.take_values(fields, ("usage", "timings") if first_only else ("usage",))
        shares = self._extrapolate(counts, rows) if first_only else self._share(counts, rows)
        prefix = raw_json.take_id_prefix(fields)
        head = raw_json.members(fields)
        parts = []
        for member, (own, share) in enumerate(zip(index_map.choices, shares, strict=True)):
            choices = raw_json.array(numbered(rows[index], index - own.start) for index in own)
            rest = raw_json.closing((head + annotations.get(member, b""), prefix), share)
            parts.append(Part(b'{"choices":' + choices + rest, read_usage(share.get("usage"))))
        return parts

    def _share(self, counts: Json, rows: Sequence[Fields]) -> list[Json]:
        index_map = self._index_map
        firsts = rows[:: index_map.n]
        exact = [_length(row.get("prompt_token_ids")) for row in firsts]
        input_counts = index_map.sum_by_prompts(exact if all(exact) else index_map.sizes)
        usage = read_usage(counts.get("usage"))
        output_counts = self._outputs(rows, usage.output_tokens if usage else 0)
        return share_usage(counts, input_counts, index_map.sum_by_choices(output_counts))

    def _outputs(self, rows: Sequence[Fields], total: int | None = None) -> list[int]:
        """Each choice's tokens. The unknown ones divide what the others leave of `total`."""
        output_tokens = [self._known_output(row) for row in rows]
        guesses = {
            index: self._guess_output(index, row)
            for index, row in enumerate(rows)
            if not output_tokens[index]
        }
        shares = list(guesses.values())
        if guesses and total is not None and total >= sum(output_tokens):
            shares = apportion(total - sum(output_tokens), shares, minimum=1)
        for index, share in zip(guesses, shares, strict=True):
            output_tokens[index] = share
        return output_tokens

    def _known_output(self, row: Fields) -> int:
        """0 if the choice does not show how many tokens it cost."""
        best_of = self._shared.get("best_of")
        if best_of is not None and best_of > self._index_map.n:
            return 0
        cut_off = bytes(row.get("finish_reason", b"")) == b'"length"'
        return _length(row.get("token_ids")) or (cut_off and self._limit) or 0

    def _guess_output(self, index: int, row: Fields) -> int:
        if "text" in row:
            size = len(row["text"])
        else:
            message = raw_json.decode(raw_json.OBJECT, row["message"])
            size = sum(len(raw) for name, raw in message.items() if name != "role")
        tokens = size // BYTES_PER_TOKEN
        if self._shared.get("echo") and "text" in row:
            tokens -= self._index_map.sizes[index // self._index_map.n]
        return max(1, min(tokens, self._limit or tokens))

    def _extrapolate(self, counts: Json, rows: Sequence[Fields]) -> list[Json]:
        """Counts for everyone from those of the first prompt, which are all that llama.cpp gives.

        Dividing them would bill the whole call as one prompt. The timings and the cache's share
        describe that prompt, so the other members get zeros there.
        """
        index_map = self._index_map
        shares = [counts, *(zero_usage(counts) for _ in index_map.prompts[1:])]
        if (usage := read_usage(counts.get("usage"))) is None:
            return shares
        input_tokens, output_tokens = usage.input_tokens, usage.output_tokens
        sizes = [_count_words(item) for batch_input in self._inputs for item in batch_input.items]
        input_counts = [max(1, round(input_tokens * size / sizes[0])) for size in sizes]
        output_counts = self._outputs(rows)
        # Some builds do add up the output.
        if abs(output_tokens - sum(output_counts)) < abs(output_tokens - output_counts[0]):
            output_counts = apportion(output_tokens, self._outputs(rows, output_tokens))
        else:
            output_counts[0] = output_tokens
        for share, member_input, member_output in zip(
            shares,
            index_map.sum_by_prompts(input_counts),
            index_map.sum_by_choices(output_counts),
            strict=True,
        ):
            share["usage"].update(
                prompt_tokens=member_input,
                completion_tokens=member_output,
                total_tokens=member_input + member_output,
            )
        return shares

    def _split_array(self, raw: bytes) -> list[Part]:
        """Older llama.cpp answers several prompts with a list of whole completions."""
        wholes = raw_json.decode(raw_json.OBJECTS, raw)
        choices = list(map(_take_choices, wholes))
        if len(wholes) != self._index_map.choice_count or any(len(own) != 1 for own in choices):
            raise SplitError("wanted one completion per choice")
        for place, [choice] in enumerate(choices):
            if raw_json.decode(raw_json.VALUE, choice.pop("index", None)) != place:
                raise SplitError("the completions are not in the prompts' order")
        parts = []
        for own in self._index_map.choices:
            bodies, usages = [], []
            for place in own:
                head, counts = raw_json.take_head(wholes[place], 1, "usage")
                row = numbered(choices[place][0], place - own.start)
                bodies.append(b'{"choices":[%s]%s' % (row, raw_json.closing(head, counts)))
                usages.append(counts.get("usage"))
            body = bodies[0] if len(own) == 1 else raw_json.array(bodies)
            parts.append(Part(body, read_usage(reduce(add_usage, usages))))
        return parts


def _take_choices(fields: Fields) -> list[Fields]:
    if raw_json.is_filled(fields.get("error")):
        raise BrokenResult("the reply reports an error")
    rows = raw_json.decode(raw_json.OBJECTS, fields.pop("choices", None))
    if not all("text" in row or "message" in row for row in rows):
        raise SplitError("a choice has no answer")
    return rows


def _count_words(prompt: Any) -> int:
    """Tracks a tokenizer across prose, digits and CJK, which a length in bytes does not."""
    return _WORD.subn("", prompt)[1] if type(prompt) is str else len(prompt)


def _length(raw: Raw | None) -> int:
    return len(raw_json.decode(raw_json.ARRAY, raw)) if raw_json.is_filled(raw) else 0
