"""The comparison with the record allows additions and nothing else."""

import pytest

from tests.compatibility.record import differences, key_paths

RECORD = {"type": "counter", "labels": ["mode"]}


def test_additions_are_allowed():
    current = {"type": "counter", "labels": ["tenant", "mode"], "unit": "s"}
    assert not list(differences(RECORD, current, "metric"))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"labels": ["mode"]}, "metric > type is gone"),
        ({"type": "counter", "labels": []}, "metric > labels > mode is gone"),
        ({"type": "gauge", "labels": ["mode"]}, "metric > type was 'counter' and is 'gauge'"),
        ({"type": "counter", "labels": "mode"}, "metric > labels was ['mode'] and is 'mode'"),
    ],
)
def test_a_loss_or_a_change_is_named(current, expected):
    assert list(differences(RECORD, current, "metric")) == [expected]


def test_keys_are_found_inside_lists():
    assert key_paths({"rows": [{"a": 1}, {"b": None}]}) == ["rows", "rows[].a", "rows[].b"]
