"""A bound for tables whose keys come from callers."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MAX_ENTRIES = 2048


def remember(table: dict[K, V], key: K, value: V) -> None:
    """Add an entry, first evicting the oldest quarter if the table is full."""
    if len(table) >= _MAX_ENTRIES:
        for old in list(table)[: _MAX_ENTRIES // 4]:
            del table[old]
    table[key] = value
