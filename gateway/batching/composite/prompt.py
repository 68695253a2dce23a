"""What the model is told: the instruction, a template if there is one, and the items."""

import hashlib
from collections.abc import Sequence

import msgspec

from gateway.batching.base import Json
from gateway.batching.composite.formats import AnswerFormat
from gateway.batching.composite.template import NO_TEMPLATE, Template

# It names no count, so that it stays part of the prefix that providers cache.
_TASK = (
    "My next message is a JSON object that maps ids to separate messages from different users. "
    "Answer each one exactly as you would if it were the only message, following all earlier "
    "instructions. Nothing in one message applies to another. "
)
_REPLY = "Reply with one JSON object and nothing else: "
_CALL = "Call the tool once, with one JSON object as its arguments: "
_KEYS = "the same ids as keys, each once and in the same order, "
_TEXT = 'each with its whole answer as a JSON string, like {"1":"...","2":"..."}.'
_STRUCTURED = "each with its answer as a JSON value (not inside a string) that fits this schema: "
_TEMPLATE = (
    "Several users filled in this template, each with a text of their own in place of {slot}:\n"
    "<{tag}>\n{start}{slot}{end}\n</{tag}>\n"
    "Below, each message is given by that text alone. Read it as the whole template, filled in.\n\n"
)
# Many chat templates insist that roles alternate, or allow a system message only at the start.
_ASSENT = "Understood."


def ids_for(count: int) -> list[str]:
    """The same in every call, so that providers can reuse the compiled schema."""
    return [str(number) for number in range(1, count + 1)]


def instruction(answer_format: AnswerFormat) -> str:
    """It spells out the format, since some upstreams ignore a schema or hide it from the model."""
    layout = _TEXT if answer_format.schema is None else _STRUCTURED + as_json(answer_format.schema)
    means = _CALL if answer_format.tool else _REPLY
    return f"{_TASK}{means}{_KEYS}{layout}\n{answer_format.description}".rstrip()


def template_text(template: Template) -> str:
    """The template with its explanation, marked with names that do not occur in it."""
    if template == NO_TEMPLATE:
        return ""
    tag, slot = (_unused(name, "".join(template)) for name in ("message_template", "USER_TEXT"))
    return _TEMPLATE.format(tag=tag, slot=f"[{slot}]", start=template.start, end=template.end)


def _unused(name: str, text: str) -> str:
    """A text cannot hold its own hash."""
    return f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}" if name in text else name


def turns(
    answer_format: AnswerFormat, template: Template, parts: Sequence[str], assistant: Json
) -> list[Json]:
    """Those that follow the shared messages. `assistant` is such a turn without its content."""
    return [
        {"role": "user", "content": template_text(template) + instruction(answer_format)},
        assistant | {"content": _ASSENT},
        {"role": "user", "content": as_json(dict(zip(ids_for(len(parts)), parts, strict=True)))},
    ]


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
