"""IGNORE_FIELDS: left out of a merged call, and kept everywhere else."""

import asyncio

import pytest

from gateway.apis.registry import APIS
from gateway.batching.lists import ListBatcher
from gateway.config.ignorable import may_ignore
from gateway.config.settings import SettingError, load_settings
from tests.support.replica import FIXED, chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal, text_for


def as_users(replicas, texts):
    sends = (
        embed_all(replicas[at % len(replicas)], [x], {"user": x}) for at, x in enumerate(texts)
    )
    return asyncio.gather(*sends)


async def test_a_merged_call_leaves_them_out(launch, upstream, queue):
    replicas = [await launch(**when_full(4), **queue, ignore_fields="user") for _ in "ab"]
    await as_users(replicas if queue else replicas[:1], inputs(4))
    assert [call.body.keys() for call in upstream.calls] == [{"model", "input"}]


async def test_a_field_that_would_rule_merging_out_no_longer_does(launch, upstream):
    replica = await launch(**when_full(2), ignore_fields="seed, request_id")
    sends = (replica.complete(x, {"seed": ord(x), "request_id": x}) for x in "ab")
    assert [reply.text for reply in await asyncio.gather(*sends)] == list(map(text_for, "ab"))
    assert [call.body.keys() for call in upstream.calls] == [{"model", "prompt", "max_tokens"}]


async def test_they_apply_to_an_upstream_from_the_file(launch, upstream, second):
    config = f'[upstreams.other]\nurl = "{second.url}"\nmodels = ["m"]'
    await as_users([await launch(config, **when_full(2), ignore_fields="user")], "ab")
    assert (len(upstream.calls), len(second.calls)) == (0, 1)


async def test_a_request_that_is_resent_alone_has_them_again(launch, upstream):
    async def refuses_lists(call):
        return refusal(400) if len(call.items) > 1 else None

    upstream.behave = refuses_lists
    await as_users([await launch(**when_full(2), ignore_fields="user")], "ab")
    assert sorted(call.body["user"] for call in upstream.calls[1:]) == ["a", "b"]


async def test_the_pieces_of_a_long_list_keep_them(launch, upstream):
    replica = await launch(upstream_kind="tei", ignore_fields="user")
    await replica.embed(inputs(64), {"user": "u"})
    assert [call.body["user"] for call in upstream.calls] == ["u", "u"]


async def test_cache_keys_keep_them(launch):
    replica = await launch(ignore_fields="user", cache_ttl_s=60)
    users = [{"user": "a"}, {"user": "b"}, {}, {"user": "a"}]
    modes = [(await replica.embed("x", user)).mode for user in users]
    modes += [(await chat_all(replica, "x", user | {"temperature": 0}))[0].mode for user in users]
    assert modes == ["direct", "direct", "direct", "cache"] * 2


async def test_replicas_that_ignore_other_fields_share_no_call(launch, upstream, redis_server):
    fleet = FIXED | {"redis_url": redis_server.url}
    ignoring, strict = await launch(**fleet, ignore_fields="user"), await launch(**fleet)
    await asyncio.gather(embed_all(ignoring, "a", {"user": "u"}), embed_all(strict, "b"))
    assert sorted(call.items for call in upstream.calls) == [["a"], ["b"]]


@pytest.mark.parametrize(
    "name",
    [
        *("messages", "Model", "max_tokens", "outputDimensionality", "cache_salt"),
        *("parallel_tool_calls", "data_sources", "normalized", "*", "a.b", "a b"),
    ],
)
def test_what_shapes_the_answer_or_is_no_name_is_refused_at_start(name):
    environ = {"BATCHGATE_UPSTREAM_URL": "http://127.0.0.1:1"}
    with pytest.raises(SettingError, match="BATCHGATE_IGNORE_FIELDS") as error:
        load_settings(environ | {"BATCHGATE_IGNORE_FIELDS": f"user,{name}"})
    assert name in str(error.value)


def test_no_routes_items_or_output_limit_can_be_ignored():
    batchers = [
        b for api in APIS for b in (api.native, *(n.batcher for n in api.native_on.values()))
    ]
    names = {each.field for each in batchers if isinstance(each, ListBatcher)}
    names |= {path[0] for api in APIS if api.native for path in api.output_limits}
    assert len(names) > 5 and not any(map(may_ignore, names))
