"""The released error codes, with their statuses and headers, in each API's own shape."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.compatibility.record import assert_kept
from tests.support.replica import when_full
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until

ROUTES = {
    "OpenAI": ["/v1/embeddings", "/v1/chat/completions", "/v1/completions", "/v1/moderations"],
    "Anthropic": ["/v1/messages", "/v1/messages/count_tokens", "/v1/messages?beta=true"],
    "Cohere": ["/v1/embed", "/v2/embed"],
    "TEI and Ollama": ["/embed", "/api/embed", "/api/embeddings", "/api/chat", "/api/generate"],
    "unknown": ["/v1/other"],
}
BODY = {"model": "m", "max_tokens": 8, "messages": [{"role": "user", "content": "hi"}]}


def without_wording(document):
    """A message is for people, and may be reworded."""
    if isinstance(document, dict):
        return {key: without_wording(value) for key, value in document.items()}
    return re.sub(r"^batchgate: .+", "batchgate: ...", document) if document else document


def describe(reply):
    return {
        "status": reply.status,
        "headers": [name for name in ("Retry-After", "X-Should-Retry") if name in reply.headers],
        "content type": reply.headers["Content-Type"],
        "body": without_wording(reply.json),
    }


async def assert_error(code, replica, body=BODY, **options):
    """In the two shapes that also give the error a type."""
    paths = {"OpenAI": "/v1/chat/completions", "Anthropic": "/v1/messages"}
    replies = {api: await replica.send(path, body, **options) for api, path in paths.items()}
    assert_kept("errors", code, {api: describe(reply) for api, reply in replies.items()})


@pytest.mark.parametrize("api", ROUTES)
async def test_a_route_has_its_apis_error_shape(launch, api):
    replica = await launch()
    for path in ROUTES[api]:
        assert_kept("error shapes", api, describe(await replica.send(path, BODY, priority="?")))


async def test_invalid_header(launch):
    replica, too_long = await launch(), "x" * 300
    for header in ("tenant", "priority", "mode", "queue_timeout_ms", "session"):
        await assert_error("invalid_header", replica, **{header: too_long})


async def test_invalid_api_key(launch):
    replica = await launch('[tenants.a]\nkey_env = "A_KEY"', {"A_KEY": "right"})
    await assert_error("invalid_api_key", replica, key="wrong")


async def test_not_allowed(launch):
    replica = await launch(upstream_api_key="held")
    await assert_error("not_allowed", replica, headers={"Origin": "https://page.example"})


async def test_body_too_large(launch):
    replica = await launch(max_body_mb=0.001)
    await assert_error("body_too_large", replica, BODY | {"user": "x" * 2000})


async def test_queue_timeout_and_queue_full(launch, upstream):
    replica = await launch(max_in_flight=1, max_queued_per_tenant=1)
    upstream.hold()
    requests = spawn(replica.chat("takes the slot"))
    await until(lambda: upstream.calls)
    await assert_error("queue_timeout", replica, queue_timeout_ms=20)
    # One of the two fills the queue, and the other is refused.
    requests += spawn(replica.chat("one"), replica.chat("other"))
    await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    await assert_error("queue_full", replica)
    upstream.release()
    await asyncio.gather(*requests)


async def test_upstream_unreachable(launch, upstream):
    async def resets(call):
        call.http.transport.abort()

    upstream.behave = resets
    await assert_error("upstream_unreachable", await launch())


async def test_upstream_timeout(launch, upstream):
    upstream.hold()
    await assert_error("upstream_timeout", await launch(upstream_timeout_s=0.05))


async def test_upstream_error(launch, upstream):
    async def quotes_an_input(_):
        return refusal(429, "See your account", headers={"Retry-After": "60"})

    upstream.behave, replica = quotes_an_input, await launch(**when_full(2))
    for reply in await asyncio.gather(replica.embed("zebra"), replica.embed("account")):
        assert_kept("errors", "upstream_error", {"OpenAI": describe(reply)})


@pytest.mark.parametrize(("status", "code"), [(400, "invalid_body"), (500, "internal_error")])
def test_an_error_that_no_quick_request_causes_is_still_documented(status, code):
    """One takes a minute of silence from the client, and the other a bug in the gateway."""
    page = Path(__file__).parents[2] / "docs" / "requests.md"
    assert f"| {status} | `{code}` |" in page.read_text()
