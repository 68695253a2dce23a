"""Damaged or forged contents of Redis are dropped and counted, and cost no request its answer."""

import asyncio

import pytest

from gateway.scheduling.redis.encryption import decrypt, encrypt
from gateway.scheduling.redis.messages import Results, encode, results_label
from tests.scheduling.peers import NEVER_MS, SECRET, answer_to, flow, group
from tests.support.waiting import until

HASHES = ("records", "entries", "payloads")
SETS = (
    "queue",
    "heads",
    "ready0",
    "ready1",
    "ready2",
    "timers",
    "idle_checks",
    "leases",
    "replicas",
)
FACTS = ["full", False, 0, 0, 0, 0, 0, 0, 0, 0]


@pytest.fixture
def damaged(open_site, single):
    def open_one():
        site = open_site(single)
        site.corrupted = True
        return site

    return open_one


async def is_ranked(site):
    """Whether every priority has a tenant that is waiting only for a slot."""
    return all([await site.command("ZCARD", f"ready{priority}") > 1 for priority in range(3)])


async def survives(site, damage):
    """Damages a queue that is in full use. Returns how much its replica dropped."""
    peer = await site.join(slots=1)
    running = await peer.occupy()
    members = [peer.submit(group(9, 5), flow("a", priority)) for priority in range(3)]
    await until(lambda: is_ranked(site))
    await damage(site)
    members += [peer.submit(group(9, 5), flow("b", priority)) for priority in range(3)]
    await peer.settle()
    # Long enough for a sweep, which alone reads some of the keys.
    await asyncio.sleep(0.11)
    peer.finish(running)
    served = [permit.members[0] for permit in await peer.serve(len(members))]
    assert set(served) == set(members)
    assert await peer.has_nothing()
    for key in await site.keys():
        assert await site.command("PTTL", key.removeprefix(site.prefix)) != -1, key
    return peer.scheduler.dropped


async def drops(damaged, damages):
    """Side by side, since some are found only by a heartbeat."""
    counts = await asyncio.gather(*(survives(damaged(), damage) for damage in damages.values()))
    return dict(zip(damages, counts, strict=True))


def command(*words):
    return lambda site: site.command(*words)


async def test_any_key_may_be_evicted(damaged):
    counts = await drops(damaged, {key: command("DEL", key) for key in HASHES + SETS})
    assert set(counts.values()) == {0}


async def test_any_key_may_be_of_the_wrong_type(damaged):
    counts = await drops(damaged, {key: command("SET", key, "junk") for key in HASHES + SETS})
    assert all(counts.values()), counts


async def test_any_record_may_be_junk_or_missing(damaged):
    def spoil(kind, *change):
        async def damage(site):
            for name in await site.records():
                if name[0] == kind:
                    await site.command(change[0], "records", name, *change[1:])

        return damage

    changes = [("HDEL",), ("HSET", b"\xc1"), ("HSET", encode(7)), ("HSET", encode({"a": 1}))]
    damages = {(kind, *change): spoil(kind, *change) for kind in "rgt" for change in changes}
    counts = await drops(damaged, damages | {"l": spoil("l", "HSET", b"\xc1")})
    assert all(counts.values()), counts


async def test_damage_that_would_strand_a_request_or_a_slot_is_noticed(damaged):
    async def lose_lease(site):
        [name] = [name for name in await site.records() if name[0] == "l"]
        await site.command("HDEL", "records", name)

    damages = {"lease": lose_lease, "queue": command("ZPOPMIN", "queue")}
    damages |= {key: command("ZPOPMIN", key) for key in ("ready0", "ready1", "ready2")}
    counts = await drops(damaged, damages)
    assert all(counts.values()), counts


async def test_any_key_may_hold_a_stray_member(damaged):
    stray = flow("a").id + "0" * 67
    damages = {key: command("HSET", key, stray, "junk") for key in HASHES}
    counts = await drops(damaged, damages | {key: command("ZADD", key, 0, stray) for key in SETS})
    assert counts["heads"]
    assert counts["ready1"]


async def test_damage_found_while_joining_is_counted(damaged):
    site = damaged()
    await site.join()
    await site.command("HSET", "records", "root", "junk")
    peer = await site.join()
    assert await until(lambda: peer.scheduler.dropped) == 1


@pytest.mark.parametrize("change", ["flipped", "swapped", "short", "missing"])
async def test_a_payload_that_was_tampered_with_is_never_sent(damaged, change):
    site, key = damaged(), group(3, NEVER_MS)
    leader, origin = await site.join(), await site.join()
    victim, intact = origin.submit_many(2, key)
    await origin.settle()
    encrypted, other = await site.command("HMGET", "payloads", victim.id, intact.id)
    forged = {
        "flipped": encrypted[:-1] + bytes([encrypted[-1] ^ 1]),
        "swapped": other,
        "short": b"x",
    }
    await site.command("HDEL", "payloads", victim.id)
    if change in forged:
        await site.command("HSET", "payloads", victim.id, forged[change])
    own = leader.submit(key)
    [permit] = await leader.serve(1)
    assert [member.payload for member in permit.members] == [own.payload, intact.payload]
    assert (await until(lambda: origin.losses), leader.scheduler.dropped) == ([victim], 1)


def results(ids, responses, secret=SECRET):
    return encode(Results(ids)), encrypt(secret, encode(responses), results_label(ids))


MESSAGES = {
    "not MessagePack": lambda ids: (b"\xc1", b""),
    "unknown kind": lambda ids: (encode(["gift", ids]), b""),
    "wrong shape": lambda ids: (encode(["lost", [ids]]), b""),
    "deeply nested": lambda ids: (b"\x91" * 100_000, b""),
    "unencrypted results": lambda ids: (encode(Results(ids)), encode(["x", "y"])),
    "another secret": lambda ids: results(ids, ["x", "y"], bytes(32)),
    "results swapped": lambda ids: (encode(Results(ids[::-1])), results(ids, ["x", "y"])[1]),
    "results shifted": lambda ids: (encode(Results(["", *ids])), results(ids, ["x", "y"])[1]),
    "expiry": lambda ids: (encode(["expired", ids[0]]), b""),
    "text in a permit": lambda ids: (encode(["permit", "a\r\nb", FACTS, [ids[0], "", 0]]), b""),
}


async def waiting_pair(site):
    peer = await site.join()
    members = peer.submit_many(2, group(3, NEVER_MS))
    await peer.settle()
    return peer, members, f"inbox:{members[0].id[:12]}"


@pytest.mark.parametrize("message", [*MESSAGES, "other fields"])
async def test_a_bad_message_is_dropped_and_changes_nothing(damaged, message):
    peer, members, inbox = await waiting_pair(site := damaged())
    fields = ("stray", "field")
    if message in MESSAGES:
        header, blob = MESSAGES[message]([member.id for member in members])
        fields = ("h", header, "b", blob)
    await site.command("XADD", inbox, "*", *fields)
    assert await until(lambda: peer.scheduler.dropped) == 1
    members.append(peer.submit(members[0].group))
    assert (await peer.next()).members == members
    assert (peer.answers, peer.expiries, peer.losses) == ([], [], [])


async def test_the_first_answer_wins(fleet):
    peer, members, inbox = await waiting_pair(fleet)
    for member, response in zip([members[0], *members], ("first", "again", "last"), strict=True):
        header, blob = results([member.id], [response])
        await fleet.command("XADD", inbox, "*", "h", header, "b", blob)
    await until(lambda: len(peer.answers) > 1)
    assert peer.answers == [(members[0], "first"), (members[1], "last")]


async def test_a_forged_permit_cannot_mix_batch_keys_or_add_remote_members(damaged):
    peer, (member, _), inbox = await waiting_pair(site := damaged())
    foreign = peer.submit(group(2, NEVER_MS))
    await peer.settle()
    rows = [member.id, "", 0, foreign.id, "", 0, "f" * 22, flow().id, 40, 7, 7, "x", "short"]
    await site.command(
        "XADD", inbox, "*", "h", encode(["permit", "1", FACTS, rows]), "b", bytes(40)
    )
    assert (await peer.next()).members == [member]
    assert (peer.losses, peer.scheduler.dropped) == ([foreign], 2)


async def test_an_inbox_of_the_wrong_type_is_left_for_a_new_one(fleet):
    origin, members, inbox = await waiting_pair(fleet)
    leader = await fleet.join()
    await fleet.command("SET", inbox, "junk")
    leader.submit(members[0].group)
    await leader.serve(1)
    await until(lambda: len(origin.losses) == 2)
    await origin.reaches("shared")
    await origin.settle()
    leader.submit(members[0].group)
    await leader.serve(1)
    await until(lambda: len(origin.answers) == 2)
    assert dict(origin.answers) == {member: answer_to(member) for member in members}


def test_a_ciphertext_is_never_the_same_twice_and_decrypts_only_under_its_label():
    one, other = (encrypt(SECRET, b"text", b"label") for _ in range(2))
    assert one != other
    assert [decrypt(SECRET, one, label) for label in (b"label", b"other")] == [b"text", None]
