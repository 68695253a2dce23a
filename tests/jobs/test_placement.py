import json

import pytest

from gateway.config.file import Config
from gateway.config.settings import Settings
from gateway.jobs.placement import item_count
from gateway.jobs.records import Job, Template
from gateway.jobs.templates import head_for


@pytest.mark.parametrize(
    ("value", "count"),
    [("a", 1), ('"a", "b"', 1), (["a\\", '"', "["], 3), ([1, 2, 3], 1), ([[1, 2], [3]], 2)],
)
def test_an_embeddings_line_counts_its_inputs(value, count):
    head = head_for(Job(1, Template("red", "/v1/embeddings"), True), Settings(), Config({}, {}))
    assert item_count(head, json.dumps({"model": "m", "input": value}).encode()) == count
