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
        ("tei", 424, b"", Fault.SERVER),
        ("gemini", 400, b'{"details": [{"reason": "API_KEY_INVALID"}]}', Fault.SHARED),
        ("gemini", 400, b'[{"error": {"message": "Please pass a valid API key"}}]', Fault.SHARED),
        ("gemini", 400, rb'{"message": "Cannot embed \"API_KEY_INVALID\""}', Fault.CONTENT),
        ("generic", 429, b"insufficient_quota", Fault.BILLING),
        ("generic", 429, b"insufficient_quota: see /error-code#token-limit", Fault.RATE),
        ("generic", 429, b"insufficient_quota: Allocated quota exceeded", Fault.RATE),
        ("generic", 429, b"insufficient_quota: Free allocated quota exceeded", Fault.BILLING),
        ("anthropic", 529, b"", Fault.SERVER),
    ],
)
def test_what_an_error_means(kind, status, body, fault):
    assert classify(status, body, PROFILES[kind]) is fault


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"retry-after": "1", "retry-after-ms": "150.5"}, 150.5),
        ({"retry-after": "2", "retry-after-ms": "150.5"}, 2000),
        ({"retry-after": "1", "retry-after-ms": "3000"}, 3000),
        ({"retry-after": "86400", "retry-after-ms": "3000"}, 3000),
        ({"retry-after": "1", "retry-after-ms": "0"}, 1000),
        ({"retry-after": "86400"}, 86_400_000),
        ({"retry-after": "0"}, None),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:02 GMT"}, None),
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


@pytest.mark.parametrize(
    ("headers", "body", "expected"),
    [
        ({}, b'[{"error": {"details": [{"retryDelay": "17.5s"}]}}]', 17_500),
        ({"retry-after": "1"}, b'{"retryDelay":"9s"}', 9000),
        ({}, b'{"retryDelay": "0s"}', None),
        ({}, rb'{"message": "quoting \"retryDelay\": \"20s\""}', None),
    ],
)
def test_retry_delay_in_the_body(headers, body, expected):
    assert retry_after_ms(headers, 10, body) == expected


@pytest.mark.parametrize(
    ("kind", "headers", "expected"),
    [
        # Groq's, after the day's first call and after most of them.
        (
            "generic",
            "limit-requests=14400 remaining-requests=14399 reset-requests=6s limit-tokens=6000",
            (None, 6000),
        ),
        ("generic", "limit-requests=1000 reset-requests=23h1m0s", (None, None)),
        ("openai", "limit-requests=500 remaining-requests=499 reset-requests=120ms", (500, None)),
        ("mistral", "limit-req-minute=720 limit-tokens-minute=5000000", (720, 5_000_000)),
        ("azure", "limit-requests=10 limit-tokens=10000", (None, 10_000)),
        ("azure", "limit-requests=10 renewalperiod-requests=10", (60, None)),
        ("azure", "limit-requests=5 reset-requests=0 renewalperiod-requests=60", (5, None)),
        ("generic", "limit-tokens=9000 renewalperiod-tokens=86400", (None, None)),
    ],
)
def test_limits_are_read_in_their_own_units(kind, headers, expected):
    named = dict(f"x-ratelimit-{each}".split("=") for each in headers.split())
    assert reported_limits(named, PROFILES[kind])[:2] == expected
