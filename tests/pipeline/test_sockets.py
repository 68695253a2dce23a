"""Responses created over a WebSocket are limited and charged like any others."""

import pytest
from aiohttp import WSMsgType, web

from tests.support.replica import chat_all
from tests.support.watching import scrape

CREATE = {"type": "response.create"}
ENDS = {"/v1/responses": "response.completed", "/v1/realtime": "response.done"}
USAGE = {"input_tokens": 2900, "output_tokens": 100}


@pytest.fixture
def heard(upstream):
    """The types of the events that reach the upstream. All but "note" start a response."""
    types = []

    async def behave(call):
        if call.http.method == "POST":
            return None
        socket = web.WebSocketResponse()
        await socket.prepare(call.http)
        async for message in socket:
            event = message.json()
            types.append(event["type"])
            if event.get("invalid") or event["type"] == "note":
                await socket.send_json({"type": "error" if event.get("invalid") else "noted"})
                continue
            if event.get("after_an_error"):
                await socket.send_json({"type": "error", "error": {"event_id": "another"}})
            for _ in range(event.get("at_once", 1)):
                await socket.send_json({"type": "response.created"})
            for _ in range(0 if event.get("endless") else event.get("at_once", 1)):
                await socket.send_json({"type": ENDS[call.http.path], "response": {"usage": USAGE}})
        return socket

    upstream.behave = behave
    return types


def connect(replica, path, timeout_ms=300):
    headers = {"X-Batchgate-Tenant": "a", "X-Batchgate-Queue-Timeout-Ms": str(timeout_ms)}
    return replica.http.ws_connect(f"{replica.url}{path}?model=m", headers=headers)


async def exchange(socket, event, answers):
    await socket.send_json(event)
    return [await socket.receive_json(timeout=10) for _ in range(answers)][-1]


@pytest.mark.parametrize("path", ENDS)
@pytest.mark.parametrize(("quota", "limit", "wait_s"), [("rpm", 1, 60), ("tpm", 600, 300)])
async def test_a_client_over_its_quota_is_told_and_keeps_its_socket(
    launch, queue, heard, path, quota, limit, wait_s
):
    replica = await launch(f"[tenants.a]\n{quota} = {limit}", **queue)
    async with connect(replica, path) as socket:
        assert (await exchange(socket, CREATE, 2))["type"] == ENDS[path]
        refused = await exchange(socket, CREATE, 1)
        assert await exchange(socket, {"type": "note"}, 1) == {"type": "noted"}
    assert (refused["type"], refused["error"]["code"]) == ("error", "queue_timeout")
    assert f"{quota} quota" in refused["error"]["message"]
    assert wait_s - 30 < int(refused["headers"]["Retry-After"]) <= wait_s
    assert heard == ["response.create", "note"]
    used = (await scrape(replica)).by("usage_tokens_total", "type", tenant="a", model="m")
    assert used == {"input": 2900, "output": 100}


async def test_a_response_that_the_upstream_starts_by_itself_obeys_the_quota(launch, queue, heard):
    replica, speech = await launch("[tenants.a]\ntpm = 600", **queue), {"type": "speech"}
    async with connect(replica, "/v1/realtime") as socket:
        assert (await exchange(socket, speech, 2))["type"] == "response.done"
        assert "tpm quota" in (await exchange(socket, speech, 1))["error"]["message"]
        assert (await socket.receive(timeout=10)).type is not WSMsgType.TEXT


@pytest.mark.parametrize("path", ENDS)
async def test_a_response_holds_a_slot_until_it_ends_in_any_way(launch, queue, heard, path):
    replica = await launch(**queue, max_in_flight=1)
    async with connect(replica, path, timeout_ms=5000) as socket:
        await exchange(socket, CREATE, 2)
        assert await exchange(socket, CREATE | {"invalid": True}, 1) == {"type": "error"}
        assert await exchange(socket, CREATE | {"endless": True}, 1) == {"type": "response.created"}
        assert (await replica.chat("a", queue_timeout_ms=100)).error == (503, "queue_timeout")
    await chat_all(replica, ["after the hang-up"], queue_timeout_ms=5000)


async def test_overlapping_responses_share_a_slot_and_are_all_charged(launch, heard):
    replica = await launch("[tenants.a]\ntpm = 600", max_in_flight=1)
    async with connect(replica, "/v1/realtime") as socket:
        last = await exchange(socket, {"type": "speech", "at_once": 2}, 4)
        assert last["type"] == "response.done"
        assert int((await exchange(socket, CREATE, 1))["headers"]["Retry-After"]) > 570


async def test_an_error_about_another_event_does_not_count_a_response_twice(launch, heard):
    replica = await launch("[tenants.a]\nrpm = 1")
    async with connect(replica, "/v1/realtime") as socket:
        last = await exchange(socket, CREATE | {"after_an_error": True, "event_id": "mine"}, 3)
        assert last["type"] == "response.done"
