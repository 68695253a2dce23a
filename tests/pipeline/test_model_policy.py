"""Aliases, a tenant's `models` and the model list, wherever a request names its model."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import always

CHAT, AUDIO = "/v1/chat/completions", "/v1/audio/transcriptions"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
FILE = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n%s\r\n' % bytes(300_000)
END = b"--b--\r\n"
ENCODED = b"--b\r\nContent-Disposition: form-data; name*=utf-8''%6dodel\r\n\r\nm\r\n"
OPAQUE = {"Content-Type": "application/octet-stream"}


def field(model):
    return b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%s\r\n' % model.encode()


def chat(model, text="a"):
    message = {"role": "user", "content": text, "model": "fast"}
    return json.dumps({"messages": [message], "model": model, "top_p": 1.10}, indent=1).encode()


# For a model's name: a request's path, body and headers.
REQUESTS = {
    "JSON": lambda m: (CHAT, chat(m), {}),
    "large JSON": lambda m: (CHAT, chat(m, "a" * 2_000_000), {}),
    "compressed JSON": lambda m: (CHAT, gzip.compress(chat(m)), {"Content-Encoding": "gzip"}),
    "JSON labelled as a form": lambda m: (CHAT, chat(m), FORM),
    "lenient JSON": lambda m: ("/v1/responses", b'{"t": NaN, "model": "%s"}' % m.encode(), {}),
    "token counting": lambda m: ("/v1/messages/count_tokens", chat(m), {}),
    "an unknown route": lambda m: ("/v1/unheard-of", b'{"model": "%s"}' % m.encode(), {}),
    "Gemini's path": lambda m: (f"/v1beta/models/{m}:generateContent?alt=sse", b"{}", {}),
    "Azure's path and body": lambda m: (f"/openai/deployments/{m}/chat/completions", chat(m), {}),
    "a form": lambda m: (AUDIO, b"url=fast&model=" + m.encode(), FORM),
    "before a file": lambda m: (AUDIO, field(m) + FILE + END, MULTIPART),
    "after a file": lambda m: (AUDIO, FILE + field(m) + END, MULTIPART),
}


@pytest.fixture
def config(second):
    return f"""
    [upstreams.llama]
    url = "{second.url}"
    models = ["llama-*"]
    aliases = {{ fast = "llama-small", best = "llama-large" }}
    [tenants.narrow]
    models = ["fast", "llama-s*"]
    """


@pytest.mark.parametrize("name", REQUESTS)
async def test_an_alias_is_rewritten_and_allowed_by_its_own_name(
    launch, upstream, second, config, name
):
    async def send(model):
        path, body, headers = REQUESTS[name](model)
        return await replica.send(path, body, headers=headers, tenant="narrow")

    replica = await launch(config, allow_paths="/v1/unheard-of")
    for model in ("best", "llama-large", "m"):
        assert (await send(model)).status == 403
    assert [(await send(model)).status for model in ("fast", "llama-small")] == [200, 200]
    aliased, direct = second.calls
    assert (aliased.http.raw_path, aliased.raw) == (direct.http.raw_path, direct.raw)
    assert not upstream.calls


async def test_an_alias_and_its_model_share_a_batch(launch, second, config, queue):
    replica = await launch(config, **when_full(4), **queue)
    await asyncio.gather(
        *(embed_all(replica, inputs(2, m), {"model": m}) for m in ("fast", "llama-small"))
    )
    assert [call.body["model"] for call in second.calls] == ["llama-small"]


EVASIONS = {
    "no model": (CHAT, b'{"messages": []}', {}),
    "no model in a form": (AUDIO, FILE + END, MULTIPART),
    "another case": (CHAT, b'{"model": "fast", "Model": "m"}', {}),
    "a repeated key": (CHAT, b'{"model": "fast", "model": "m"}', {}),
    "a list": (CHAT, b'{"model": ["m"]}', {}),
    "broken JSON": (CHAT, b'{"a": {"model": "fast"}, "model": "m"} x', {}),
    "fallback models": (CHAT, b'{"model": "fast", "models": ["m"]}', {}),
    "a long name": (CHAT, chat("llama-s" + "a" * 300), {}),
    "the query": (CHAT + "?model=m", chat("fast"), {}),
    "the path, beside the body": ("/openai/deployments/m/chat/completions", chat("fast"), {}),
    "the body, beside the path": ("/openai/deployments/fast/chat/completions", chat("m"), {}),
    "an unknown path": ("/model/m/converse", b"{}", {}),
    "an unknown encoding": (CHAT, chat("fast"), {"Content-Encoding": "unknown"}),
    "an opaque type": ("/v1/rerank", chat("m"), {"Content-Type": "application/octet-stream"}),
    "a repeated pair": (AUDIO, b"model=fast&model=m", FORM),
    "a pair inside JSON": (AUDIO, b'{"model": "fast", "a": "&model=m&"}', FORM),
    "a repeated field": (AUDIO, field("fast") + FILE + field("m") + END, MULTIPART),
    "a repeated key, allowed last": (CHAT, b'{"model": "m", "model": "fast"}', {}),
    "JSON before a form": ("/api/chat", chat("m") + b"\r\n" + field("fast") + END, MULTIPART),
    "JSON before audio": (AUDIO, chat("m") + b"\r\n" + field("fast") + END, MULTIPART),
    "an encoded field name": (AUDIO, field("fast") + ENCODED + END, MULTIPART),
    "an opaque body": ("/openai/deployments/fast/audio/speech", chat("m"), OPAQUE),
    "an opaque job": ("/v1/fine_tuning/jobs", chat("m"), OPAQUE),
    "a path before a known ending": ("/v2/models/m/generate", chat("fast"), {}),
    "an engine": ("/v1/engines/m/chat/completions", chat("fast"), {}),
    "two models in a path": ("/v1/engines/m/models/fast:predict", b"{}", {}),
    "a doubled slash": ("/openai/deployments/fast//m/chat/completions", b"{}", {}),
    "an unknown route": ("/api/create", b'{"model": "fast", "from": "m"}', {}),
    "a message batch": ("/v1/messages/batches", b'{"requests": [{"params": %s}]}' % chat("m"), {}),
    "a batch with a decoy": ("/v1/batches", b'{"input_file_id": "f", "model": "fast"}', {}),
    "Ollama's older field": ("/api/show", b'{"name": "m"}', {}),
    "a batch from a file": ("/v1/batches", b'{"input_file_id": "file-1"}', {}),
}


@pytest.mark.parametrize("name", EVASIONS)
async def test_no_other_model_reaches_an_upstream(launch, upstream, second, config, name):
    path, body, headers = EVASIONS[name]
    replica = await launch(config, allow_paths="/model,/v2/models,/v1/engines")
    assert (await replica.send(path, body, headers=headers, tenant="narrow")).status == 403
    assert not upstream.calls + second.calls


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v1//models", 403),
        ("GET", "/x/y/models", 403),
        ("GET", "/v1/responses/resp-1", 200),
        ("GET", "/v1/models/org/m", 200),
        ("POST", "/models/chat/completions", 200),
        ("POST", "/x/y/chat/completions", 403),
    ],
)
async def test_only_a_tenant_with_models_is_kept_to_known_routes(launch, method, path, status):
    replica = await launch('[tenants.narrow]\nmodels = ["org/m"]')
    body = chat("org/m") if method == "POST" else None
    assert (await replica.send(path, body, method=method, tenant="narrow")).status == status
    assert (await replica.send(path, body, method=method, tenant="wide")).status == 200


async def test_a_tenants_models_hold_with_only_one_upstream(launch, upstream):
    replica = await launch('[tenants.narrow]\nmodels = ["m"]')
    for model, status in (("m", 200), ("other", 403)):
        body = FILE + field(model) + END
        assert (
            await replica.send(AUDIO, body, headers=MULTIPART, tenant="narrow")
        ).status == status
        reply = await replica.send(f"/v1/models/{model}", method="GET", tenant="narrow")
        assert reply.status == status
    assert (await replica.send("/v1/files", FILE, headers=MULTIPART, tenant="narrow")).status == 200


async def test_a_websocket_is_held_to_the_tenants_models(launch, second, config):
    async def echoes(call):
        socket = web.WebSocketResponse()
        await socket.prepare(call.http)
        async for message in socket:
            await socket.send_str(message.data)
        return socket

    second.behave, replica = echoes, await launch(config)
    url, headers = replica.url + "/v1/realtime?model=", {"X-Batchgate-Tenant": "narrow"}
    with pytest.raises(Exception, match="403"):
        await replica.http.ws_connect(url + "best", headers=headers)
    async with replica.http.ws_connect(url + "fast", headers=headers) as socket:
        await socket.send_json({"type": "session.update", "session": {"model": "llama-large"}})
        assert (await socket.receive_json())["error"]["code"] == "not_allowed"
        await socket.send_bytes(b'{"type": "response.create", "model": "llama-large"}')
        assert (await socket.receive_json())["error"]["code"] == "not_allowed"
        await socket.send_json({"type": "response.create", "model": "fast"})
        assert await socket.receive_json() == {"type": "response.create", "model": "llama-small"}
    assert [call.http.query["model"] for call in second.calls] == ["llama-small"]


@pytest.mark.parametrize(
    ("model", "first", "then"),
    [("fast", "big-1", "spare-1"), ("quick", "big-1", "quick"), ("big-2", "big-2", "spare-2")],
)
async def test_a_fallbacks_aliases_apply_to_the_callers_name(
    launch, upstream, second, model, first, then
):
    config = f"""
    [upstreams.spare]
    url = "{second.url}"
    aliases = {{ fast = "spare-1", big-2 = "spare-2" }}
    [upstreams.default]
    models = ["big-*"]
    aliases = {{ fast = "big-1", quick = "big-1" }}
    fallback = "spare"
    [tenants.a]
    models = ["{model}"]
    """
    upstream.behave = always(529)
    await chat_all(await launch(config), ["a"], {"model": model}, tenant="a")
    assert [call.body["model"] for call in upstream.calls + second.calls] == [first, then]
    assert "Authorization" not in second.calls[0].http.headers


def lists(*models, **more):
    async def behave(call):
        rows = [{"id": m, "object": "model", "created": 1, "owned_by": "o"} for m in models]
        return web.json_response({"object": "list", "data": rows, **more})

    return behave


async def listed(replica, **options):
    reply = await replica.send("/v1/models", method="GET", **options)
    return sorted(row["id"] for row in reply.json["data"])


async def test_the_list_has_what_a_tenant_can_reach(launch, upstream, second, config):
    upstream.behave = lists("m", "llama-shadowed", models=[{"name": "m"}])
    second.behave = lists("llama-small", "llama-large", "unrouted")
    replica = await launch(config + '[tenants.local]\nupstreams = ["llama"]')
    assert await listed(replica) == ["best", "fast", "llama-large", "llama-small", "m"]
    assert await listed(replica, tenant="local") == ["best", "fast", "llama-large", "llama-small"]
    assert await listed(replica, tenant="narrow") == ["fast", "llama-small"]
    assert (await replica.send("/api/tags", method="GET", tenant="narrow")).json["models"] == []
    assert all("Authorization" not in call.http.headers for call in second.calls)


async def test_the_list_leaves_out_an_upstream_that_fails(launch, upstream, second, config):
    upstream.behave, second.behave = lists("m"), always(500)
    replica = await launch(config)
    assert await listed(replica) == ["best", "fast", "m"]
    upstream.behave = always(401)
    assert (await replica.send("/v1/models", method="GET")).status == 401


async def test_the_list_takes_the_shape_of_the_callers_sdk(launch, upstream, second, config):
    upstream.behave, second.behave = lists("m"), lists()
    replica, version = await launch(config), {"anthropic-version": "2023-06-01"}
    page = (await replica.send("/v1/models", method="GET", headers=version)).json
    assert (page["has_more"], {row["type"] for row in page["data"]}) == (False, {"model"})
    rows = (await replica.send("/v1/models", method="GET")).json["data"]
    assert {tuple(row) for row in rows} == {("id", "object", "created", "owned_by")}
