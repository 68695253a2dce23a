"""Results kept for a while: in this replica, and encrypted in Redis for the others."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import msgspec

from gateway.scheduling.redis.encryption import decrypt, encrypt
from gateway.scheduling.redis.link import LinkError
from gateway.scheduling.redis.scheduler import RedisScheduler
from gateway.scheduling.redis.scripts import CACHE_PUT
from gateway.telemetry.recorder import Recorder

_OVERHEAD_BYTES = 250
# More than this in one command would hold up the queue, which shares the connection.
_MAX_SHARED_NAMES = 256
_MAX_SHARED_BYTES = 2**20

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[float, Any]).decode


def entry_name(secret: bytes, tenant: str, item: Any = None) -> bytes:
    """`secret` stands for the batch key, and so for the credential."""
    return hashlib.blake2b(_encode((tenant, item)), key=secret, digest_size=20).digest()


class Cache:
    def __init__(
        self, ttl_s: float, max_bytes: int, redis: RedisScheduler | None, recorder: Recorder
    ) -> None:
        self._recorder = recorder
        self._ttl_s, self._max_bytes, self._redis = ttl_s, max_bytes, redis
        self._keys: tuple[str, ...] = (
            (f"{redis.prefix}cache", f"{redis.prefix}cache-order") if redis else ()
        )
        # Each is packed with the time at which it expires, and the oldest comes first.
        self._entries: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        self.held_bytes = 0

    async def get(self, secret: bytes, names: Sequence[bytes], tokens: Sequence[int]) -> list[Any]:
        """One request's values, with None for each miss. `tokens` is what each hit would save."""
        values = await self._look_up(secret, names)
        saved = [each for each, value in zip(tokens, values, strict=True) if value is not None]
        self._recorder.looked_up(len(saved), len(names) - len(saved), sum(saved))
        return values

    async def _look_up(self, secret: bytes, names: Sequence[bytes]) -> list[Any]:
        packed = [entry[1] if (entry := self._entries.get(name)) else None for name in names]
        now_s = time.time()
        values = [self._unpack(each, now_s) for each in packed]
        missing = [at for at, value in enumerate(values) if value is None][:_MAX_SHARED_NAMES]
        if not missing or not self._redis:
            return values
        try:
            found = await self._redis.ask(("HMGET", self._keys[0], *(names[at] for at in missing)))
        except LinkError:
            return values
        for at, encrypted in zip(missing, found if isinstance(found, list) else (), strict=False):
            decrypted = encrypted and decrypt(secret, encrypted, names[at])
            if encrypted and decrypted is None:
                self._redis.drop("cache")
            values[at] = self._unpack(decrypted, now_s)
        return values

    def put(self, secret: bytes, names: Sequence[bytes], values: Sequence[Any]) -> None:
        shared: list[bytes] = []
        now_s, shared_bytes = time.time(), 0
        for name, value in zip(names, values, strict=True):
            packed = _encode((now_s + self._ttl_s, value))
            if len(packed) > self._max_bytes // 4:
                continue
            self._forget(name)
            self._entries[name] = now_s + self._ttl_s, packed
            self.held_bytes += len(packed) + _OVERHEAD_BYTES
            shared_bytes += len(packed)
            if self._redis and shared_bytes <= _MAX_SHARED_BYTES:
                shared += (name, encrypt(secret, packed, name))
        self.evict(now_s)
        if self._redis and shared:
            bounds = max(1, round(self._ttl_s * 1000)), self._max_bytes
            self._redis.tell(("EVALSHA", CACHE_PUT.sha, 2, *self._keys, *bounds, *shared))

    def evict(self, now_s: float) -> None:
        while self._entries:
            name, (expires_s, _) = next(iter(self._entries.items()))
            if expires_s > now_s and self.held_bytes <= self._max_bytes:
                return
            self._forget(name)

    def _forget(self, name: bytes) -> None:
        if entry := self._entries.pop(name, None):
            self.held_bytes -= len(entry[1]) + _OVERHEAD_BYTES

    @staticmethod
    def _unpack(packed: bytes | None, now_s: float) -> Any:
        if not packed:
            return None
        expires_s, value = _decode(packed)
        return value if expires_s > now_s else None
