"""What format 2 puts in Redis. Replicas of two releases read it during a rolling upgrade.

If one of these fails, raise FORMAT in scripts.py, and then pin the new format here.
"""

import re

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gateway.scheduling.constants import KEY_TTL_MS
from gateway.scheduling.model import (
    BatchGroup,
    Feedback,
    Flow,
    FlushPolicy,
    Limits,
    Pace,
    Priority,
    QuotaWait,
    Rules,
    Tuning,
)
from gateway.scheduling.redis import messages
from gateway.scheduling.redis.scripts import FORMAT, key_prefix
from tests.scheduling.peers import NEVER_MS, SECRET, answer_to, group
from tests.support.waiting import until

KEYS = (
    "entries heads idle_checks leases payloads queue ready0 ready1 ready2 records replicas timers"
)
RECORD_FIELDS = {
    "r": "call_at call_ms expires_at in_flight lower_at ranked skips swept_at timer_at token_at "
    "token_ms unreserved virtual_clock waiting wake_at wake_by",
    "g": "active active_tokens ended_at expected flushed_at generation in_flight items oldest open "
    "probe reordered return_until rules stalls timer_at tokens touched tuning urgent",
    "t": "call_at flows request_ms token_at token_ms touched weight",
    "s": "call_at call_ms fades flushed_at in_flight learned_at lower_at recent_calls "
    "recent_since token_at token_ms",
    "l": "charges generation group high ids leader scope slot tokens",
}
KEY = BatchGroup(
    "ab" * 16, Rules(5, 99, 3, FlushPolicy.FIXED, True, "cd", Tuning(NEVER_MS)), SECRET
)
FLOW = Flow("1" + "ef" * 8, 2)


def decrypted(encrypted, label):
    return AESGCM(SECRET).decrypt(encrypted[:12], encrypted[12:], label)


def test_the_prefix_has_the_format_and_a_tag_that_no_text_can_alter():
    assert FORMAT == 2
    assert key_prefix("default", "http://upstream.invalid/") == "batchgate:2:{c2c9e7b7a9114955}:"
    assert re.fullmatch(r"batchgate:2:\{[0-9a-f]{16}\}:", key_prefix("}{", "http://a/{b}"))


def test_the_order_of_fields():
    kinds = (Limits, Flow, Rules, Tuning, Pace, Feedback, messages.Facts)
    assert {kind.__name__: " ".join(kind._fields) for kind in kinds} == {
        "Limits": "slots reserved call_ms token_ms",
        "Flow": "id weight request_ms token_ms max_in_flight derived_from",
        "Rules": "max_items max_tokens base_tokens flush by_length scope tuning",
        "Tuning": "wait_ms return_wait_ms max_calls stall_ms stall_token_ms free_tokens "
        "backlog_tokens efficient_tokens max_padding paced_tokens paced_share probe samples",
        "Pace": "pause_ms call_ms token_ms fades",
        "Feedback": "used answered tuning pace debits",
        "Facts": "reason high overlap backlog overlap_tokens progress_ms call_ms learned_ms "
        "recent_calls recent_ms",
    }
    assert [FlushPolicy.FIXED, FlushPolicy.ADAPTIVE, FlushPolicy.WHEN_PACED] == [0, 1, 2]
    assert [Priority.HIGH, Priority.NORMAL, Priority.LOW] == [0, 1, 2]


def test_the_bytes_of_headers_and_labels():
    facts = messages.Facts("full", True, 1, 2, 3, 4, 5, 6, 7, 8)
    headers = {
        b"\x94\xa6permit\xa1a\x9a\xa4full\xc3\x01\x02\x03\x04\x05\x06\x07\x08\x93\xa1e\xa1f\x07": (
            messages.Granted("a", facts, ["e", "f", 7])
        ),
        b"\x92\xa7results\x91\xa1e": messages.Results(["e"]),
        b"\x92\xa4lost\x91\xa1e": messages.Lost(["e"]),
        b"\x93\xa7expired\xa1e\x92\xa3rpm\x01": messages.Expired("e", QuotaWait("rpm", 1)),
        b"\x93\xa4left\xa1a\xa1e": messages.Left("a", "e"),
    }
    for header, message in headers.items():
        assert (messages.encode(message), messages.decode_message(header)) == (header, message)
    assert messages.payload_label("e", "f") == b"payload e f"
    assert messages.results_label(["e", "f"]) == b"results \x92\xa1e\xa1f"


async def test_a_waiting_request(fleet):
    peer = await fleet.join(slots=1)
    await peer.occupy()
    member = peer.submit(KEY, FLOW, items=2, tokens=258, urgent=True)
    await peer.settle()
    assert await fleet.keys() == [fleet.prefix + name for name in KEYS.split()]
    assert re.fullmatch("[0-9a-f]{12}0000000001", member.id)
    queued, end = await fleet.command("ZRANGE", "queue", 0, -1)
    key, flow_id, entry_id, arrival = KEY.key, FLOW.id, member.id, queued[49:62].decode()
    assert (arrival.isdigit(), end) == (True, b"~")
    assert queued == f"{key}{flow_id}{arrival}{entry_id}\0\0\0\2\0\0\1\2\1".encode()
    assert await fleet.command("HGET", "entries", entry_id) == queued
    head = f"{flow_id}{arrival}{entry_id}{key}"
    assert await fleet.command("ZRANGE", "heads", 0, 0) == [head.encode()]
    assert await fleet.command("ZRANGE", "ready1", 0, 0) == [FLOW.tenant.encode()]
    encrypted = await fleet.command("HGET", "payloads", entry_id)
    assert decrypted(encrypted, f"payload {entry_id} {flow_id}".encode()) == member.payload


async def test_the_records_of_a_running_call(fleet):
    peer = await fleet.join()
    peer.submit(KEY, FLOW)
    await peer.settle()
    member = peer.submit(KEY, FLOW, tokens=9, urgent=True)
    permit = await peer.next()
    peer.scheduler.release(permit, Feedback(pace=Pace(call_ms=1)))
    await peer.settle()
    records = await fleet.records()
    assert set(records) == {"root", "g" + KEY.key, "t" + FLOW.tenant, "scd", "l" + permit.id}
    assert {name[0]: " ".join(sorted(fields)) for name, fields in records.items()} == RECORD_FIELDS
    assert records["g" + KEY.key]["rules"][:6] == [5, 99, 3, 0, True, "cd"]
    assert records["t" + FLOW.tenant]["flows"] == {
        "1": {
            "virtual_time": 6.5,
            "unsettled": 0,
            "waiting": 0,
            "listed": 0,
            "in_flight": 0,
            "ranked": False,
        }
    }
    lease, charge = records["l" + permit.id], {"flow": FLOW.id, "tokens": 13, "weight": 2}
    assert (lease["charges"], lease["ids"][22:]) == ([charge], member.id)
    assert await fleet.command("HGET", "entries", member.id) == f"@{permit.id}".encode()


async def unread_results(site):
    """A leader answers a replica that has died, so that the message stays in its inbox."""
    origin, leader, key = await site.join(), await site.join(), group(2, NEVER_MS)
    member = origin.submit(key)
    await origin.settle()
    leader.submit(key)
    permit = await leader.next()
    await origin.die()
    leader.finish(permit)
    await leader.settle()
    return member


async def test_an_inbox_message(fleet):
    member = await unread_results(fleet)
    [(_, fields)] = await fleet.command("XRANGE", f"inbox:{member.id[:12]}", "-", "+")
    ids = b"\x91\xb6" + member.id.encode()
    assert (list(fields), fields[b"h"]) == ([b"h", b"b"], b"\x92\xa7results" + ids)
    assert msgspec.msgpack.decode(decrypted(fields[b"b"], b"results " + ids)) == [answer_to(member)]


async def test_every_key_expires_so_that_an_idle_redis_is_empty(fragile):
    server = fragile.deployment.servers[0]
    await unread_results(fragile)
    keys = await server.command("KEYS", "*")
    assert len(keys) == len(KEYS.split()) + 1
    for key in keys:
        assert key.decode().startswith(fragile.prefix)
        assert 0 < await server.command("PTTL", key) <= KEY_TTL_MS + 1

    async def is_empty():
        return not await server.command("KEYS", "*")

    await until(is_empty, 40)
    leader = fragile.peers[1]
    member = leader.submit(group())
    assert ((await leader.next()).members, leader.scheduler.state) == ([member], "shared")


async def test_the_keys_outlast_a_long_pause(fleet):
    peer = await fleet.join()
    peer.submit(group(scope="model"))
    await peer.serve(1, lambda _: Feedback(pace=Pace(pause_ms=NEVER_MS)))
    await peer.settle()
    for name in KEYS.split():
        assert await fleet.command("PTTL", name) > NEVER_MS / 2


async def test_replicas_of_another_format_do_not_interfere(fleet, open_site):
    other, key = open_site(fleet.deployment), group(2, NEVER_MS)
    other.prefix = fleet.prefix.replace(f":{FORMAT}:", f":{FORMAT + 1}:")
    stranger = await other.join(slots=1)
    await stranger.occupy()
    stranger.submit(key)
    await stranger.settle()
    peer = await fleet.join(slots=1)
    members = peer.submit_many(2, key)
    assert ((await peer.next()).members, peer.scheduler.replicas) == (members, 1)
