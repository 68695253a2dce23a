import pytest

from gateway.config.profiles import PROFILES
from gateway.upstream.endpoint import BaseUrl
from gateway.upstream.faults import Fault, classify, reported_limits, retry_after_ms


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
    assert str(BaseUrl(base).join(target)) == joined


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
