"""The Python queue and the Lua script side by side, on seeded random schedules in injected time."""

import math
import os
import random

import pytest

from gateway.config.redis_url import parse_redis_url
from gateway.scheduling.constants import ENTRY_ID_LENGTH, REPLICA_ID_LENGTH, STATE_DROPPED
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.model import (
    UNLIMITED_TOKENS,
    Debit,
    Feedback,
    FlushPolicy,
    Limits,
    Pace,
    Probe,
    Tuning,
)
from gateway.scheduling.redis import messages
from gateway.scheduling.redis.link import connect
from gateway.scheduling.redis.outbox import Outbox
from gateway.scheduling.redis.scripts import STEP, STEP_LIBRARY, Stepper
from tests.scheduling.peers import HIGH, Site, derived, entry, flow, group

SEEDS = range(int(os.environ.get("TEST_SCHEDULER_SEEDS", "24")))
REPLICA = "a" * REPLICA_ID_LENGTH
# Far ahead of the server's own clock, by which the keys expire.
START_MS = 9 * 10**12


class Pair:
    """Makes each call on both schedulers, and compares what they do at every step."""

    def __init__(self, link, limits, as_function):
        self.now_ms, self.limits = START_MS, limits
        self.waiting = {}
        # Each permit of the queue, with the id of its twin in Redis.
        self.running = {}
        self._queue, self._outbox = Queue(limits), Outbox(REPLICA)
        self._link, self._stepper = link, Stepper(Site().prefix, REPLICA, as_function=as_function)
        self._wakes_ms, self._expired, self._arrivals = (math.inf, math.inf), [], set()

    def set_limits(self, limits):
        self.limits = limits
        self._queue.set_limits(limits, self.now_ms)

    def submit(self, member):
        # The order of requests that arrive in the same millisecond is unspecified.
        while member.arrived_ms in self._arrivals:
            member.arrived_ms -= 1
        self._arrivals.add(member.arrived_ms)
        member.id = REPLICA + f"{len(self._arrivals):x}".zfill(ENTRY_ID_LENGTH - len(REPLICA))
        self.waiting[member.id], self._outbox.unsent[member] = member, None
        self._queue.add(member, self.now_ms)

    def withdraw(self, member):
        self._outbox.add_id("withdraw", member.id)
        self._queue.remove(self.waiting.pop(member.id), self.now_ms)

    def expire(self, member):
        self._outbox.expire(member)
        self._queue.remove(self.waiting.pop(member.id), self.now_ms)
        quota_wait = self._queue.quota_wait(member.flow, self.now_ms)
        self._expired.append(messages.Expired(member.id, quota_wait))

    def release(self, permit, feedback):
        twin = self.running.pop(permit)
        self._outbox.operations += [("release", twin, feedback), ("close", twin)]
        self._queue.release(permit, feedback, self.now_ms)

    async def step(self):
        """Returns whether a batch was flushed."""
        renewals = [
            (twin, True, permit.high, permit.capped_owner) for permit, twin in self.running.items()
        ]
        self._outbox.operations.append(("renew", renewals))
        work = self._outbox.collect(self.now_ms, draining=False)
        command = self._stepper.command(self.limits, work.operations, work.payloads, self.now_ms)
        wake_ms, _, replies, _ = await self._link.call(*command)
        assert wake_ms != STATE_DROPPED
        received = [messages.decode_message(header) for header in replies[::2]]
        twins = [message for message in received if isinstance(message, messages.Granted)]
        permits = self._queue.flush(self.now_ms)
        assert [(twin.rows[::3], twin.facts) for twin in twins] == list(map(described, permits))
        assert [message for message in received if message not in twins] == self._expired
        self._expired = []
        for permit, twin in zip(permits, twins, strict=True):
            self.running[permit] = twin.id
            for member in permit.members:
                del self.waiting[member.id]
        delays_ms = self._queue.wake_at_ms(self.now_ms) - self.now_ms, wake_ms or math.inf
        assert min(delays_ms) > 0, "it would spin"
        self._wakes_ms = [
            self.now_ms + (ms if math.isinf(ms) else math.ceil(ms)) for ms in delays_ms
        ]
        return bool(permits)

    async def wait(self, for_ms):
        """Step whenever either asks to be woken. For a flush, both must have asked."""
        until_ms = self.now_ms + for_ms
        while (wake_ms := min(self._wakes_ms)) <= until_ms:
            self.now_ms, both_asked = wake_ms, wake_ms == max(self._wakes_ms)
            assert not await self.step() or both_asked, "one of them would have overslept"
        self.now_ms = until_ms


def described(permit):
    facts = messages.Facts(*(getattr(permit, name) for name in messages.Facts._fields))
    return [member.id for member in permit.members], facts


def random_limits(rng):
    slots = rng.choice([0, 1, 2, 4, 8])
    return Limits(slots, rng.randint(0, 2), rng.choice([0, 0, 7.3, 90]), rng.choice([0, 0.3, 9]))


def random_tuning(rng):
    def tokens():
        return rng.choice([UNLIMITED_TOKENS, rng.uniform(0, 60), rng.uniform(0, 400)])

    return Tuning(
        wait_ms=rng.choice([0, 5, 40]),
        return_wait_ms=rng.choice([0, 4.5, 30]),
        max_calls=rng.randint(0, 3),
        stall_ms=rng.choice([25, 200]),
        stall_token_ms=rng.choice([0, 0.5]),
        free_tokens=tokens(),
        efficient_tokens=tokens(),
        backlog_tokens=tokens(),
        max_padding=tokens(),
        paced_tokens=rng.choice([0, 0, 30.5]),
        paced_share=rng.choice([0, 0, 0.4]),
        probe=rng.choice([*Probe, Probe.NONE, Probe.NONE]),
        samples=rng.randint(0, 3),
    )


def random_group(rng):
    made = group(
        rng.choice([1, 2, 3, 8, 40]),
        tokens=rng.choice([150, 10**6]),
        base_tokens=rng.choice([0, 7]),
        flush=rng.choice([*FlushPolicy, FlushPolicy.ADAPTIVE]),
        by_length=rng.random() < 0.5,
        scope=rng.choice(["", "one", "one", "two"]),
    )
    made.rules = made.rules._replace(tuning=random_tuning(rng))
    return made


def random_policy(rng):
    return {
        "weight": rng.choice([1, 1, 3, 0.7]),
        "request_ms": rng.choice([0, 0, 140, 2500]),
        "token_ms": rng.choice([0, 0, 0.25, 6]),
        "max_in_flight": rng.choice([0, 0, 1, 3]),
    }


def random_tokens(rng):
    return rng.choice([10, rng.randint(1, 90), rng.randint(1, 20_000 if rng.random() < 0.1 else 9)])


def random_flow(rng, tenants):
    name = rng.choice(list(tenants))
    own = flow(name, rng.randrange(3), **tenants[name])
    return derived(own) if rng.random() < 0.15 else own


def random_feedback(rng, permit, tenants):
    used = {member.flow.id: random_tokens(rng) for member in permit.members if rng.random() < 0.8}
    if rng.random() < 0.02:
        used = dict.fromkeys(used, 30_000)
    pace = Pace(
        *(rng.choice([0, 0, ms]) for ms in (300, 11, rng.choice([2, 40]))), rng.random() < 0.5
    )
    debits = [Debit(random_flow(rng, tenants), random_tokens(rng)) for _ in range(rng.randrange(2))]
    tuning, pace = (rng.choice([None, None, value]) for value in (random_tuning(rng), pace))
    return Feedback(used, rng.randint(0, len(permit.members)), tuning, pace, debits)


def play(rng, pair, groups, tenants, burst):
    """One step's calls, in the order in which the script applies them."""
    if rng.random() < 0.02:
        pair.set_limits(random_limits(rng))
    if rng.random() < 0.03:
        tenants[rng.choice(list(tenants))] = random_policy(rng)
    for permit in [permit for permit in pair.running if rng.random() < 0.5]:
        pair.release(permit, random_feedback(rng, permit, tenants))
    for remove in (pair.withdraw, pair.expire):
        if pair.waiting and rng.random() < 0.15:
            remove(rng.choice(list(pair.waiting.values())))
    for _ in range(burst):
        sender = random_flow(rng, tenants)
        sizes = {"items": rng.choice([1, 1, 3]), "tokens": random_tokens(rng)}
        urgent = rng.random() < (0.7 if sender.priority == HIGH else 0.02)
        arrived_ms = pair.now_ms - rng.choice([0, 0, 0, 60])
        pair.submit(
            entry(rng.choice(groups), sender, arrived_ms=arrived_ms, urgent=urgent, **sizes)
        )


@pytest.fixture
async def link(single):
    address = parse_redis_url(single.url)
    opened = await connect(address, address.nodes[0])
    await opened.call("SCRIPT", "LOAD", STEP.text)
    await opened.call("FUNCTION", "LOAD", "REPLACE", STEP_LIBRARY)
    yield opened
    await opened.close()


@pytest.mark.parametrize("seed", SEEDS)
async def test_both_grant_the_same_permits_at_the_same_times(link, seed):
    rng = random.Random(seed)
    pair = Pair(link, random_limits(rng), as_function=seed % 4 > 0)
    groups = [random_group(rng) for _ in range(rng.randint(1, 4))]
    tenants = {f"t{number}": random_policy(rng) for number in range(rng.choice([2, 4, 20]))}
    for turn in range(300):
        # It starts quiet, because the script has a short path for a request that waits alone.
        burst = rng.choice([0, 0, 1, 1, 2, len(tenants)]) * (len(pair.waiting) < 150)
        play(rng, pair, groups, tenants, burst if turn >= 100 else int(not pair.waiting))
        await pair.step()
        await pair.wait(rng.choice([1, 3, 10, 40, 300, 3000 if rng.random() < 0.3 else 2]))
