"""Maps the prompt and choice indexes of a merged call to its members."""

from collections.abc import Sequence

from gateway.batching import raw_json
from gateway.batching.base import BatchInput, Json, SplitError
from gateway.batching.raw_json import Fields

# Azure's verdicts on the prompts, under their present and their former name.
_ANNOTATIONS = ("prompt_filter_results", "prompt_annotations")
# Where a server puts these beside the choices, they describe one prompt and do not say which.
_ABOUT_ONE_PROMPT = (
    "__verbose",
    "kv_transfer_params",
    "prompt",
    "prompt_logprobs",
    "prompt_text",
    "prompt_token_ids",
    "sglext",
)


def choices_per_prompt(shared: Json) -> int:
    return shared.get("n") or 1


class ChoiceIndexMap:
    """Prompts are in the inputs' order, and prompt `p` has the choices from `p * n` on."""

    def __init__(self, inputs: Sequence[BatchInput]) -> None:
        self.n = choices_per_prompt(inputs[0].shared)
        # By prompt: its member, and its estimated tokens.
        self.owners = [
            member for member, batch_input in enumerate(inputs) for _ in batch_input.items
        ]
        self.sizes = [size for batch_input in inputs for size in batch_input.sizes]
        # By member: the indexes of its prompts, and of its choices.
        self.prompts: list[range] = []
        start = 0
        for batch_input in inputs:
            self.prompts.append(range(start, start + len(batch_input.items)))
            start += len(batch_input.items)
        self.choices = [range(own.start * self.n, own.stop * self.n) for own in self.prompts]
        self.choice_count = start * self.n

    def sum_by_choices(self, values: Sequence[int]) -> list[int]:
        """The sum for each member of values that come one per choice."""
        return [sum(values[own.start : own.stop]) for own in self.choices]

    def sum_by_prompts(self, sizes: Sequence[int]) -> list[int]:
        """The sum for each member of values that come one per prompt."""
        return [sum(sizes[own.start : own.stop]) for own in self.prompts]

    def take_annotations(self, fields: Fields) -> dict[int, bytes]:
        """Remove the verdicts on prompts. Return each member's own, as object members."""
        annotations: dict[int, bytes] = {}
        for name in _ANNOTATIONS:
            if not raw_json.is_filled(fields.get(name)):
                continue
            rows: dict[int, list[bytes]] = {}
            for row in raw_json.decode(raw_json.OBJECTS, fields.pop(name)):
                prompt = take_index(row, "prompt_index", len(self.owners))
                member = self.owners[prompt]
                own = prompt - self.prompts[member].start
                rows.setdefault(member, []).append(numbered(row, own, b"prompt_index"))
            for member, own_rows in rows.items():
                annotations[member] = annotations.get(member, b"") + raw_json.members(
                    {name: raw_json.array(own_rows)}
                )
        return annotations

    def refuse_unowned(self, fields: Fields) -> None:
        """Raise if a field that several members would get may be about one of them."""
        if any(raw_json.is_filled(fields.get(name)) for name in _ABOUT_ONE_PROMPT):
            raise SplitError("a field describes one prompt without saying which")
        for count in {len(self.owners), self.choice_count}:
            raw_json.refuse_unknown_lists(fields, count)


def take_index(row: Fields, name: str, count: int) -> int:
    index = raw_json.decode(raw_json.VALUE, row.pop(name, None))
    if type(index) is not int or not 0 <= index < count:
        raise SplitError(f"wanted an index from 0 to {count - 1}")
    return index


def numbered(row: Fields, index: int, name: bytes = b"index") -> bytes:
    """A row that has had its index taken out, with this one put in."""
    return b'{"%s":%d%s}' % (name, index, raw_json.members(row))
