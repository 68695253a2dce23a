"""Several upstreams: routing by model, fallback, and keeping warm."""

import asyncio

import pytest

from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.valkey import free_port
from tests.support.waiting import spawn, until

CODE = {"model": "code-7b"}


def code_upstream(url, extra=""):
    return f'[upstreams.code]\nurl = "{url}"\nmodels = ["code-*"]\n{extra}\n'


async def test_each_upstream_has_its_own_key_and_limits(launch, upstream, second, queue):
    config = code_upstream(second.url, 'api_key_env = "CODE_KEY"\nmax_in_flight = 1')
    replica = await launch(config, {"CODE_KEY": "sk-code"}, **queue)
    second.hold()
    [held] = spawn(chat_all(replica, inputs(2), CODE))
    await until(lambda: second.calls and replica.waiting)
    await chat_all(replica, inputs(2))
    second.release()
    await held
    assert {call.http.headers["Authorization"] for call in second.calls} == {"Bearer sk-code"}
    assert {call.http.headers["Authorization"] for call in upstream.calls} == {"Bearer sk-a"}


@pytest.mark.parametrize(
    ("status", "falls_back"), [(502, True), (503, True), (529, True), (500, False), (400, False)]
)
async def test_fallback_follows_only_an_unavailable_upstream(
    launch, upstream, second, status, falls_back
):
    async def fails(call):
        return refusal(status)

    second.behave = fails
    replica = await launch(code_upstream(second.url, 'fallback = "default"'))
    for reply in (await replica.chat("a", CODE), await replica.embed("a", CODE)):
        assert reply.status == (200 if falls_back else status)
    assert len(upstream.calls) == 2 * falls_back
    assert all("Authorization" not in call.http.headers for call in second.calls)


async def test_requests_merge_again_at_the_fallback(launch, upstream):
    config = code_upstream(f"http://127.0.0.1:{free_port()}", 'fallback = "default"')
    replies = await embed_all(await launch(config, **when_full(3)), inputs(3), CODE)
    assert ({reply.reason for reply in replies}, len(upstream.calls)) == ({"fallback"}, 1)


async def test_fallback_is_one_hop(launch, upstream):
    dead = f"http://127.0.0.1:{free_port()}"
    spare = f'[upstreams.spare]\nurl = "{dead}"\nfallback = "default"'
    replica = await launch(code_upstream(dead, 'fallback = "spare"') + spare)
    assert ((await replica.chat("a", CODE)).status, upstream.calls) == (502, [])


async def test_allowed_list_also_binds_fallbacks(launch, upstream):
    config = code_upstream(f"http://127.0.0.1:{free_port()}", 'fallback = "default"')
    replica = await launch(config + '[tenants.local]\nupstreams = ["code"]')
    assert (await replica.chat("a", tenant="local")).error == (403, "not_allowed")
    assert (await replica.chat("a", CODE, tenant="local")).error == (502, "upstream_unreachable")
    assert not upstream.calls


async def test_one_replica_keeps_an_idle_upstream_warm(launch, second, redis_server):
    config = code_upstream(second.url, 'keep_warm_s = 0.5\nkeep_warm_model = "code-7b"')
    for _ in range(3):
        await launch(config, redis_url=redis_server.url)
    await until(lambda: len(second.calls) >= 4)
    assert second.calls[3].at_s - second.calls[0].at_s >= 1
    assert (second.calls[0].body["model"], second.calls[0].body["max_tokens"]) == ("code-7b", 1)


async def test_busy_upstream_gets_no_probe(launch, second):
    replica = await launch(
        code_upstream(second.url, 'keep_warm_s = 0.5\nkeep_warm_model = "code-7b"')
    )
    second.hold()
    [call] = spawn(chat_all(replica, ["long"], CODE))
    await asyncio.sleep(1.2)
    second.release()
    await call
    assert second.items == ["long"]


@pytest.mark.parametrize(
    "body",
    [
        rb'{"input": "half an emoji \ud83d", "model": "code-7b"}',
        b'{"temperature": NaN, "model": "code-7b"}',
        b'\xef\xbb\xbf{"model": "code-7b"}',
        b'{"model": "code-7b", "input": "cut off',
    ],
)
@pytest.mark.parametrize("kind", ["application/json", "application/x-www-form-urlencoded"])
async def test_a_doubtful_body_still_goes_to_its_models_upstream(
    launch, upstream, second, body, kind
):
    replica = await launch(code_upstream(second.url))
    await replica.send("/v1/responses", body, headers={"Content-Type": kind})
    assert ([call.raw for call in second.calls], upstream.calls) == ([body], [])


async def test_a_callers_key_in_the_query_goes_to_the_default_upstream_only(
    launch, upstream, second
):
    replica = await launch(code_upstream(second.url))
    for model in ("code-7b", "other"):
        await replica.send("/v1/responses?alt=sse&key=mine", {"model": model})
    assert second.calls[0].http.query_string == "alt=sse"
    assert upstream.calls[0].http.query_string == "alt=sse&key=mine"


async def test_a_key_in_the_upstreams_url_is_guarded_like_any_held_key(launch, upstream):
    replica = await launch(upstream_url=f"{upstream.url}/v1?key=held")
    assert (await replica.chat("a", headers={"Origin": "http://page.invalid"})).status == 403
    assert (await replica.chat("a")).status == 200


async def test_cache_hits_do_not_count_as_keeping_warm(launch, second):
    config = code_upstream(second.url, 'keep_warm_s = 0.3\nkeep_warm_model = "code-7b"')
    replica = await launch(config, cache_ttl_s=60)

    async def is_probed():
        await replica.embed("same", CODE)
        return "Hi" in second.items

    await until(is_probed)
