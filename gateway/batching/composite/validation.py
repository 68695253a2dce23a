"""The part of JSON Schema that the gateway can check, and the check.

`pattern` and `format` are never checked here: a caller's regular expression could stall the event
loop, and providers disagree on formats. They are left to an upstream that enforces them.

This is not the jsonschema library because it must bound the work that a caller's schema can cause.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sized
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

import msgspec

from gateway.batching.base import Json
from gateway.batching.details import Obstacle, Unbatchable

_MAX_SUBSCHEMAS = 2000
_MAX_DEPTH = 32
# References let a small schema ask for exponential work.
_MAX_STEPS = 20_000
# A long rule or a wide object counts as several steps each time that it is read.
_BYTES_PER_STEP, _MEMBERS_PER_STEP = 256, 32
_READ_WHOLE = frozenset({"type", "enum", "const", "required", "$ref", "multipleOf"})
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")

DEFINITIONS = ("$defs", "definitions")
HOLDS_ONE = ("items", "additionalProperties", "not")
HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
HOLDS_MAP = ("properties", *DEFINITIONS)

_UNCHECKED = ("pattern", "format")
# Under these, passing over a rule can fail a valid value, or pass one that the other rules fail.
_NEGATING = ("not", "oneOf")
_NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "deprecated"}
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
    "integer": (int,),
    "number": (int, float),
}
_NUMBER = _TYPES["number"]
_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}
_LENGTHS: dict[str, tuple[type[Sized], Callable[[int, int], bool]]] = {
    "minLength": (str, operator.ge),
    "maxLength": (str, operator.le),
    "minItems": (list, operator.ge),
    "maxItems": (list, operator.le),
    "minProperties": (dict, operator.ge),
    "maxProperties": (dict, operator.le),
}


def children(schema: Json) -> Iterator[Any]:
    """The schemas directly inside this one, definitions included."""
    for word, value in schema.items():
        yield from _held(word, value)


def _held(word: str, value: Any) -> list[Any]:
    if word in HOLDS_ONE:
        return [value]
    if word in HOLDS_MAP:
        return list(value.values())
    return value if word in HOLDS_LIST else []


def resolve(reference: str, root: Json) -> Any:
    """What a local `$ref` points at, or None."""
    start, *steps = map(unquote, reference.split("/"))
    found: Any = root if reference[:1] == start == "#" else None
    for step in steps:
        if type(found) is list and _INDEX.fullmatch(step) and int(step) < len(found):
            found = found[int(step)]
        else:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if type(found) is dict else None
    return found


def unchecked_keywords(root: Json) -> list[str]:
    """Those in this schema that `conforms` passes over, and so only an upstream can enforce.

    Raises Unbatchable at a keyword whose meaning `conforms` could not keep.
    """
    schemas = _subschemas(root)
    known = set(map(id, schemas))
    if any(id(resolve(each["$ref"], root)) not in known for each in schemas if "$ref" in each):
        raise Unbatchable(Obstacle.SCHEMA, "$ref")
    unchecked = _unchecked_in(schemas)
    if unchecked and (negated := _unchecked_in(_negated(schemas, root))):
        raise Unbatchable(Obstacle.SCHEMA, negated[0])
    return unchecked


def _unchecked_in(schemas: list[Json]) -> list[str]:
    return [word for word in _UNCHECKED if any(word in each for each in schemas)]


def _subschemas(root: Json) -> list[Json]:
    """The root and all inside it. Raises Unbatchable if one is not understood, or for too many."""
    found = [(root, 1)]
    for schema, depth in found:
        for word, value in schema.items():
            if not _understood(word, value):
                raise Unbatchable(Obstacle.SCHEMA, word)
            for child in _held(word, value):
                is_too_much = len(found) >= _MAX_SUBSCHEMAS or depth >= _MAX_DEPTH
                if type(child) is dict and not is_too_much:
                    found.append((child, depth + 1))
                elif type(child) is not bool:
                    raise Unbatchable(Obstacle.SCHEMA, word)
    return [schema for schema, _ in found]


def _negated(schemas: list[Json], root: Json) -> list[Json]:
    """Those that `not` or `oneOf` lead to, directly or through references."""
    pending = [
        child
        for each in schemas
        for word in _NEGATING
        if word in each
        for child in _held(word, each[word])
    ]
    reached: dict[int, Json] = {}
    while pending:
        if type(schema := pending.pop()) is dict and id(schema) not in reached:
            reached[id(schema)] = schema
            pending += children(schema)
            pending += [resolve(schema["$ref"], root)] if "$ref" in schema else []
    return list(reached.values())


def _understood(word: str, value: Any) -> bool:
    if word in _NOTES or word in HOLDS_ONE or word == "const":
        return True
    if word in HOLDS_LIST or word == "enum":
        return type(value) is list
    if word in HOLDS_MAP:
        return type(value) is dict
    if word in _BOUNDS:
        return type(value) in _NUMBER and (word != "multipleOf" or value > 0)
    if word in _LENGTHS:
        return type(value) is int
    if word == "type":
        return all(type(name) is str and name in _TYPES for name in _listed(value))
    if word == "required":
        return type(value) is list and all(type(name) is str for name in value)
    if word in _UNCHECKED or word == "$ref":
        return type(value) is str
    return word == "uniqueItems" and type(value) is bool


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def conforms(value: Any, root: Json) -> bool:
    """Whether the value is valid under a schema that is understood. False if that is slow."""
    try:
        return _Check(root).passes(value, root)
    except (ValueError, RecursionError):
        return False


def _identity(value: Any) -> Any:
    """Equal and hashable for equal JSON: 1 is 1.0, but is not true."""
    if type(value) is list:
        return tuple(map(_identity, value))
    if type(value) is dict:
        return frozenset((name, _identity(member)) for name, member in value.items())
    return type(value) is bool, value


def _has_type(value: Any, name: str) -> bool:
    whole = name == "integer" and type(value) is float and value.is_integer()
    return whole or type(value) in _TYPES[name]


class _Check:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._steps = 0

    def passes(self, value: Any, schema: Json | bool) -> bool:
        self._spend(1)
        if isinstance(schema, bool):
            return schema
        return all(self._obeys(value, word, schema) for word in schema)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("too much work")

    def _obeys(self, value: Any, word: str, schema: Json) -> bool:
        rule = schema[word]
        if word in _READ_WHOLE:
            self._spend(len(msgspec.json.encode(rule)) // _BYTES_PER_STEP)
        match word:
            case "type":
                return any(_has_type(value, name) for name in _listed(rule))
            case "enum" | "const":
                options = rule if word == "enum" else [rule]
                return any(value == one and _identity(value) == _identity(one) for one in options)
            case "$ref":
                return self.passes(value, resolve(rule, self._root))
            case "not":
                return not self.passes(value, rule)
            case "allOf":
                return all(self.passes(value, option) for option in rule)
            case "anyOf":
                return any(self.passes(value, option) for option in rule)
            case "oneOf":
                return sum(self.passes(value, option) for option in rule) == 1
        if word in _BOUNDS:
            return type(value) not in _NUMBER or _BOUNDS[word](value, rule)
        if word in _LENGTHS:
            kind, holds = _LENGTHS[word]
            return type(value) is not kind or holds(len(value), rule)
        if type(value) is list:
            return self._array_obeys(value, word, schema)
        return type(value) is not dict or self._object_obeys(value, word, schema)

    def _array_obeys(self, value: list[Any], word: str, schema: Json) -> bool:
        first = schema.get("prefixItems", ())
        if word == "prefixItems":
            return all(map(self.passes, value, first))
        if word == "items":
            return all(self.passes(entry, schema[word]) for entry in value[len(first) :])
        if word == "uniqueItems" and schema[word]:
            self._spend(len(value))
            return len(set(map(_identity, value))) == len(value)
        return True

    def _object_obeys(self, value: Json, word: str, schema: Json) -> bool:
        named = schema.get("properties", {})
        self._spend(len(value) // _MEMBERS_PER_STEP)
        if word == "required":
            return all(name in value for name in schema[word])
        if word == "properties":
            return all(self.passes(value[name], named[name]) for name in value if name in named)
        if word == "additionalProperties":
            others = (member for name, member in value.items() if name not in named)
            return all(self.passes(member, schema[word]) for member in others)
        return True
