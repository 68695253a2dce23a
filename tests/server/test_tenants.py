"""Tenant keys, and what a key that the gateway holds may be used for."""

import asyncio

import pytest

from gateway.apis.registry import find_route, is_allowed_path
from gateway.config.file import key_digest
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.waiting import spawn, until


def tenant(name, extra=""):
    return f'[tenants.{name}]\nkey_sha256 = ["{key_digest(f"key-{name}")}"]\n{extra}\n'


@pytest.mark.parametrize("header", ["Authorization", "x-api-key", "api-key"])
async def test_key_in_any_header_is_swapped_for_the_held_one(launch, upstream, header):
    replica = await launch(tenant("a"), upstream_api_key="sk-held", upstream_kind="azure")
    value = "bearer key-a" if header == "Authorization" else "key-a"
    await chat_all(replica, ["hi"], key=None, headers={header: value})
    sent = upstream.calls[0].http.headers
    assert (sent["api-key"], "key-a" in str(sent)) == ("sk-held", False)


@pytest.mark.parametrize("key", [None, "key-", "KEY-A", key_digest("key-a")])
async def test_no_other_key_gets_in(launch, upstream, key):
    reply = await (await launch(tenant("a"))).embed("x", key=key, tenant="a")
    assert (reply.error, upstream.calls) == ((401, "invalid_api_key"), [])


async def test_tenant_may_bring_its_own_provider_key(launch, upstream):
    await chat_all(await launch(tenant("a")), ["hi"], key="sk-mine", headers={"x-api-key": "key-a"})
    sent = upstream.calls[0].http.headers
    assert (sent["Authorization"], "x-api-key" in sent) == ("Bearer sk-mine", False)


async def test_priority_is_lowered_to_the_ceiling(launch):
    replica = await launch(tenant("a") + tenant("b", 'max_priority = "high"'), **when_full(2))
    [lowered] = spawn(embed_all(replica, ["waits"], key="key-a", priority="high"))
    await until(lambda: replica.waiting)
    assert replica.admission.depth == {"a": [0, 1, 0]}
    await asyncio.gather(lowered, embed_all(replica, ["x"], key="key-b"))
    [urgent] = await embed_all(replica, ["goes"], key="key-b", priority="high")
    assert urgent.reason == "priority"


async def test_isolated_tenant_has_batches_of_its_own(launch, upstream):
    replica = await launch(tenant("a", "isolate = true") + tenant("b"), **when_full(2))
    calls = [embed_all(replica, [x + name], key=f"key-{name}") for x in inputs(2) for name in "ab"]
    await asyncio.gather(*calls)
    assert sorted("".join(item[-1] for item in call.items) for call in upstream.calls) == [
        "aa",
        "bb",
    ]


async def test_equal_items_are_shared_only_within_a_tenant(launch, upstream):
    replica = await launch(**when_full(4))
    await asyncio.gather(*(embed_all(replica, ["same"] * 2, tenant=name) for name in "ab"))
    assert upstream.items == ["same", "same"]


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("POST", "/v1/embeddings", True),
        ("POST", "/embed", True),
        ("POST", "/v1/messages/count_tokens", True),
        ("POST", "/openai/deployments/gpt-4.1/chat/completions", True),
        ("POST", "/v1beta/openai/embeddings/", True),
        ("GET", "/v1/models", True),
        ("GET", "/v1/models/org%2Fname", True),
        ("POST", "/v1/files", True),
        ("GET", "/v1/files/file-1/content", True),
        ("POST", "/v1/filesystem", False),
        ("POST", "/v1/batches", False),
        ("POST", "/v1/messages/batches", False),
        ("GET", "/v1/chat/completions", False),
        ("GET", "/v1/responses/resp_1", False),
        ("DELETE", "/v1/models/ft:mine", False),
        ("POST", "/v1/threads/thread_1/messages", False),
        ("POST", "/v1/threads/v1/messages", False),
        ("POST", "/v1/embeddings/../batches", False),
        ("GET", "/v1/models/%2e%2e/batches", False),
        ("GET", "/v1/models/%252e%252e/batches", False),
        ("GET", "/v1/files/../batches", False),
        ("POST", "/v1/batches;/v1/embeddings", False),
        ("POST", "/batches%3f/v1/embeddings", False),
        ("POST", "/api/pull", False),
    ],
)
def test_where_a_held_key_may_go(method, path, allowed):
    assert (
        find_route(method, path).open_to_tenants or is_allowed_path(path, ["/v1/files"])
    ) is allowed


async def test_held_key_guards(launch, upstream):
    shared = await launch(tenant("a"), upstream_api_key="sk-held")
    sidecar = await launch(upstream_api_key="sk-held")
    refused = [
        await shared.send("/v1/files", method="GET", key="key-a"),
        await shared.chat("x", key="key-a", headers={"X-HTTP-Method-Override": "GET"}),
        await sidecar.chat("x", headers={"Origin": "null", "Connection": "origin"}),
    ]
    assert ({reply.error for reply in refused}, upstream.calls) == ({(403, "not_allowed")}, [])
    assert (await sidecar.send("/v1/files", method="GET")).status == 200
    assert (await (await launch()).chat("x", headers={"Origin": "null"})).status == 200
