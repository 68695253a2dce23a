import gzip
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.profiles import PROFILES
from gateway.upstream.client import join_url
from gateway.upstream.faults import Fault, classify, reported_limits, retry_after_ms
from gateway.upstream.meter import Meter


@pytest.mark.parametrize(
    ("base", "target", "joined"),
    [
        ("http://h", "/v1/embeddings", "http://h/v1/embeddings"),
        ("http://h:81/v1/", "/v1/models?a=%20", "http://h:81/v1/models?a=%20"),
        ("http://h/api/v4", "/v1/chat", "http://h/api/v4/chat"),
        ("http://h/v1beta/openai", "/embeddings", "http://h/v1beta/openai/embeddings"),
        ("http://h/v1", "/v1beta/x", "http://h/v1/v1beta/x"),
        ("http://h/vllm", "/v1/x", "http://h/vllm/v1/x"),
        ("http://h/d?api-version=1", "/embeddings?b=2", "http://h/d/embeddings?api-version=1&b=2"),
        ("http://[::1]:81", "/@other/", "http://[::1]:81/@other/"),
    ],
)
def test_url_joining(base, target, joined):
    assert str(join_url(base, target)) == joined


@pytest.mark.parametrize(
    ("kind", "status", "body", "fault"),
    [
        ("openai", 429, b'{"code": "rate_limit_exceeded"}', Fault.RATE),
        ("openai", 429, b'{"code": "project_spend_limit_exceeded"}', Fault.BILLING),
        ("openai", 429, b'{"message": "Request too large for m"}', Fault.CONTENT),
        ("openai", 400, b"cannot embed 'credit balance'", Fault.CONTENT),
        ("anthropic", 400, b"Your credit balance is too low", Fault.BILLING),
        ("generic", 402, b"", Fault.BILLING),
        ("generic", 401, b"\xff", Fault.SHARED),
        ("tei", 424, b"", Fault.CONTENT),
        ("anthropic", 529, b"", Fault.SERVER),
    ],
)
def test_what_an_error_means(kind, status, body, fault):
    assert classify(status, body, PROFILES[kind]) is fault


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"retry-after": "2", "retry-after-ms": "150.5"}, 150.5),
        ({"retry-after": "2"}, 2000),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:12 GMT"}, 2000),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "-1"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, expected):
    assert retry_after_ms(headers, wall_clock_s=10) == expected


@pytest.mark.parametrize(
    ("limit", "reset", "rpm"),
    [("3000", "20ms", 3000), ("3", "20s", 3), ("10", "1s", 600), ("0", "", None), ("x", "", None)],
)
def test_reported_request_limit(limit, reset, rpm):
    headers = {"x-ratelimit-limit-requests": limit, "x-ratelimit-reset-requests": reset}
    assert reported_limits(headers).rpm == rpm


REPLIES = [
    (
        b'{"text": "\\"prompt_tokens\\": 9", '
        b'"usage": {"prompt_tokens": 120, "completion_tokens": 34}}',
        (120, 34),
    ),
    (
        b'data: {"usage":{"input_tokens":5,"cache_read_input_tokens":70,"output_tokens":1}}\n\n'
        b'data: {"usage":{"output_tokens":250}}\n\n',
        (75, 250),
    ),
    (b'{"done":true,"prompt_eval_count":26,"eval_count":298}\n', (26, 298)),
    (b'{"usage": null}', (None, 0)),
]


@given(st.sampled_from(REPLIES), st.booleans(), st.sets(st.integers(0, 150)))
def test_usage_is_read_however_the_bytes_are_cut(reply, zipped, cuts):
    body, tokens = reply
    body, meter = gzip.compress(body) if zipped else body, Meter("gzip" if zipped else "")
    edges = [0, *sorted(cuts), 1000]
    for start, end in pairwise(edges):
        meter.feed(body[start:end])
    assert meter.tokens == tokens
