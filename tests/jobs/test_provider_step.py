"""Batches that go to a simulated provider's Batch API, and each way in which that goes wrong."""

import openai
import pytest

from gateway.jobs import provider_policy
from gateway.jobs.providers import PROVIDERS
from gateway.jobs.store.overview import overview
from tests.support.batch_api import SimulatedProvider, jsonl
from tests.support.jobs import (
    ANTHROPIC,
    AZURE,
    CHAT,
    EMBEDDINGS,
    HELD_KEY,
    MESSAGES,
    OPENAI,
    file_of,
    line,
)
from tests.support.replica import inputs
from tests.support.waiting import until
from tests.support.watching import scrape

pytestmark = pytest.mark.usefixtures("quick_polls")
DIALECTS = {"openai": (OPENAI, CHAT), "azure": (AZURE, CHAT), "anthropic": (ANTHROPIC, MESSAGES)}


def on(*names):
    return pytest.mark.parametrize(
        ("settings", "endpoint"), [DIALECTS[x] for x in names], ids=names
    )


async def cleaned_up(replica, upstream):
    async def has_none():
        return not (await replica.jobs.store.read(overview)).provider_batches

    await until(has_none)
    return not upstream.files and all(b.is_deleted for b in upstream.batches if b.is_anthropic)


@on(*DIALECTS)
async def test_lines_cost_half_and_nothing_is_left_behind(start, upstream, settings, endpoint):
    replica, texts = await start(**settings), inputs(30, "é\u2028")
    bad = await replica.client().run([*texts, "poison"], endpoint)
    assert {name: row["response"]["status_code"] for name, row in bad.items()} == {"poison": 400}
    assert (sorted(upstream.half_price), upstream.calls, len(upstream.batches)) == (texts, [], 1)
    assert await cleaned_up(replica, upstream)
    seen = await scrape(replica)
    assert seen.by("job_lines_total", "via") == {"provider": 31}
    assert seen.by("usage_tokens_total", "type")["output"] == 30
    assert all(HELD_KEY in str(call.headers) for call in upstream.batch_calls)
    assert not any("sk-a" in str(call.headers) for call in upstream.batch_calls)


async def test_azure_is_spoken_to_in_its_own_way(start, upstream):
    client = (await start(**AZURE)).client()
    assert not await client.run(["embedded"], EMBEDDINGS)
    upstream.holds_batches = True
    await client.submit(file_of(["a"]))
    [batch] = await until(lambda: upstream.batches)
    [(file, _)], call = upstream.files.values(), upstream.batch_calls[0]
    assert (call.path, call.headers["api-key"]) == ("/openai/v1/files", HELD_KEY)
    assert (batch.order["endpoint"], batch.endpoint) == ("/chat/completions", CHAT)
    assert file["form"]["expires_after[seconds]"] == str(14 * 86_400)
    assert upstream.full_price == ["embedded"]


@on(*DIALECTS)
@pytest.mark.parametrize("fault", ["lost_reply", "lost_create", "busy", "bad_key", "lags"])
async def test_a_passing_fault_bills_once(start, upstream, settings, endpoint, fault):
    upstream.faults, replica, texts = [fault], await start(**settings), inputs(4)
    assert not await replica.client().run(texts, endpoint)
    assert sorted(upstream.batched) == sorted(upstream.half_price) == texts and not upstream.calls
    assert await cleaned_up(replica, upstream)


@on("openai", "anthropic")
async def test_a_doubtful_batch_is_found_among_others_like_it(start, upstream, settings, endpoint):
    def add_neighbours(batch):
        for _ in range(25):
            bodies = {f"theirs-{n}": line("theirs", endpoint)["body"] for n in range(4)}
            upstream.add_batch(endpoint, bodies)

    upstream.faults, upstream.on_create, upstream.holds_batches = (
        ["lost_reply"],
        add_neighbours,
        True,
    )
    client, texts = (await start(**settings)).client(), inputs(4)
    batch = await client.submit(file_of(texts, endpoint), endpoint)
    await until(lambda: sum(call.method == "GET" for call in upstream.batch_calls) > 10)
    upstream.holds_batches = False
    assert not await client.results(batch, texts)
    assert sorted(set(upstream.batched) - {"theirs"}) == texts and len(upstream.batches) == 26
    assert not any(each.is_deleted or each.status == "cancelled" for each in upstream.batches[1:])


async def test_an_upload_whose_reply_is_lost_is_deleted_too(start, upstream):
    upstream.loses_upload_reply, replica = True, await start(**OPENAI)
    assert not await replica.client().run(["a"])
    assert await cleaned_up(replica, upstream)


@on("openai", "azure")
async def test_a_full_token_queue_is_waited_out(start, upstream, settings, endpoint):
    upstream.faults, replica, texts = ["queue_full"] * 2, await start(**settings), inputs(6)
    assert not await replica.client().run(texts)
    assert (sorted(upstream.half_price), upstream.calls) == (texts, [])
    assert await cleaned_up(replica, upstream)


async def test_a_batch_larger_than_the_whole_queue_is_cut(start, upstream):
    upstream.token_limit, texts = 300, inputs(60)
    assert not await (await start(**OPENAI)).client().run(texts)
    assert (sorted(upstream.half_price), upstream.calls) == (texts, [])
    assert len(upstream.batches) < 10


@on("openai", "anthropic")
@pytest.mark.parametrize("fault", ["expires", "loses"])
async def test_paid_results_are_kept_and_the_rest_sent_as_calls(
    start, upstream, settings, endpoint, fault
):
    upstream.faults, texts = [fault], inputs(8)
    assert not await (await start(**settings)).client().run(texts, endpoint)
    assert (sorted(upstream.half_price), sorted(upstream.full_price)) == (texts[::2], texts[1::2])


@pytest.mark.parametrize("faults", [["refused"], ["invalid"], ["bad_key"] * 6], ids=min)
async def test_a_batch_that_the_provider_will_not_take_uses_the_queue(start, upstream, faults):
    upstream.faults, replica = list(faults), await start(**OPENAI)
    assert not await replica.client().run(["a", "b"])
    assert sorted(upstream.full_price) == ["a", "b"]
    assert await cleaned_up(replica, upstream)


async def test_a_line_that_fails_validation_costs_no_other_its_discount(start, upstream):
    upstream.faults = ["busy"] * 6
    assert not await (await start(**OPENAI)).client().run(["unreadable", *inputs(7)])
    assert (sorted(upstream.half_price), upstream.full_price) == (inputs(7), ["unreadable"])


async def test_what_a_batch_api_does_not_take_uses_the_queue(start, upstream):
    client = (await start(**ANTHROPIC)).client(default_headers={"anthropic-beta": "feature"})
    rows = [line("a", MESSAGES), line("fast", MESSAGES, speed="fast")]
    assert not await client.results(await client.submit(jsonl(rows), MESSAGES), ["a", "fast"])
    assert not await client.run(["chat"])
    assert (upstream.half_price, upstream.full_price) == (["a"], ["fast", "chat"])
    assert upstream.batches[0].headers["anthropic-beta"] == "feature"


async def test_each_model_gets_its_batches_and_embeddings_count_inputs(
    start, upstream, monkeypatch
):
    provider = PROVIDERS["openai"]
    monkeypatch.setattr(provider, "capacity", provider.capacity._replace(items=5))
    config = """[upstreams.default]\naliases = { fast = "m" }
        [tenants.red]\nkey_env = "KEY"\nmodels = ["m", "n", "fast"]"""
    client = (await start(config, {"KEY": "sk-a"}, **OPENAI)).client()
    lists = [line(name, EMBEDDINGS, input=['"\\', "b", "c"]) for name in ("one", "two")]
    singles = [line(name, EMBEDDINGS, model=name) for name in ("fast", "n", "forbidden")]
    batch = await client.ended(await client.submit(jsonl(lists + singles), EMBEDDINGS))
    sent = [({b["model"] for b in x.bodies.values()}, len(x.items)) for x in upstream.batches]
    assert sorted(sent, key=lambda pair: pair[1]) == [({"n"}, 1), ({"m"}, 3), ({"m"}, 4)]
    [refused] = await client.rows(batch.error_file_id)
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("forbidden", 403)


@on("openai", "anthropic")
async def test_a_cancel_stops_only_its_own_batch_and_keeps_what_was_paid(
    start, upstream, settings, endpoint
):
    upstream.holds_batches, upstream.answered_when_cancelled = True, 2
    replica, texts = await start(**settings), inputs(5)
    client = replica.client()
    cancelled, kept = [await client.submit(file_of(texts, endpoint), endpoint) for _ in range(2)]
    await until(lambda: len(upstream.batches) == 2)
    await client.batches.cancel(cancelled.id)
    assert list(await client.results(cancelled, texts, "cancelled")) == texts[2:]
    upstream.holds_batches = False
    assert not await client.results(kept, texts) and not upstream.calls
    seen = await scrape(replica)
    assert seen.by("job_lines_total", "result", via="provider") == {"completed": 7, "cancelled": 3}


async def test_another_replica_collects_a_batch_without_creating_it_again(start, upstream):
    upstream.holds_batches, first, texts = True, await start(**OPENAI), inputs(3)
    batch = await first.client().submit(file_of(texts))
    await until(lambda: upstream.batches)
    await first.gateway.stop()
    upstream.holds_batches = False
    rotated = await start(**OPENAI | {"upstream_api_key": "sk-new", "fleet_secret": "new"})
    assert not await rotated.client().results(batch, texts)
    assert len(upstream.batches) == 1


async def test_in_a_pool_a_batch_stays_with_the_account_that_made_it(start, upstream):
    async with SimulatedProvider() as other:
        upstream.holds_batches = other.holds_batches = True
        first = await start(**OPENAI, upstream_url=f"{upstream.url},{other.url}")
        batch = await first.client().submit(jsonl(line(name, model=name) for name in "ab"))
        await until(lambda: len(upstream.batches + other.batches) == 2)
        await first.gateway.stop()
        upstream.holds_batches = other.holds_batches = False
        reordered = await start(**OPENAI, upstream_url=f"{other.url},{upstream.url}")
        assert not await reordered.client().results(batch, ["a", "b"])
        assert sorted(upstream.half_price + other.half_price) == ["a", "b"]
        assert not (upstream.calls or other.calls)


async def test_a_batch_that_the_provider_has_lost_uses_the_queue(start, upstream):
    upstream.on_create = lambda batch: upstream.batches.clear()
    assert not await (await start(**OPENAI)).client().run(["a"])
    assert upstream.full_price == ["a"]
    assert sum(call.path.endswith("/cancel") for call in upstream.batch_calls) == 1


async def test_one_404_among_failed_polls_does_not_abandon_a_batch(start, upstream):
    upstream.poll_refusals = [503] * 8 + [404]
    assert not await (await start(**OPENAI)).client().run(["a"])
    assert (upstream.half_price, upstream.calls) == (["a"], [])


async def test_the_providers_ids_for_the_gateways_work_get_404(start, upstream):
    upstream.holds_batches, replica = True, await start(**OPENAI)
    client = replica.client()
    await client.submit(file_of(["secret"]))
    await until(lambda: any(call.method == "GET" for call in upstream.batch_calls))
    [file_id], [batch] = upstream.files, upstream.batches
    for call in (
        client.files.content(file_id),
        client.files.delete(file_id),
        client.batches.cancel(batch.id),
        client.batches.create(input_file_id=file_id, endpoint=CHAT, completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError, match="batchgate"):
            await call
    for path in (f"/v1/messages/batches/{batch.id}/results", f"/x/v1/files/{file_id}/content"):
        assert (await replica.send(path, method="GET")).error == (404, "not_found")
    theirs = upstream.add_batch(CHAT, {})
    assert (await client.batches.retrieve(theirs.id)).id == theirs.id


async def test_no_list_gives_away_a_result_file_before_the_gateway_knows_it(start, upstream):
    replica, anthropic = await start(**OPENAI), {"anthropic-version": "2023-06-01"}
    for query, headers in (("", anthropic), ("?purpose=vision&purpose=batch_output", {})):
        listed = await replica.send("/v1/files" + query, method="GET", headers=headers)
        assert listed.json["data"] == []
    assert not upstream.batch_calls
    await (await start(**ANTHROPIC)).send("/v1/files", method="GET", headers=anthropic)
    assert len(upstream.batch_calls) == 1


async def test_a_batch_whose_id_was_lost_with_its_reply_is_hidden_too(start, upstream):
    upstream.faults, upstream.holds_batches = ["lost_reply"], True
    replica = await start(**ANTHROPIC)
    client = replica.client()
    batch = await client.submit(file_of(["secret"], MESSAGES), MESSAGES)
    [own] = await until(lambda: upstream.batches)
    path = f"/v1/messages/batches/{own.id}/results"
    assert (await replica.send(path, method="GET")).error == (503, "store_unavailable")
    upstream.holds_batches = False
    assert not await client.results(batch, ["secret"])
    assert (await replica.send(path, method="GET")).error == (404, "not_found")
    theirs = upstream.add_batch(MESSAGES, {})
    assert (await replica.send(f"/v1/messages/batches/{theirs.id}", method="GET")).status == 200


def test_polling_starts_at_a_second_and_slows_to_a_minute(monkeypatch):
    monkeypatch.undo()
    assert [provider_policy.poll_s(age_s) for age_s in (0, 5, 50, 10**5)] == [1, 1, 10, 60]
    assert [provider_policy.retry(n).delay_s for n in (0, 1, 2, 10**4)] == [2, 4, 8, 300]
