import copy

import pytest

from gateway.batching.composite.nesting import fits, nest
from gateway.batching.composite.validation import conforms, unchecked_keywords
from gateway.batching.details import Unbatchable

TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}},
    "additionalProperties": False,
}
# Each schema, with a value that it takes and one that it does not.
CASES = [
    ({"type": "integer"}, 2.0, True),
    ({"type": ["number", "null"]}, None, "1"),
    ({"enum": [1, "a"]}, 1.0, True),
    ({"const": {"$ref": "#/x"}}, {"$ref": "#/x"}, {"$ref": "#/$defs/answer/x"}),
    ({"minimum": 1, "exclusiveMaximum": 5}, 1, 5),
    ({"multipleOf": 0.1}, 0.3, 0.35),
    ({"maxLength": 2}, "日本", "abc"),
    ({"minItems": 1}, [0], []),
    ({"uniqueItems": True}, [1, True], [{"a": 1}, {"a": 1.0}]),
    ({"prefixItems": [{"type": "string"}], "items": {"type": "null"}}, ["a", None], ["a", "b"]),
    ({"required": ["a"]}, {"a": None}, {"b": 1}),
    ({"properties": {"$ref": {"type": "string"}}}, {"$ref": "a"}, {"$ref": 1}),
    ({"anyOf": [{"type": "null"}, {"minimum": 3}]}, 3, 2),
    ({"oneOf": [{"minimum": 1}, {"minimum": 3}]}, 2, 3),
    ({"allOf": [{"minimum": 1}, {"not": {"const": 2}}]}, 1, 2),
    ({"prefixItems": [{"const": 1}, {"$ref": "#/prefixItems/0"}]}, [1, 1], [1, 2]),
    (TREE, {"kids": [{"kids": []}]}, {"kids": [{"1": {}}]}),
    ({"$ref": "#/$defs/answer", "$defs": {"answer": {"const": 1}}}, 1, 2),
    ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"const": 1}}}, 1, 2),
    ({"properties": {"a": {"const": 1}, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": 2}),
    (
        {
            "prefixItems": [{"$ref": "#/$defs/a"}, {"$ref": "#/definitions/a"}],
            "$defs": {"a": {"const": 1}},
            "definitions": {"a": {"const": 2}},
        },
        [1, 2],
        [1, 1],
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_a_schema_means_the_same_alone_and_nested(schema, good, bad):
    assert not unchecked_keywords(schema)
    assert conforms(good, schema)
    assert not conforms(bad, schema)
    before = copy.deepcopy(schema)
    root = nest(schema, ["1", "2"])
    assert schema == before
    assert not unchecked_keywords(root)
    assert conforms({"1": good, "2": good}, root)
    assert not conforms({"1": good, "2": bad}, root)
    assert not conforms({"1": good}, root)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "#/default", "default": {"pattern": "a"}}, "$ref"),
        ({"anyOf": [{}], "$ref": "#/anyOf/1"}, "$ref"),
        ({"$id": "x"}, "$id"),
        ({"properties": {"a": {"patternProperties": {}}}}, "patternProperties"),
        ({"type": "text"}, "type"),
        ({"type": [{}]}, "type"),
        ({"items": [{}]}, "items"),
        ({"properties": []}, "properties"),
        ({"properties": {"secret": 1}}, "properties"),
        ({"multipleOf": 0}, "multipleOf"),
        ({"exclusiveMinimum": True}, "exclusiveMinimum"),
        ({"anyOf": [{} for _ in range(3000)]}, "anyOf"),
        ({"pattern": 1}, "pattern"),
        ({"not": {"pattern": "a"}}, "pattern"),
        ({"pattern": "a", "oneOf": [{"items": {"format": "date"}}]}, "format"),
        ({"not": {"$ref": "#/$defs/a"}, "$defs": {"a": {"pattern": "a"}}}, "pattern"),
        ({"pattern": "a", "items": {"oneOf": [{"$ref": "#"}]}}, "pattern"),
    ],
)
def test_what_cannot_be_checked_is_named(schema, keyword):
    with pytest.raises(Unbatchable) as refusal:
        unchecked_keywords(schema)
    assert str(refusal.value.detail) == f"schema: {keyword}"


def test_pattern_and_format_are_left_to_the_upstream():
    slow = {"type": "string", "pattern": "^(a+)+$"}
    schema = {"anyOf": [slow, {"type": "null", "format": "date"}], "not": {"const": "b"}}
    assert unchecked_keywords(schema) == ["pattern", "format"]
    assert conforms("a" * 100 + "!", schema)
    assert not conforms(1, schema)
    assert not unchecked_keywords({"not": {"properties": {"pattern": {}, "format": {}}}})


def test_endless_and_exponential_schemas_fail_instead_of_hanging():
    assert not conforms(1, {"not": {"$ref": "#"}})
    chain = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    assert not conforms(1, {"$ref": "#/$defs/0", "$defs": chain | {"60": {}}})


@pytest.mark.parametrize(
    ("rule", "value"),
    [
        ({"required": ["a"] * 20_000}, {"a": 1}),
        ({"type": ["null"] * 20_000 + ["integer"]}, 1),
        ({"properties": {}}, dict.fromkeys(map(str, range(2000)))),
    ],
)
def test_a_long_rule_or_wide_object_is_not_read_a_thousand_times(rule, value):
    chain = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(10)}
    assert conforms(value, rule)
    assert not conforms(value, {"$ref": "#/$defs/0", "$defs": chain | {"10": rule}})


def test_key_order_is_kept():
    root = nest({"properties": {"why": {}, "label": {}}}, ["1", "2", "10"])
    assert list(root["properties"]) == ["1", "2", "10"]
    assert list(root["$defs"]["answer"]["properties"]) == ["why", "label"]


def test_provider_limits():
    deep = {"type": "string"}
    for _ in range(4):
        deep = {"properties": {"a": deep}}
    assert fits(nest(deep, "12"), "azure")
    assert not fits(nest({"items": deep}, "12"), "azure")
    assert fits(nest({"items": deep}, "12"), "openai")
    assert fits(nest(TREE, "12"), "azure")
    assert not fits(nest({"properties": {str(n): {} for n in range(99)}}, "12"), "azure")
    ids = [str(n) for n in range(17)]
    assert fits(nest({"type": ["string", "null"]}, ids[:16]), "anthropic")
    assert not fits(nest({"type": ["string", "null"]}, ids), "anthropic")
