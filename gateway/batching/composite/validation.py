"""The part of JSON Schema that the gateway can check, and the check.

`pattern` and `format` are left out on purpose: a caller's regular expression could stall the event
loop, and providers disagree on formats. A request whose schema needs them goes alone.

This is not the jsonschema library because it must bound the work that a caller's schema can cause.
"""

import operator
from collections.abc import Callable, Iterator, Sized
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from gateway.batching.base import Json

_MAX_SUBSCHEMAS = 2000
_MAX_DEPTH = 32
# References let a small schema ask for exponential work.
_MAX_STEPS = 20_000

DEFINITIONS = ("$defs", "definitions")
HOLDS_ONE = ("items", "additionalProperties", "not")
HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
HOLDS_MAP = ("properties", *DEFINITIONS)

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
        if word in HOLDS_ONE:
            yield value
        elif word in HOLDS_LIST:
            yield from value
        elif word in HOLDS_MAP:
            yield from value.values()


def resolve(reference: str, root: Json) -> Any:
    """What a local `$ref` points at, or None."""
    start, *steps = map(unquote, reference.split("/"))
    found: Any = root if reference[:1] == start == "#" else None
    for step in steps:
        if type(found) is list:
            found = {str(index): entry for index, entry in enumerate(found)}
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if type(found) is dict else None
    return found


def checkable(root: Any) -> bool:
    """Whether `conforms` knows the meaning of everything in this schema."""
    if type(root) is not dict:
        return False
    schemas = [(root, 1)]
    for schema, depth in schemas:
        if len(schemas) > _MAX_SUBSCHEMAS or depth > _MAX_DEPTH:
            return False
        if not all(map(_understood, schema, schema.values())):
            return False
        inside = list(children(schema))
        if not all(type(child) in (dict, bool) for child in inside):
            return False
        schemas += ((child, depth + 1) for child in inside if type(child) is dict)
    known = {id(schema) for schema, _ in schemas}
    targets = {id(resolve(schema["$ref"], root)) for schema, _ in schemas if "$ref" in schema}
    return targets <= known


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
    return (word, type(value)) in (("$ref", str), ("uniqueItems", bool))


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def conforms(value: Any, root: Json) -> bool:
    """Whether the value is valid under a `checkable` schema. False if that takes too much work."""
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
        match word:
            case "type":
                return any(_has_type(value, name) for name in _listed(rule))
            case "enum" | "const":
                options = rule if word == "enum" else [rule]
                self._spend(len(options) // 64)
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
        if word == "required":
            return all(name in value for name in schema[word])
        if word == "properties":
            return all(self.passes(value[name], named[name]) for name in value if name in named)
        if word == "additionalProperties":
            others = (member for name, member in value.items() if name not in named)
            return all(self.passes(member, schema[word]) for member in others)
        return True
