"""Seeded random sequences of operations, and what must hold through all of them."""

import asyncio
import math
import os
import random
from collections import Counter

import pytest

from gateway.clock import now_ms
from gateway.scheduling.model import Feedback, FlushPolicy, Pace, Tuning
from tests.scheduling.deployments import Sentinel
from tests.scheduling.peers import HIGH, Peer, answer_to, flow, group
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
        # Raised here, it would only end the scheduler's session.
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

    def answered(self, member, outcome):
        self._expect(outcome == answer_to(member), "another's answer")
        self._end(member)

    def play(self, dice, keys, flows):
        move = dice.random()
        if move < 0.55:
            terms, size = dice.choice(flows), (dice.randint(1, 4), dice.randint(1, 60))
            details = {"items": size[0], "tokens": size[1], "urgent": terms.priority == HIGH}
            arrived_ms, shared = now_ms() - dice.choice([0, 0, 9]), dice.random() < 0.9
            member = self.submit(
                dice.choice(keys), terms, arrived_ms=arrived_ms, shared=shared, **details
            )
            self.waiting[member], self.site.sizes[member.payload or member] = "waiting", size
            self.submitted += 1
        elif move < 0.63 and self.waiting:
            self.scheduler.withdraw(member := dice.choice(list(self.waiting)))
            self._end(member)
        elif move < 0.72 and self.waiting:
            self.waiting[member := dice.choice(list(self.waiting))] = "overdue"
            self.scheduler.expire(member)
        elif move < 0.85 and self.running:
            permit = dice.choice(self.running)
            self.scheduler.release(permit, feedback(dice, permit))
        elif move < 0.997 and self.running:
            self.finish(self.running.pop(dice.randrange(len(self.running))))
        elif move >= 0.997:
            self.scheduler.drain()


def feedback(dice, permit):
    used = {member.flow.id: dice.randint(0, 200) for member in permit.members}
    tuning = Tuning(dice.randint(1, 9), 2, dice.randint(0, 2), dice.randint(0, 2), 1, 5)
    pace = Pace(dice.choice([0, 3]), dice.choice([0, 1]), dice.choice([0, 0.01]), True)
    maybe = [dice.choice([None, value]) for value in (used, tuning, pace)]
    return Feedback(maybe[0], len(permit.members), *maybe[1:])


def cast(dice):
    keys = [
        group(
            dice.randint(1, 12),
            dice.choice([0, 2, 8]),
            tokens=dice.choice([50, 150, 10**6]),
            base_tokens=dice.choice([0, 7]),
            flush=dice.choice(list(FlushPolicy)),
            by_length=dice.random() < 0.5,
            scope=dice.choice(["", "one", "two"]),
        )
        for _ in range(dice.randint(1, 4))
    ]
    quotas = [{}, {"weight": 3}, {"request_ms": 14}, {"token_ms": 0.25}]
    return keys, [flow(str(n), p, **quota) for n, quota in enumerate(quotas) for p in range(3)]


async def play_out(site, dice, goes_on):
    """Plays while `goes_on`, lets everything finish, and checks that each request ended once."""
    site.sizes, (keys, flows), moves = {}, cast(dice), 0
    while goes_on(moves := moves + 1):
        dice.choice(site.peers).play(dice, keys, flows)
        if dice.random() < 0.2:
            await asyncio.sleep(dice.choice([0, 0.001]))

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
        assert (queue.cut(now_ms() + 10**6), queue.entries, queue.records) == ([], [], 0)
        return
    for name in ("entries", "payloads"):
        assert await site.command("HKEYS", name) == [b"~"]
    for name in ("queue", "heads", "ready0", "ready1", "ready2", "leases"):
        assert await site.command("ZRANGE", name, 0, -1) == [b"~"], name
    for name, record in (await site.records()).items():
        for part in (record, *record.get("flows", {}).values()):
            counts = ("waiting", "in_flight", "general", "items", "tokens", "urgent", "pending")
            assert name[0] != "l"
            assert not any(part.get(count) for count in counts), (name, part)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("replicas", ["local", 1, 3])
async def test_each_request_ends_once_within_the_limits(open_site, single, replicas, seed):
    dice, site = random.Random(seed), open_site(None if replicas == "local" else single)
    slots = dice.choice([0, 1, 2, 4])
    limits = {"slots": slots, "reserved": dice.randrange(slots or 1)}
    limits |= {"call_ms": dice.choice([0, 1]), "token_ms": dice.choice([0, 0.05])}
    for _ in range(3 if replicas == 3 else 1):
        await site.join(kind=Player, **limits)
    await play_out(site, dice, lambda moves: moves < 500)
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
async def test_both_schedulers_cut_the_same_batches(open_site, single, seed):
    async def batches(site):
        dice, peer = random.Random(seed), await site.join(slots=1)
        keys = [
            group(dice.randint(2, 40), tokens=9000, base_tokens=base, by_length=bool(base))
            for base in (0, 101)
        ]
        flows = [flow(t, p, weight=w) for t, w in (("a", 1), ("b", math.e)) for p in range(3)]
        # They break ties differently, so each flow is first served an amount of its own.
        for terms in flows:
            peer.submit(group(), terms, tokens=dice.randint(1, 999))
            await peer.serve(1)
        began_ms, places, cut = now_ms() - 10**6, {}, []
        for place in range(300):
            details = {"items": dice.randint(1, 3), "tokens": dice.randint(1, 999)}
            key, terms, arrived_ms = dice.choice(keys), dice.choice(flows), began_ms + place * 1000
            places[peer.submit(key, terms, arrived_ms=arrived_ms, **details)] = place
        while places:
            [permit] = await peer.serve(1, lambda g: Feedback({g.members[0].flow.id: len(places)}))
            cut.append(([places.pop(member) for member in permit.members], permit.reason))
        return cut

    assert await batches(open_site(single)) == await batches(open_site())
