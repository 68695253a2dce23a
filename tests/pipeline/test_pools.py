"""Several endpoints behind one queue: limits, affinity, ejection and moves."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest
from aiohttp import web

from gateway.scheduling.model import spacing_ms
from tests.support.pools import KEYS, key_of, keyed_pool, urls
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import always, refusal, text_for, vector_of
from tests.support.waiting import spawn, until

LIMITED = {"message": "Slow down", "headers": {"Retry-After": "25"}}


async def one_by_one(check, replica, count, **options):
    for text in inputs(count):
        await check(replica, [text], **options)


async def test_each_endpoint_keeps_to_its_own_slots(launch, upstream, second, queue):
    config = keyed_pool(upstream, second, each=["max_in_flight = 1", "max_in_flight = 3"])
    replica = await launch(config, KEYS, **queue)
    upstream.hold(), second.hold()
    [calls] = spawn(chat_all(replica, inputs(10)))
    await until(lambda: replica.waiting == 6 and len(upstream.calls + second.calls) == 4)
    assert [list(map(key_of, s.calls)) for s in (upstream, second)] == [["sk-one"], ["sk-two"] * 3]
    second.release()
    await until(lambda: len(second.calls) == 9)
    upstream.release()
    await calls


async def test_one_batch_and_one_cache_serve_the_pool(launch, upstream, second):
    replica = await launch(upstream_url=urls(upstream, second), cache_ttl_s=60, **when_full(4))
    await embed_all(replica, inputs(4))
    assert {reply.mode for reply in await embed_all(replica, inputs(4))} == {"cache"}
    assert len(upstream.calls + second.calls) == 1


async def test_the_limits_follow_the_healthy_endpoints(launch, upstream, refusing, queue):
    limits = ["max_in_flight = 2\nrpm = 60000", "max_in_flight = 3\nrpm = 120000"]
    replica = await launch(keyed_pool(upstream, refusing, each=limits), KEYS, **queue)
    assert replica.dispatcher.sender.limits[:3] == (5, 0, spacing_ms(180_000))
    await one_by_one(chat_all, replica, 20)
    assert replica.endpoints_up() == [1, 0]
    assert replica.dispatcher.sender.limits[:3] == (2, 0, spacing_ms(60_000))
    upstream.hold()
    [calls] = spawn(chat_all(replica, inputs(5)))
    await until(lambda: replica.waiting == 3)
    upstream.release()
    await calls


async def test_an_ejected_endpoint_is_tried_again_and_restored(launch, upstream, second):
    replica = await launch(upstream_url=urls(upstream, second))
    second.behave = always(500)
    await one_by_one(embed_all, replica, 12)
    assert (replica.endpoints_up(), len(second.calls)) == ([1, 0], 3)
    second.behave = None
    await until(lambda: replica.endpoints_up() == [1, 1])
    await one_by_one(embed_all, replica, 4)
    assert len(second.calls) == 5


async def test_if_all_are_ejected_all_are_used(launch, upstream, second):
    replica = await launch(keyed_pool(upstream, second), KEYS)
    upstream.behave = second.behave = always(401)
    for _ in range(3):
        assert (await replica.embed("a")).status == 401
    await until(lambda: replica.endpoints_up() == [0, 0])
    second.behave = None
    await embed_all(replica, ["a"])
    assert replica.endpoints_up() == [0, 1]


def on_posts(behaviour):
    async def behave(call):
        return await behaviour(call) if call.http.method == "POST" else None

    return behave


async def checks_ended(replica):
    await until(lambda: not any(each.users for each in replica.dispatcher.sender.pool.endpoints))


@pytest.mark.parametrize(
    ("status", "headers"),
    [(500, {}), (400, {}), (401, {}), (401, {"OpenAI-Organization": "wrong"})],
)
async def test_one_tenants_bad_requests_eject_nothing(launch, upstream, second, status, headers):
    replica = await launch(keyed_pool(upstream, second), KEYS, retries=1)
    upstream.behave = second.behave = on_posts(always(status))
    sent = [ask(x, headers=headers) for x in inputs(8) for ask in (replica.chat, replica.embed)]
    assert {reply.status for reply in await asyncio.gather(*sent)} == {status}
    await checks_ended(replica)
    assert replica.endpoints_up() == [1, 1]


async def test_a_callers_own_bad_key_ejects_nothing_and_is_not_moved(launch, upstream, second):
    replica = await launch(upstream_url=urls(upstream, second))
    upstream.behave = second.behave = always(401)
    assert {(await replica.embed("a", key=f"sk-{n}")).status for n in range(8)} == {401}
    assert (replica.endpoints_up(), len(upstream.calls + second.calls)) == ([1, 1], 8)


async def test_errors_of_several_tenants_eject_and_chat_is_not_sent_twice(launch, upstream, second):
    replica = await launch(upstream_url=urls(upstream, second))
    second.behave = always(503)
    statuses = [(await replica.chat(text, tenant=text)).status for text in inputs(40)]
    assert (statuses.count(503), len(upstream.calls), replica.endpoints_up()) == (3, 37, [1, 0])


async def test_a_lone_tenant_is_turned_away_from_an_endpoint_that_fails_it(
    launch, upstream, second
):
    replica = await launch(upstream_url=urls(upstream, second))
    second.behave = always(500)
    for text in inputs(200):
        await replica.chat(text)
    assert len(second.calls) < 40
    assert replica.endpoints_up() == [1, 1]


async def drops(call):
    call.http.transport.abort()
    return refusal(500)


async def hangs(call):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("behave", "is_ejected"),
    [
        (hangs, True),
        (on_posts(hangs), False),
        (always(401), True),
        (on_posts(always(401)), False),
        (always(401, "Missing scopes: api.model.read"), False),
    ],
    ids=["frozen", "slow requests", "revoked key", "refused requests", "restricted key"],
)
async def test_a_check_decides_on_one_tenants_silences_and_401s(
    launch, upstream, second, behave, is_ejected
):
    replica = await launch(keyed_pool(upstream, second), KEYS, upstream_timeout_s=1)
    upstream.behave = second.behave = behave
    await asyncio.gather(*(replica.send("/v1/responses", {"model": "m"}) for _ in range(3)))
    await checks_ended(replica)
    assert replica.endpoints_up().count(0) == is_ejected
    assert [c.http.method for c in upstream.calls + second.calls] == ["POST"] * 3 + ["GET"]


FAULTS = {
    "500": always(500),
    "503": always(503),
    "revoked key": always(401),
    "429": always(429, **LIMITED),
    "429 for an hour": always(429, headers={"Retry-After": "3600"}),
    "empty account": always(429, code="insufficient_quota"),
    "lost connection": drops,
    "silence": hangs,
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("fault", FAULTS)
async def test_embeddings_move_after_any_failure(launch, upstream, second, fault, size):
    settings = when_full(size) | {"upstream_timeout_s": 0.5 if fault == "silence" else 60}
    replica = await launch(keyed_pool(upstream, second), KEYS, **settings)
    upstream.behave = FAULTS[fault]
    await embed_all(replica, inputs(size))
    assert upstream.calls
    assert sorted(second.items) == inputs(size)
    await until(lambda: replica.is_idle)
    assert [each.users for each in replica.dispatcher.sender.pool.endpoints] == [0, 0]


async def test_an_embedding_is_sent_once_to_each_endpoint(launch, upstream):
    replica = await launch(keyed_pool(upstream, upstream, upstream), KEYS)
    upstream.behave = always(500)
    assert (await replica.embed("a")).status == 500
    assert sorted(map(key_of, upstream.calls)) == sorted(KEYS.values())


async def test_an_upload_moves_if_it_never_connected(launch, upstream, refusing):
    replica = await launch(upstream_url=urls(refusing, upstream))
    audio = {"Content-Type": "audio/wav"}
    reply = await replica.send("/v1/audio/transcriptions", bytes(500_000), headers=audio)
    assert (reply.status, [len(call.raw) for call in upstream.calls]) == (200, [500_000])


async def test_an_error_says_whether_the_request_may_have_been_sent(launch, upstream, refusing):
    async def message(ask):
        return (await ask("a")).json["error"]["message"]

    upstream.behave = drops
    assert "never sent" in await message((await launch(upstream_url=refusing)).chat)
    assert "may have been" in await message((await launch()).chat)
    pooled = await launch(upstream_url=urls(upstream, refusing))
    assert "may have been" in await message(pooled.embed)


async def test_a_429_pauses_one_key_for_one_model(launch, upstream, queue):
    async def limits_the_first_key(call):
        if (key_of(call), call.body["model"]) == ("sk-one", "m"):
            return refusal(429, **LIMITED)
        return None

    upstream.behave = limits_the_first_key
    replica = await launch(keyed_pool(upstream, upstream), KEYS, **queue)
    await one_by_one(embed_all, replica, 6)
    await one_by_one(chat_all, replica, 6)
    await one_by_one(embed_all, replica, 6, fields={"model": "other"})
    used = Counter((key_of(call), call.body["model"]) for call in upstream.calls)
    assert used["sk-one", "m"] == 1
    assert used["sk-one", "other"] >= 2


async def test_the_queue_pauses_until_the_first_key_is_free_again(launch, upstream, second, queue):
    async def limited_once(call):
        return refusal(429, headers={"Retry-After": "1"}) if len(upstream.calls) == 1 else None

    upstream.behave, second.behave = limited_once, always(429, **LIMITED)
    replica = await launch(keyed_pool(upstream, second), KEYS, queue_timeout_ms=10_000, **queue)
    await embed_all(replica, ["a"])
    assert (len(upstream.calls), len(second.calls)) == (2, 1)


async def test_the_learned_pace_is_the_sum_over_the_keys_that_are_not_paused(launch, upstream):
    async def reports(call):
        limit = {"sk-one": "6000", "sk-two": "18000"}[key_of(call)]
        headers = {"x-ratelimit-limit-requests": limit, "x-ratelimit-remaining-requests": "1"}
        if call.items == ["refused"] and key_of(call) == "sk-two":
            return refusal(429, headers=headers | LIMITED["headers"])
        return web.json_response(call.document(), headers=headers)

    upstream.behave = reports
    replica = await launch(keyed_pool(upstream, upstream), KEYS)
    await one_by_one(embed_all, replica, 4)
    [scope] = replica.dispatcher.scheduler.queue._scopes.values()
    assert scope.call_ms == pytest.approx(spacing_ms(24_000))
    for _ in range(2):
        await embed_all(replica, ["refused"])
    assert scope.call_ms == pytest.approx(spacing_ms(6000))


@pytest.mark.parametrize("by", ["messages", "long messages", "prompt_cache_key", "session"])
async def test_a_conversation_keeps_to_one_endpoint_on_every_replica(launch, upstream, second, by):
    replicas = [
        await launch(upstream_url=urls(*p)) for p in ((upstream, second), (second, upstream))
    ]
    for topic in inputs(24):
        messages = [{"role": "user", "content": topic}]
        for turn in range(3):
            filler = {"role": "assistant", "content": "x" * 30_000 * (by == "long messages")}
            messages = [*messages, filler, {"role": "user", "content": topic}]
            fields, options = {"messages": messages}, {}
            if "messages" not in by:
                fields["messages"] = [{"role": "system", "content": str(turn)}, *messages]
                (options if by == "session" else fields)[by] = topic
            await replicas[turn % 2].chat("", fields, **options)
    assert upstream.items and second.items
    assert not set(upstream.items) & set(second.items)


async def test_state_stays_on_its_tenants_endpoint_until_that_is_ejected(launch, upstream, second):
    replica = await launch(keyed_pool(upstream, second), KEYS, retries=1)
    await replica.send("/v1/files", b"file", headers={"Content-Type": "text/csv"})
    own, other = (upstream, second) if upstream.calls else (second, upstream)
    await replica.send("/v1/files/file-1", method="GET")
    own.behave = always(500)
    assert (await replica.send("/v1/responses", {"model": "m"})).status == 500
    assert (len(own.calls), other.calls) == (4, [])
    own.behave = always(401)
    statuses = [(await replica.send("/v1/responses", {"model": "m"})).status for _ in range(3)]
    await checks_ended(replica)
    assert statuses == [401, 401, 401]
    assert (await replica.send("/v1/responses", {"model": "m"})).status == 200


@pytest.mark.parametrize("is_socket", [False, True])
async def test_state_moves_on_when_its_endpoint_cannot_be_reached(
    launch, upstream, refusing, is_socket
):
    async def accepts(call):
        socket = web.WebSocketResponse()
        await socket.prepare(call.http)
        return socket

    upstream.behave = accepts if is_socket else None
    replica = await launch(upstream_url=urls(upstream, refusing))
    for tenant in inputs(24):
        if is_socket:
            headers = {"X-Batchgate-Tenant": tenant}
            await (
                await replica.http.ws_connect(replica.url + "/realtime", headers=headers)
            ).close()
        else:
            assert (await replica.send("/v1/responses", {}, tenant=tenant)).status == 200
    assert (len(upstream.calls), replica.endpoints_up()) == (24, [1, 0])


async def test_calls_that_wait_for_their_own_endpoint_leave_the_others_free(
    launch, upstream, second, queue
):
    replica = await launch(upstream_url=urls(upstream, second), endpoint_max_in_flight=1, **queue)
    upstream.hold(), second.hold()
    stored = spawn(*(replica.send("/v1/responses", {"model": "m"}) for _ in range(4)))
    await until(lambda: replica.waiting == 3 and upstream.calls + second.calls)
    own, other = (upstream, second) if upstream.calls else (second, upstream)
    other.release()
    await chat_all(replica, inputs(3), tenant="another")
    assert len(own.calls) == 1
    own.release()
    assert {reply.status for reply in await asyncio.gather(*stored)} == {200}


async def neighbours(replica, *servers):
    """The server that keeps the most tenants' state, the other one, and those tenants."""
    for tenant in "abcde":
        await replica.send("/v1/responses", {"model": "m", "input": tenant}, tenant=tenant)
    other, own = sorted(servers, key=lambda server: len(server.calls))
    tenants = own.items
    own.calls.clear(), other.calls.clear()
    return own, other, tenants


@pytest.mark.parametrize("quota", ["", "rpm = 60000"])
@pytest.mark.parametrize("busy_with", ["state", "chat"])
async def test_no_tenants_stateful_calls_hold_another_endpoints_slots(
    launch, upstream, second, queue, quota, busy_with
):
    config = "".join(f"[tenants.{name}]\n{quota}\n" for name in "abcde")
    settings = {"upstream_url": urls(upstream, second), "endpoint_max_in_flight": 1}
    replica = await launch(config, **settings, **queue)
    own, other, tenants = await neighbours(replica, upstream, second)
    own.hold()
    chats = []
    if busy_with == "chat":
        other.hold()
        chats = spawn(chat_all(replica, inputs(2), tenant="web"))
        await until(lambda: own.calls and other.calls)
    stored = spawn(*(replica.send("/v1/responses", {}, tenant=each) for each in tenants * 2))
    await until(lambda: own.calls and replica.waiting == len(stored) - (busy_with == "state"))
    other.release()
    await chat_all(replica, inputs(3), tenant="web")
    assert len(own.calls) == 1
    own.release()
    assert {reply.status for reply in await asyncio.gather(*stored)} == {200}
    await asyncio.gather(*chats)


async def test_stateful_calls_go_by_priority_and_tenants_take_turns(launch, upstream, second):
    config = "".join(f'[tenants.{name}]\nmax_priority = "high"\n' for name in "abcde")
    replica = await launch(config, upstream_url=urls(upstream, second), endpoint_max_in_flight=1)
    own, _, (a, b, c, *_) = await neighbours(replica, upstream, second)
    own.hold()
    sent = []
    for tenant in (a, a, a, b, c):
        options = {"tenant": tenant, "priority": "high" if tenant == c else "normal"}
        sent.extend(spawn(replica.send("/v1/responses", {"input": tenant}, **options)))
        await until(lambda: own.calls and replica.waiting == len(sent) - 1)
    own.release()
    await asyncio.gather(*sent)
    assert own.items == [a, c, a, b, a]


async def test_a_tenant_at_its_quota_leaves_its_endpoint_to_others(launch, upstream, second):
    settings = {"upstream_url": urls(upstream, second), "endpoint_max_in_flight": 1}
    replica = await launch("[tenants.a]", **settings)
    _, _, (slow, another, *_) = await neighbours(replica, upstream, second)
    await replica.rewrite(f"[tenants.{slow}]\nrpm = 1\nqueue_timeout_ms = 600000")
    await replica.send("/v1/responses", {}, tenant=slow)
    waiting = spawn(*(replica.send("/v1/responses", {}, tenant=slow) for _ in range(2)))
    await until(lambda: replica.waiting == 2)
    assert (await replica.send("/v1/responses", {}, tenant=another)).status == 200
    late = await replica.send("/v1/responses", {}, tenant=slow, queue_timeout_ms=20)
    assert late.json["error"]["code"] == "queue_timeout"
    for task in waiting:
        task.cancel()
    await until(lambda: replica.is_idle)
    slot_queue = replica.dispatcher.sender.pool.slot_queue
    assert not (slot_queue._waiting or slot_queue._granted)


async def test_state_is_not_retried_elsewhere_when_its_endpoint_has_left(launch, upstream, second):
    def config(*servers):
        return '[upstreams.p]\nmodels = ["m"]\nretries = 2\n' + "".join(
            f'[[upstreams.p.endpoints]]\nurl = "{server.url}"\n' for server in servers
        )

    replica = await launch(config(upstream, second))
    own, other, (tenant, *_) = await neighbours(replica, upstream, second)
    own.behave = always(503)
    own.hold()
    [sent] = spawn(replica.send("/v1/responses", {"model": "m"}, tenant=tenant))
    await until(lambda: own.calls)
    await replica.rewrite(config(other))
    own.release()
    assert ((await sent).status, other.calls) == (503, [])


async def test_time_in_the_queue_counts_against_later_waits(launch, upstream):
    replica = await launch(max_in_flight=1, retries=1)
    upstream.hold()
    [first] = spawn(replica.chat("first"))
    await until(lambda: upstream.calls)
    [later] = spawn(replica.chat("later", queue_timeout_ms=20_000))
    await until(lambda: replica.waiting)
    # What is left of its timeout is then less than the upstream asks it to wait.
    await asyncio.sleep(0.3)
    upstream.behave = always(503, headers={"Retry-After-Ms": "19800"})
    first.cancel()
    await until(lambda: len(upstream.calls) == 2)
    upstream.release()
    assert ((await later).status, upstream.items) == (503, ["first", "later"])


async def test_a_call_that_waits_for_an_endpoint_times_out_or_leaves_cleanly(
    launch, upstream, second
):
    replica = await launch(keyed_pool(upstream, second, each=["max_in_flight = 1"] * 2), KEYS)
    upstream.behave, pool = always(429, **LIMITED), replica.dispatcher.sender.pool
    second.hold()
    [first] = spawn(embed_all(replica, ["first"]))
    await until(lambda: second.calls)
    assert (await replica.chat("late", queue_timeout_ms=50)).error == (503, "queue_timeout")
    [leaving] = spawn(replica.chat("leaving"))
    await until(lambda: pool._waiting)
    leaving.cancel()
    await until(lambda: not pool._waiting)
    second.release()
    await first
    await chat_all(replica, inputs(3))
    assert [(each.users, each.in_flight) for each in pool.endpoints] == [(0, 0)] * 2


async def test_a_latency_target_cuts_lists_to_fit_the_endpoints_slots(launch, upstream, second):
    settings = {"upstream_url": urls(upstream, second), "endpoint_max_in_flight": 1}
    replica = await launch("[tenants.live]\nlatency_ms = 200", **settings)
    assert (await replica.embed(inputs(200, "a passage " * 40))).reason == "cut"


@pytest.mark.parametrize("seed", range(3))
async def test_faults_hang_ups_and_reloads_mix_up_nothing_and_leak_nothing(
    launch, upstream, queue, seed
):
    rng, faults = random.Random(seed), [always(500), always(503), always(401), drops]
    faults.append(always(429, headers={"Retry-After-Ms": "20"}))

    async def behave(call):
        await asyncio.sleep(rng.random() / 100)
        return await rng.choice(faults)(call) if rng.random() < 0.15 else None

    def config(size):
        return keyed_pool(*[upstream] * size, each=["max_in_flight = 2"] * size)

    async def caller(text):
        await asyncio.sleep(rng.random())
        kind, options = rng.randrange(4), {"tenant": rng.choice("abc")}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(rng.choice([0.01, 0.2, None, None])):
                if not kind:
                    reply = await replica.embed(text, **options)
                    assert reply.status != 200 or reply.vectors == [vector_of(text)]
                else:
                    fields = [{}, {"stream": True}, {"store": True}][kind - 1]
                    reply = await replica.chat(text, fields, **options)
                    assert reply.status != 200 or reply.text == text_for(text)
                assert reply.status in (200, 401, 429, 500, 502, 503)

    upstream.behave = behave
    replica = await launch(config(3), KEYS, retries=2, **queue)
    pool, callers = replica.dispatcher.sender.pool, spawn(*map(caller, inputs(200)))
    seen = set(pool.endpoints)
    for size in (1, 3, 2):
        await asyncio.sleep(0.25)
        await replica.rewrite(config(size))
        seen.update(pool.endpoints)
    await asyncio.gather(*callers)
    await until(lambda: replica.is_idle)
    await until(lambda: {(each.users, each.in_flight) for each in seen} == {(0, 0)})
    upstream.behave = None
    upstream.calls.clear()
    upstream.hold()
    [calls] = spawn(chat_all(replica, inputs(8)))
    await until(lambda: len(upstream.calls) >= replica.dispatcher.sender.limits.slots)
    upstream.release()
    await calls


async def test_every_endpoint_is_kept_warm(launch, upstream, second):
    config = '[upstreams.default]\nkeep_warm_s = 0.2\nkeep_warm_model = "m"'
    await launch(config, upstream_url=urls(upstream, second))
    await until(lambda: "Hi" in upstream.items and "Hi" in second.items)


async def test_endpoints_are_labelled_by_server_and_never_by_key(launch, upstream):
    config = '[upstreams.p]\nmodels = ["m"]\n' + keyed_pool(
        *[upstream.url + "/?key=sk-x"] * 2, name="p"
    )
    replica = await launch(config, KEYS)
    await one_by_one(embed_all, replica, 4)
    async with replica.http.get(replica.admin + "/metrics") as reply:
        text = await reply.text()
    rows = [line for line in text.splitlines() if line.startswith("batchgate_endpoint_calls_total")]
    for label in (f"127.0.0.1:{upstream.port}", f"127.0.0.1:{upstream.port}#2"):
        [row] = [row for row in rows if f'endpoint="{label}"' in row and 'upstream="p"' in row]
        assert float(row.split()[-1]) == 2
    assert "sk-" not in text


async def test_what_was_learned_outlasts_a_new_key_and_a_new_endpoint(launch, upstream, second):
    async def takes_two(call):
        return refusal(413, "batch size too large") if len(call.items) > 2 else None

    upstream.behave = second.behave = takes_two
    replica = await launch(keyed_pool(upstream), KEYS, **when_full(8))
    await embed_all(replica, inputs(8))
    routes = replica.planner.groups.busiest_routes(9)
    rotated = keyed_pool(upstream).replace("KEY_1", "KEY_3")
    for config in (rotated, keyed_pool(upstream, second)):
        await replica.rewrite(config)
        upstream.calls.clear()
        await embed_all(replica, inputs(8))
        assert [len(call.items) for call in upstream.calls + second.calls] == [2] * 4
        assert replica.planner.groups.busiest_routes(9) == routes
