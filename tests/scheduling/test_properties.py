"""Seeded random sequences of operations, and what must hold through all of them."""

import asyncio
import math
import os
import random
from collections import Counter

import pytest

from gateway.clock import now_ms
from gateway.scheduling.model import Feedback, FlushPolicy, Pace, Tuning
from tests.scheduling.peers import HIGH, Peer, answer_to, flow, group
from tests.scheduling.redis.deployments import Sentinel
from tests.support.waiting import until

SEEDS = range(int(os.environ.get("TEST_SCHEDULER_SEEDS", "6")))


class Player(Peer):
    """Checks each report as it comes."""

    def __init__(self, site, limits):
        super().__init__(site, limits)
        self.site, self.limits = site, limits
        self.waiting, self.running, self.ends, self.faults = {}, [], Counter(), []
        self.submitted = 0

    def _end(self, member):
        self.ends[member] += 1
        self.waiting.pop(member, None)

    def _expect(self, holds, what):
        # Raised here, it would only end the scheduler's membership.
        if not holds:
            self.faults.append(what)

    def granted(self, permit):
        self.running.append(permit)
        own = [member for member in permit.members if not member.remote]
        self._expect(own and all(member.group is permit.group for member in own), "membership")
        for member in own:
            self._end(member)
        sizes = [self.site.sizes[member.payload or member] for member in permit.members]
        items, tokens = map(sum, zip(*sizes, strict=True))
        rules = permit.group.rules
        fits = items <= rules.max_items and tokens <= rules.max_tokens
        self._expect(fits or len(sizes) == 1, "caps")
        slots, reserved = self.limits[:2]
        held = [g for peer in self.site.peers for g in peer.running if not g.released]
        if slots:
            self._expect(len(held) <= slots, "slots")
            self._expect(sum(not g.high for g in held) <= slots - reserved, "reserved slots")

    def expired(self, member, quota_wait):
        self._expect(self.waiting.get(member) == "overdue", "expired unasked")
        self._end(member)

    def answered(self, member, response):
        self._expect(response == answer_to(member), "another's answer")
        self._end(member)

    def play(self, rng, keys, flows):
        move = rng.random()
        if move < 0.55:
            sender, size = rng.choice(flows), (rng.randint(1, 4), rng.randint(1, 60))
            details = {"items": size[0], "tokens": size[1], "urgent": sender.priority == HIGH}
            arrived_ms, shared = now_ms() - rng.choice([0, 0, 9]), rng.random() < 0.9
            member = self.submit(
                rng.choice(keys), sender, arrived_ms=arrived_ms, shared=shared, **details
            )
            self.waiting[member], self.site.sizes[member.payload or member] = "waiting", size
            self.submitted += 1
        elif move < 0.63 and self.waiting:
            self.scheduler.withdraw(member := rng.choice(list(self.waiting)))
            self._end(member)
        elif move < 0.72 and self.waiting:
            self.waiting[member := rng.choice(list(self.waiting))] = "overdue"
            self.scheduler.expire(member)
        elif move < 0.85 and self.running:
            permit = rng.choice(self.running)
            self.scheduler.release(permit, feedback(rng, permit))
        elif move < 0.997 and self.running:
            self.finish(self.running.pop(rng.randrange(len(self.running))))
        elif move >= 0.997:
            self.scheduler.drain()


def feedback(rng, permit):
    used = {member.flow.id: rng.randint(0, 200) for member in permit.members}
    tuning = Tuning(2, 1, rng.randint(0, 2), 5, free_tokens=rng.randint(0, 200), max_padding=50)
    pace = Pace(rng.choice([0, 3]), rng.choice([0, 1]), rng.choice([0, 0.01]), True)
    maybe = [rng.choice([None, value]) for value in (used, tuning, pace)]
    return Feedback(maybe[0], len(permit.members), *maybe[1:])


def cast(rng):
    keys = [
        group(
            rng.randint(1, 12),
            rng.choice([0, 2, 8]),
            tokens=rng.choice([50, 150, 10**6]),
            base_tokens=rng.choice([0, 7]),
            flush=rng.choice(list(FlushPolicy)),
            by_length=rng.random() < 0.5,
            scope=rng.choice(["", "one", "two"]),
        )
        for _ in range(rng.randint(1, 4))
    ]
    quotas = [{}, {"weight": 3}, {"request_ms": 14}, {"token_ms": 0.25}]
    return keys, [flow(str(n), p, **quota) for n, quota in enumerate(quotas) for p in range(3)]


async def play_out(site, rng, goes_on):
    """Plays while `goes_on`, lets everything finish, and checks that each request ended once."""
    site.sizes, (keys, flows), moves = {}, cast(rng), 0
    while goes_on(moves := moves + 1):
        rng.choice(site.peers).play(rng, keys, flows)
        if rng.random() < 0.2:
            await asyncio.sleep(rng.choice([0, 0.001]))

    def is_over():
        for peer in site.peers:
            while peer.running:
                peer.finish(peer.running.pop())
        return not any(peer.waiting for peer in site.peers)

    async def is_empty():
        for peer in site.peers:
            await peer.settle()
        return is_over() and (not site.url or await site.command("HLEN", "entries") <= 1)

    await until(is_over, 30)
    await until(is_empty, 30)
    for peer in site.peers:
        assert peer.faults == []
        assert Counter(peer.ends.values()) == {1: peer.submitted}


async def assert_nothing_is_left(site):
    if not site.url:
        queue = site.peers[0].scheduler.queue
        assert (queue.flush(now_ms() + 10**6), queue.entries, queue.records) == ([], [], 0)
        return
    for name in ("entries", "payloads"):
        assert await site.command("HKEYS", name) == [b"~"]
    for name in ("queue", "heads", "ready0", "ready1", "ready2", "leases"):
        assert await site.command("ZRANGE", name, 0, -1) == [b"~"], name
    for name, record in (await site.records()).items():
        for part in (record, *record.get("flows", {}).values()):
            counts = (
                "waiting",
                "in_flight",
                "unreserved",
                "items",
                "tokens",
                "urgent",
                "unsettled",
                "listed",
            )
            assert name[0] != "l"
            assert not any(part.get(count) for count in counts), (name, part)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("replicas", ["local", 1, 3])
async def test_each_request_ends_once_within_the_limits(open_site, single, replicas, seed):
    rng, site = random.Random(seed), open_site(None if replicas == "local" else single)
    slots = rng.choice([0, 1, 2, 4])
    limits = {"slots": slots, "reserved": rng.randrange(slots or 1)}
    limits |= {"call_ms": rng.choice([0, 1]), "token_ms": rng.choice([0, 0.05])}
    for _ in range(3 if replicas == 3 else 1):
        await site.join(kind=Player, **limits)
    await play_out(site, rng, lambda moves: moves < 500)
    await assert_nothing_is_left(site)


async def test_each_request_ends_once_across_a_failover(deploy, open_site):
    site = open_site(sentinel := await deploy(Sentinel))
    peers = [await site.join(kind=Player) for _ in range(2)]

    async def fail_over_and_follow():
        await sentinel.fail_over()
        await until(lambda: site.are_present(2), 30)
        for peer in peers:
            await peer.reaches("shared")

    moving = asyncio.create_task(fail_over_and_follow())
    await play_out(site, random.Random(0), lambda moves: not moving.done())
    await moving
    assert [peer.scheduler.state for peer in peers] == ["shared", "shared"]


@pytest.mark.parametrize("seed", SEEDS)
async def test_both_schedulers_flush_the_same_batches(open_site, single, seed):
    async def batches(site):
        rng, peer = random.Random(seed), await site.join(slots=1)
        keys = [
            group(rng.randint(2, 40), tokens=9000, base_tokens=base, by_length=bool(base))
            for base in (0, 101)
        ]
        flows = [flow(t, p, weight=w) for t, w in (("a", 1), ("b", math.e)) for p in range(3)]
        # They break ties differently, so each flow is first served an amount of its own.
        for sender in flows:
            peer.submit(group(), sender, tokens=rng.randint(1, 999))
            await peer.serve(1)
        began_ms, places, flushed = now_ms() - 10**6, {}, []
        for place in range(300):
            details = {"items": rng.randint(1, 3), "tokens": rng.randint(1, 999)}
            key, sender, arrived_ms = rng.choice(keys), rng.choice(flows), began_ms + place * 1000
            places[peer.submit(key, sender, arrived_ms=arrived_ms, **details)] = place
        while places:
            [permit] = await peer.serve(1, lambda g: Feedback({g.members[0].flow.id: len(places)}))
            flushed.append(([places.pop(member) for member in permit.members], permit.reason))
        return flushed

    assert await batches(open_site(single)) == await batches(open_site())
