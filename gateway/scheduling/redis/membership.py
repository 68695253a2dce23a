"""A replica's membership of the fleet: its connections to Redis, under one replica id.

Any error or silence ends it. The next one takes a new id, so no operation is ever sent twice and
nothing left over from before can be mistaken for new.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import msgspec
from redis.exceptions import NoScriptError

from gateway.config.redis_url import RedisAddress
from gateway.config.values import Address
from gateway.scheduling.constants import (
    KEY_TTL_MS,
    REPLICA_ID_LENGTH,
    STATE_DROPPED,
)
from gateway.scheduling.model import Limits
from gateway.scheduling.redis.link import (
    Command,
    Link,
    LinkError,
    accepted,
    connect,
    locate,
    new_primary,
)
from gateway.scheduling.redis.scripts import CACHE_PUT, STEP, STEP_FUNCTION, STEP_LIBRARY, Stepper

_LINGER_S = 0.002
_CHECK_S = 0.25
_CHECKS_PER_HEARTBEAT = 4
_MAX_SILENT_CHECKS = 4
_INBOX_BLOCK_MS = 2000
_MAX_INBOX_MESSAGES = 10_000
_MAX_SIDE_CALLS = 4096
# A script that keeps failing, as under an ACL that lacks a command, would never answer anyone.
_MAX_DROPS = 3


class Work(msgspec.Struct):
    """What has been buffered since the last step."""

    operations: list[Any]
    payloads: bytes
    # Replica id, header and blob.
    messages: list[tuple[str, bytes, bytes]]


class Owner(Protocol):
    limits: Limits

    def collect(self) -> Work: ...

    def receive(self, header: bytes, blob: bytes, *, from_inbox: bool) -> None:
        """`from_inbox`: it came through the inbox, which anyone could have written to."""

    def heartbeat(self) -> None: ...

    def count_replicas(self, count: int) -> None: ...

    def state_dropped(self) -> None: ...


class Membership:
    def __init__(self, address: RedisAddress, prefix: str) -> None:
        self.replica = os.urandom(REPLICA_ID_LENGTH // 2).hex()
        self.nodes: list[Address] = []
        self._address, self._prefix = address, prefix
        self._stepper = Stepper(prefix, self.replica)
        # Channels, unlike keys, are common to all databases.
        self._presence = f"{prefix}present:{address.db}"
        self._drops = 0
        self._links: list[Link] = []
        self._woken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._timer_fired = self._leaving = False
        self._side: list[tuple[Command, Callable[[Any], None] | None]] = []

    async def open(self, limits: Limits, known: Sequence[Address], predecessor: str | None) -> None:
        """Connect, and prove that a step works. Raises LinkError or TimeoutError."""
        self.nodes = await locate(self._address, self._prefix, known)
        for _ in range(3):
            self._links.append(await connect(self._address, self.nodes[0]))
        main, _, presence = self._links
        async with asyncio.timeout(_CHECK_S * _MAX_SILENT_CHECKS):
            await self._load_scripts(main)
            retire = [("retire", predecessor)] if predecessor else []
            while True:
                wake_ms, *_, forwards = await main.call(*self._stepper.command(limits, retire, b""))
                if wake_ms != STATE_DROPPED:
                    break
                self._count_drop()
            await self._forward(forwards)
            # Replicas are counted as subscribers, which takes no key. An ACL may refuse it.
            await presence.run([("SSUBSCRIBE", self._presence)])

    async def _load_scripts(self, link: Link) -> None:
        """Some services and ACLs refuse functions. The same step then runs as a script."""
        await link.call("SCRIPT", "LOAD", CACHE_PUT.text)
        # Loading is also refused if another replica has done it, so only a call can tell.
        load, probe = ("FUNCTION", "LOAD", STEP_LIBRARY), ("FCALL", STEP_FUNCTION, 1, self._prefix)
        if (await link.run([load, probe]))[1] != 1:
            await link.call("SCRIPT", "LOAD", STEP.text)
            self._stepper = Stepper(self._prefix, self.replica, as_function=False)

    async def run(self, owner: Owner) -> None:
        """Returns after `leave`. Raises LinkError when Redis fails."""
        self._owner = owner
        if self._drops:
            owner.state_dropped()
        loops = [self._write(), self._read(), self._watch()]
        if self._address.topology == "sentinel":
            loops.append(self._follow_sentinel())
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        for timer in (self._timer, self._linger):
            if timer:
                timer.cancel()
        for link in self._links:
            await link.close()

    def wake(self) -> None:
        self._woken.set()

    def wake_soon(self) -> None:
        """For work that may wait a moment to share a step with the next request."""
        if self._linger is None:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_S, self.wake)

    def leave(self) -> None:
        """Send what is left, and give up the replica id."""
        self._leaving = True
        self._woken.set()

    def send(self, command: Command, then: Callable[[Any], None] | None = None) -> None:
        """A command outside the queue, with the next step. `then` may never be called."""
        if len(self._side) < _MAX_SIDE_CALLS:
            self._side.append((command, then))
            self._woken.set()

    def _count_drop(self) -> None:
        self._drops += 1
        if self._drops >= _MAX_DROPS:
            raise LinkError("the script keeps failing, and Redis's own log says why")

    def _on_timer(self) -> None:
        self._timer_fired = True
        self._woken.set()

    async def _write(self) -> None:
        """One pipeline at a time, so each carries all that arrived during the one before."""
        last = False
        while not last:
            await self._woken.wait()
            self._woken.clear()
            if self._linger:
                self._linger.cancel()
                self._linger = None
            work, side, last = self._owner.collect(), self._side, self._leaving
            self._side = []
            if last:
                work.operations.insert(0, ("retire", self.replica))
            commands = [command for command, _ in side]
            # Results go before the step that closes their lease: see heartbeat.lua's `check`.
            commands += self._to_inboxes(work.messages)
            steps, self._timer_fired = bool(work.operations) or self._timer_fired, False
            if steps:
                commands.append(
                    self._stepper.command(self._owner.limits, work.operations, work.payloads)
                )
            replies = await self._links[0].run(commands) if commands else []
            for (_, then), reply in zip(side, replies, strict=False):
                if then:
                    then(reply)
            if any(isinstance(reply, NoScriptError) for reply in replies):
                # SCRIPT FLUSH leaves functions alone, so steps go on working after it.
                self.send(("SCRIPT", "LOAD", CACHE_PUT.text))
            if steps:
                wake_ms, replicas, messages, forwards = accepted(replies[-1])
                self._stepped(wake_ms, replicas, messages)
                await self._forward(forwards)

    def _to_inboxes(self, messages: Iterable[tuple[str, bytes, bytes]]) -> Iterator[Command]:
        """A refusal is ignored: the owner of an inbox of the wrong type moves to a new one."""
        for replica, header, blob in messages:
            inbox = f"{self._prefix}inbox:{replica}"
            yield "XADD", inbox, "MAXLEN", "~", _MAX_INBOX_MESSAGES, "*", "h", header, "b", blob
            yield "PEXPIRE", inbox, KEY_TTL_MS

    async def _forward(self, forwards: list[list[bytes]]) -> None:
        """The script cannot write to inboxes, because it cannot declare their keys in advance."""
        if forwards:
            messages = (
                (to.decode(errors="replace"), header, blob) for to, header, blob in forwards
            )
            await self._links[0].run(list(self._to_inboxes(messages)))

    def _stepped(self, wake_ms: int, replicas: int, messages: list[bytes]) -> None:
        if self._timer:
            self._timer.cancel()
        if wake_ms > 0:
            self._timer = asyncio.get_running_loop().call_later(wake_ms / 1000, self._on_timer)
        elif wake_ms == STATE_DROPPED:
            self._owner.state_dropped()
            self._count_drop()
            self.wake()
        if replicas:
            self._owner.count_replicas(replicas)
        for at in range(0, len(messages), 2):
            self._owner.receive(messages[at], messages[at + 1], from_inbox=False)

    async def _read(self) -> None:
        """What has been read is deleted, so every read starts at the beginning."""
        inbox = f"{self._prefix}inbox:{self.replica}"
        read = ("XREAD", "COUNT", 256, "BLOCK", _INBOX_BLOCK_MS, "STREAMS", inbox, 0)
        delete: list[Command] = []
        while True:
            *_, streams = map(accepted, await self._links[1].run([*delete, read]))
            messages = streams[0][1] if streams else []
            delete = [("XDEL", inbox, *(name for name, _ in messages))] if messages else []
            for _, fields in messages:
                header, blob = fields[1::2] if len(fields) == 4 else (b"", b"")
                self._owner.receive(header, blob, from_inbox=True)

    async def _watch(self) -> None:
        main, inbox, _ = self._links
        blocked_checks = round(_INBOX_BLOCK_MS / 1000 / _CHECK_S)
        while True:
            self._owner.heartbeat()
            self.send(("PUBSUB", "SHARDNUMSUB", self._presence), self._counted)
            for _ in range(_CHECKS_PER_HEARTBEAT):
                await asyncio.sleep(_CHECK_S)
                if main.is_stalled(_MAX_SILENT_CHECKS) or inbox.is_stalled(
                    _MAX_SILENT_CHECKS + blocked_checks
                ):
                    raise LinkError("Redis does not answer")

    def _counted(self, reply: Any) -> None:
        if isinstance(reply, list):
            self._owner.count_replicas(reply[1])

    async def _follow_sentinel(self) -> None:
        """A deposed primary can go on taking writes for a while without knowing."""
        primary = await new_primary(self._address, self.nodes[0])
        raise LinkError(f"the primary is now {primary}")
