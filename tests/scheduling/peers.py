"""Values to queue, and a listener that records what its scheduler reports."""

import asyncio
import contextlib
import hashlib
import itertools
import os
from collections import deque

import msgspec

from gateway.clock import now_ms
from gateway.config.redis_url import parse_redis_url
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.local.scheduler import LocalScheduler
from gateway.scheduling.model import BatchGroup, Entry, Flow, FlushPolicy, Limits, Rules, Tuning
from gateway.scheduling.redis.link import LinkError
from gateway.scheduling.redis.scheduler import RedisScheduler
from gateway.scheduling.redis.scripts import key_prefix
from tests.support.waiting import until

HIGH, NORMAL, LOW = 0, 1, 2
# Longer than any test: what waits this long is never sent for having waited.
NEVER_MS = 600_000
SECRET = bytes(range(32))

_serial = itertools.count()


def digest(name, size):
    return hashlib.blake2b(name.encode(), digest_size=size).hexdigest()


def flow(tenant="a", priority=NORMAL, **sender):
    return Flow(f"{priority}{tenant.encode().hex():0<16}", **sender)


def derived(own):
    """A flow with no quota that shares the cap of `own`, as that of a retry does."""
    flow_id = f"{own.priority}{digest(own.tenant, 8)}"
    return Flow(flow_id, own.weight, max_in_flight=own.max_in_flight, derived_from=own.tenant)


def group(
    size=1,
    wait_ms=0,
    *,
    tokens=10**6,
    base_tokens=0,
    flush=FlushPolicy.FIXED,
    by_length=False,
    scope="",
    **tuning,
):
    """A new batch key. By default its requests go one by one, at once."""
    scope = scope and digest(scope, 8)
    rules = Rules(size, tokens, base_tokens, flush, by_length, scope, Tuning(wait_ms, **tuning))
    return BatchGroup(digest(str(next(_serial)), 16), rules, SECRET)


def entry(key, sender=None, *, items=1, tokens=1, arrived_ms=None, urgent=False, shared=True):
    payload = f"private prompt {next(_serial)}".encode() if shared else None
    arrived_ms = now_ms() if arrived_ms is None else arrived_ms
    return Entry(key, sender or flow(), items, tokens, arrived_ms, urgent, payload)


def answer_to(member):
    return b"private answer to " + member.payload


class Peer:
    """A replica without HTTP. Like a real one, it resubmits what is lost."""

    def __init__(self, site, limits):
        self.permits, self.unseen, self.granted_ms = [], deque(), {}
        self.expiries, self.losses, self.departures, self.answers = [], [], [], []
        self.quota_waits = {}
        if site.url:
            self.scheduler = RedisScheduler(parse_redis_url(site.url), site.prefix, limits, self)
        else:
            self.scheduler = LocalScheduler(Queue(limits), self)

    def granted(self, permit):
        self.permits.append(permit)
        self.unseen.append(permit)
        self.granted_ms[permit] = now_ms()

    def expired(self, member, quota_wait):
        self.quota_waits[member] = quota_wait
        self.expiries.append(member)

    def answered(self, member, response):
        self.answers.append((member, response))

    def lost(self, member):
        self.losses.append(member)
        self.scheduler.submit(member)

    def left(self, permit_id, entry_id):
        self.departures.append((permit_id, entry_id))

    def submit(self, *arguments, **details):
        member = entry(*arguments, **details)
        self.scheduler.submit(member)
        return member

    def submit_many(self, count, *arguments, **details):
        return [self.submit(*arguments, **details) for _ in range(count)]

    async def settle(self):
        """Returns once the scheduler has acted on every call made to it."""
        await asyncio.sleep(0)
        await until(self._has_stepped)

    async def _has_stepped(self):
        if self.scheduler.state != "shared":
            return True
        # It travels with the next step, whose reply is handled before this one is seen.
        with contextlib.suppress(LinkError):
            return await self.scheduler.ask(("PING",))

    async def next(self):
        await self.settle()
        await until(lambda: self.unseen)
        return self.unseen.popleft()

    async def has_nothing(self):
        await self.settle()
        return not self.unseen

    async def occupy(self, sender=None):
        """Take a slot, so that a backlog can build up behind it."""
        self.submit(group(), sender or flow("occupier"))
        return await self.next()

    async def serve(self, count, feedback=None):
        """The next permits, each finished before the one after is looked at."""
        served = []
        for _ in range(count):
            served.append(permit := await self.next())
            if feedback:
                self.scheduler.release(permit, feedback(permit))
            self.finish(permit)
        return served

    def finish(self, permit):
        for member in permit.members:
            if member.remote:
                self.scheduler.answer(member, answer_to(member))
        self.scheduler.close(permit)

    async def reaches(self, state):
        await until(lambda: self.scheduler.state == state, 30)

    async def die(self):
        """Fall silent without a goodbye, as a killed process does."""
        self.scheduler._task.cancel()
        await asyncio.wait([self.scheduler._task])


class Site:
    """One test's queue: in process, or a key prefix of its own on a deployment."""

    def __init__(self, deployment=None):
        self.deployment, self.url = deployment, deployment and deployment.url
        self.prefix = key_prefix("default", f"http://{os.urandom(8).hex()}.invalid")
        self.peers = []
        self.corrupted = False

    async def join(self, *, state="shared", kind=Peer, **limits):
        self.peers.append(peer := kind(self, Limits(**limits)))
        await peer.scheduler.start()
        await peer.reaches(state if self.url else "local")
        return peer

    async def command(self, name, key, *words):
        server = await self.deployment.holder(self.prefix)
        return await server.command(name, self.prefix + key, *words)

    async def keys(self):
        return sorted(key.decode() for key in await self.command("KEYS", "*"))

    async def records(self):
        stored = await self.command("HGETALL", "records")
        return {name.decode(): msgspec.msgpack.decode(v) for name, v in stored.items() if v}

    async def are_present(self, count):
        """Whether this many replicas are connected to the server that now has the keys."""
        server = await self.deployment.holder(self.prefix)
        return (await server.command("PUBSUB", "SHARDNUMSUB", f"{self.prefix}present:0"))[
            1
        ] == count

    async def remembered(self):
        """How many groups, tenants, scopes and leases the scheduler has a record of."""
        if not self.url:
            return sum(peer.scheduler.queue.records for peer in self.peers)
        return len((await self.records()).keys() - {"root"})

    async def close(self):
        for peer in self.peers:
            await peer.scheduler.stop()
        if self.url and not self.corrupted:
            # The script hides its own errors by dropping its state.
            assert [peer.scheduler.dropped for peer in self.peers] == [0] * len(self.peers)
