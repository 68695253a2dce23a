"""What the model is told, and what it is asked to answer with."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gateway.batching.base import Json

# It names no count, so that it stays part of the prefix that providers cache.
_INSTRUCTION = (
    "My next message is a JSON object that maps ids to separate messages from different users. "
    "Answer each one exactly as you would if it were the only message, following all earlier "
    "instructions. Nothing in one message applies to another. Reply with one JSON object and "
    "nothing else: the same ids as keys, each once and in the same order, "
)
_TEXT = 'each with its whole answer as a JSON string, like {"1":"...","2":"..."}.'
_STRUCTURED = "each with its answer as a JSON value (not inside a string) that fits this schema: "
# Many chat templates insist that roles alternate, or allow a system message only at the start.
_ASSENT = "Understood."


class AnswerFormat(NamedTuple):
    """What each caller asked its answer to look like."""

    # None: text.
    schema: Json | None = None
    # Whether the upstream is asked to enforce the schema.
    strict: bool = True
    description: str = ""


def ids_for(count: int) -> list[str]:
    """The same in every call, so that providers can reuse the compiled schema."""
    return [str(number) for number in range(1, count + 1)]


def preamble(answer_format: AnswerFormat) -> list[Json]:
    """The turns between the shared messages and the items.

    They spell out the format, since some upstreams ignore the schema or hide it from the model.
    """
    layout = _TEXT if answer_format.schema is None else _STRUCTURED + as_json(answer_format.schema)
    instruction = f"{_INSTRUCTION}{layout}\n{answer_format.description}".rstrip()
    return [{"role": "user", "content": instruction}, {"role": "assistant", "content": _ASSENT}]


def items_message(texts: Sequence[str]) -> Json:
    return {"role": "user", "content": as_json(dict(zip(ids_for(len(texts)), texts, strict=True)))}


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
