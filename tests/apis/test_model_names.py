"""Finding every model that a request names, and renaming one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.apis.model_names import (
    models_in_json,
    models_in_pairs,
    models_in_path,
    renamed_in_json,
    renamed_in_pairs,
    renamed_in_path,
)


@pytest.mark.parametrize(
    ("body", "names"),
    [
        (b'{"model": "a", "metadata": {"model": "not one"}}', ["a"]),
        (b'{"input": "a", "model": null}', [""]),
        (b'{"model": "a", "Model": "b"}', ["a", "b"]),
        (rb'{"mod\u0065l": "a", "temperature": NaN}', ["a"]),
        ('{"model": "a"}'.encode("utf-16"), ["a"]),
        (b'{"model": "a", "models": ["b"], "fallbacks": [{"model": "c"}]}', ["a", "b", "c"]),
        (b'{"requests": [{"params": {"model": "a"}}, {"model": "b"}]}', ["", "a", "b"]),
        (b'{"model": "a", "tools": [{"input_schema": {"properties": {"model": {}}}}]}', ["a"]),
        (b'{"model": ["a"]}', None),
        (b'{"model": "a"} {"model": "b"}', None),
        (b"[]", None),
        (rb'{"model": "a", "mod\u0065l": "b"}', None),
        (b'{"session": {"model": "a", "model": "b"}}', None),
        (b'{"session": {"model": "a"}, "session": {}}', None),
        (b'{"model": "a", "Session": {"MODEL": "b"}, "n": 1, "n": 2}', ["a", "b"]),
    ],
)
def test_the_models_in_a_body(body, names):
    assert models_in_json(body) == names


def test_the_models_in_a_query_and_in_an_unknown_path():
    assert models_in_pairs("a=model&m%6Fdel=x%2Fy&MODEL=z") == ["x/y", "z"]
    assert models_in_path("/v1beta/models/a-1:batchGenerateContent") == ["a-1"]
    assert models_in_path("/model/b%3A0/converse") == ["b:0"]


NAMES = st.sampled_from(["fast", "org/é", "model", "@0"])
VALUES = st.recursive(
    NAMES | st.text(max_size=5) | st.just('"model": "fast"') | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
)


@given(NAMES, st.dictionaries(NAMES, VALUES), st.booleans(), st.sampled_from([None, 2]))
def test_renaming_changes_only_the_top_level_model(old, others, escaped, indent):
    def written(model):
        fields = others | {"model": model, "last": {"model": old}}
        return json.dumps(fields, ensure_ascii=escaped, indent=indent).encode()

    assert renamed_in_json(written(old), old, "real") == written("real")
    assert renamed_in_json(written("another"), old, "real") is None


@pytest.mark.parametrize(
    "body",
    [rb'{"mod\u0065l": "f\u0061st"}', rb'{"input": "\ud83d", "t": NaN, "model": "fast"}'],
)
def test_renaming_in_an_unusual_body(body):
    assert json.loads(renamed_in_json(body, "fast", "real"))["model"] == "real"


def test_renaming_in_a_path_and_a_query():
    assert renamed_in_path("/v1/models/f%61st:predict", "fast", "a b") == "/v1/models/a%20b:predict"
    assert renamed_in_path("/v1/models/faster", "fast", "real") == "/v1/models/faster"
    assert renamed_in_pairs("a=fast&model=fast", "fast", "o/r") == "a=fast&model=o%2Fr"
