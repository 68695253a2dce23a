"""What browsers and the providers' SDKs send, and where each provider wants its key."""

import asyncio

import pytest

from gateway.cli.check import Verdict, try_connections
from gateway.config.file import key_digest, load_config
from gateway.config.settings import load_settings
from tests.support.replica import embed_all, when_full
from tests.support.upstream import refusal

TEAM = f'[tenants.a]\nkey_sha256 = ["{key_digest("key-a")}"]\n'
CHAT = "/v1/chat/completions"
ASKS = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize("key", [None, "key-a"])
async def test_a_preflight_is_forwarded_as_its_question_alone(launch, upstream, key):
    replica = await launch(TEAM, upstream_api_key="sk-held")
    extra = {"X-HTTP-Method-Override": "POST", "Cookie": "a=b", "X-Forwarded-For": "127.0.0.1"}
    reply = await replica.send(
        CHAT + "?_method=POST", method="OPTIONS", key=key, headers=ASKS | extra
    )
    [sent] = [call.http for call in upstream.calls]
    assert (reply.status, sent.method, sent.raw_path) == (200, "OPTIONS", CHAT)
    assert set(sent.headers) - {"Host", "Content-Length"} == set(ASKS)


async def test_nothing_else_passes_as_a_preflight(launch, upstream):
    replica = await launch(TEAM, upstream_api_key="sk-held")
    await replica.send(CHAT, method="OPTIONS", key=None, headers=ASKS)
    for method, path, body, headers in [
        ("OPTIONS", CHAT, {"model": "m"}, ASKS),
        ("OPTIONS", "/v1/files", None, ASKS),
        ("OPTIONS", CHAT, None, {"Origin": "null"}),
        ("OPTIONS", CHAT, None, ASKS | {"Access-Control-Request-Method": "DELETE"}),
        ("POST", CHAT, None, ASKS),
    ]:
        reply = await replica.send(path, body, method=method, key=None, headers=headers)
        assert reply.error == (401, "invalid_api_key")
    assert len(upstream.calls) == 1


async def test_a_preflight_gets_no_key_from_the_upstreams_url(launch, upstream):
    replica = await launch(TEAM, upstream_url=upstream.url + "?key=held")
    reply = await replica.send(CHAT, method="OPTIONS", key=None, headers=ASKS)
    assert (reply.error, upstream.calls) == ((403, "not_allowed"), [])


async def test_sdk_noise_does_not_keep_requests_apart(launch, upstream):
    replica = await launch(**when_full(2))
    names = ("X-Fern-Runtime", "x-goog-api-client", "X-Server-Timeout", "X-Voyage-Wrapper")
    await asyncio.gather(*(embed_all(replica, [x], headers=dict.fromkeys(names, x)) for x in "12"))
    assert len(upstream.calls) == 1


@pytest.mark.parametrize(
    ("base", "path", "key", "header"),
    [
        ("", "/v1beta/models", "k", "x-goog-api-key"),
        ("", "/v1beta/models/g", "k", "x-goog-api-key"),
        ("/v1beta", "/files", "k", "x-goog-api-key"),
        ("", "/v1beta/cachedContents", "k", "x-goog-api-key"),
        ("", "/v1beta/openai/models", "k", "Authorization"),
        ("/v1beta/openai", "/v1/models", "k", "Authorization"),
        ("", "/v1beta/models", "ya29.token", "Authorization"),
    ],
)
async def test_geminis_key_goes_where_the_route_reads_it(launch, upstream, base, path, key, header):
    url = upstream.url + base
    replica = await launch(upstream_url=url, upstream_kind="gemini", upstream_api_key=key)
    await replica.send(path, method="GET")
    assert {"Authorization", "x-goog-api-key"} & set(upstream.calls[0].http.headers) == {header}


@pytest.mark.parametrize(("key", "is_ok"), [("good", True), ("bad", False)])
async def test_check_sees_geminis_400_as_a_refused_key(upstream, key, is_ok):
    async def gemini(call):
        is_good = call.http.headers.get("x-goog-api-key") == "good"
        return None if is_good else refusal(400, "API key not valid.")

    upstream.behave = gemini
    given = {"URL": upstream.url, "KIND": "gemini", "API_KEY": key}
    settings = load_settings({f"BATCHGATE_UPSTREAM_{name}": given[name] for name in given})
    [(verdict, text)] = await try_connections(settings, load_config(settings, {}))
    assert (verdict is Verdict.FAILED, "refuses the key" in text) == (not is_ok, not is_ok)
