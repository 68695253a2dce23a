"""The schema of a composite reply: one required key per id, each with the caller's own schema."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from gateway.batching.base import Json
from gateway.batching.composite.validation import (
    DEFINITIONS,
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_ONE,
    children,
    resolve,
)

_ANSWER = "#/$defs/answer"
# The most properties and levels of nesting in a schema, by kind of upstream.
_SIZE_LIMITS = {"openai": (5000, 10), "azure": (100, 5)}
_ANTHROPIC_MAX_OPTIONAL = 24
_ANTHROPIC_MAX_UNIONS = 16


def nest(own: Json | None, ids: Sequence[str]) -> Json:
    """`own` is the schema for one answer, or None if answers are text."""
    each = {"type": "string"} if own is None else {"$ref": _ANSWER}
    root: Json = {
        "type": "object",
        "properties": dict.fromkeys(ids, each),
        "required": list(ids),
        "additionalProperties": False,
    }
    if own is not None:
        # Providers follow references only to the root's definitions, so the caller's move there.
        answer = _moved(own)
        definitions = {"answer": answer}
        for word in DEFINITIONS:
            for name, schema in answer.pop(word, {}).items():
                definitions[_prefix(word) + name] = schema
        root["$defs"] = definitions
    return root


def _prefix(word: str) -> str:
    return word.removeprefix("$") + "_"


def _moved(schema: Any) -> Any:
    """A copy whose references follow the move. Data, such as an `enum`, is not looked into."""
    if type(schema) is not dict:
        return schema
    copy: Json = {}
    for word, value in schema.items():
        if word == "$ref":
            copy[word] = _moved_reference(value)
        elif word in HOLDS_ONE:
            copy[word] = _moved(value)
        elif word in HOLDS_LIST:
            copy[word] = list(map(_moved, value))
        elif word in HOLDS_MAP:
            copy[word] = {name: _moved(child) for name, child in value.items()}
        elif word != "$schema":
            copy[word] = value
    return copy


def _moved_reference(reference: str) -> str:
    word, _, rest = reference.removeprefix("#/").partition("/")
    if unquote(word) in DEFINITIONS:
        return f"#/$defs/{_prefix(unquote(word))}{rest}"
    return _ANSWER + reference[1:]


def fits(root: Json, kind: str) -> bool:
    """Whether this kind of upstream is documented to take a schema that `nest` made."""
    schemas = list(_walk(root))
    if kind == "anthropic":
        optional = sum(
            len(each.get("properties", {}).keys() - each.get("required", ())) for each in schemas
        )
        unions = sum("anyOf" in each or type(each.get("type")) is list for each in schemas)
        # Its limits are on the compiled grammar, which repeats the answer for every id.
        count = len(root["required"])
        return (
            optional * count <= _ANTHROPIC_MAX_OPTIONAL and unions * count <= _ANTHROPIC_MAX_UNIONS
        )
    if kind not in _SIZE_LIMITS:
        return True
    max_properties, max_levels = _SIZE_LIMITS[kind]
    properties = sum(len(each.get("properties", ())) for each in schemas)
    try:
        return properties <= max_properties and _levels(root, root, {}) <= max_levels
    except RecursionError:
        return False


def _walk(schema: Any) -> Iterator[Json]:
    if type(schema) is dict:
        yield schema
        for child in children(schema):
            yield from _walk(child)


def _levels(schema: Any, root: Json, known: dict[int, int]) -> int:
    """How deep objects and arrays nest. A recursive schema counts one turn."""
    if type(schema) is not dict:
        return 0
    if id(schema) not in known:
        known[id(schema)] = 0
        inside = list(children({word: schema[word] for word in schema if word not in DEFINITIONS}))
        if "$ref" in schema:
            inside.append(resolve(schema["$ref"], root))
        below = max((_levels(child, root, known) for child in inside), default=0)
        known[id(schema)] = below + ("properties" in schema or "items" in schema)
    return known[id(schema)]
