"""Bounds for tables whose keys come from callers: on their entries, their bytes and their age."""

import time
from collections import OrderedDict
from typing import Any, NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MAX_ENTRIES = 2048
# For all tables together.
MAX_REMEMBERED_BYTES = 8 * 2**20
TTL_MS = 60_000
_ENTRY_BYTES = 2048


class _Entry(NamedTuple):
    table: dict[Any, Any]
    size: int
    expires_ms: float


class _Expiring:
    def __init__(self) -> None:
        # By their table's id and their key, the oldest first.
        self.entries: OrderedDict[tuple[int, Any], _Entry] = OrderedDict()
        self.size = 0

    def forget(self, name: tuple[int, Any]) -> None:
        if entry := self.entries.pop(name, None):
            self.size -= entry.size
            entry.table.pop(name[1], None)


_expiring = _Expiring()


def remember(
    table: dict[K, V], key: K, value: V, *, size: int | None = None, ttl_ms: float = TTL_MS
) -> None:
    """Add an entry, first evicting the oldest quarter if the table is full.

    An entry that holds anything a caller or an upstream sent must give that `size`, in bytes. It
    then expires, and is evicted sooner if all such entries together are too large.
    """
    if len(table) >= _MAX_ENTRIES:
        for old in list(table)[: _MAX_ENTRIES // 4]:
            del table[old]
            _expiring.forget((id(table), old))
    if size is not None:
        name, size = (id(table), key), size + _ENTRY_BYTES
        _expiring.forget(name)
        while _expiring.entries and _expiring.size + size > MAX_REMEMBERED_BYTES:
            _expiring.forget(next(iter(_expiring.entries)))
        _expiring.entries[name] = _Entry(table, size, 1000 * time.monotonic() + ttl_ms)
        _expiring.size += size
    table[key] = value


def forget_expired(now_ms: float) -> None:
    for name in [name for name, entry in _expiring.entries.items() if entry.expires_ms <= now_ms]:
        _expiring.forget(name)
