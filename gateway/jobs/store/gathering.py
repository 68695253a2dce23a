"""Dealing new lines out to provider batches, within their limits and the tenant's quota."""

import hashlib
from dataclasses import dataclass

import msgspec

from gateway.jobs.records import Destination, Placement, Stage
from gateway.jobs.store.transaction import Transaction

# A batch may hold this much of its tenant's quota, which is a rate for each minute.
_QUOTA_WINDOW_S = 60


def key_of(values: tuple[object, ...]) -> str:
    return hashlib.blake2b(msgspec.json.encode(values), digest_size=16).hexdigest()


@dataclass(slots=True)
class _Open:
    id: int
    due_at: float
    quota_until: float = 0
    lines: int = 0
    bytes: int = 0
    items: int = 0

    def takes(self, line: Placement, allowed_at: float) -> bool:
        capacity = line.capacity
        return (
            self.lines < capacity.lines
            and self.bytes + line.bytes <= capacity.bytes
            and self.items + line.items <= capacity.items
            and allowed_at < self.due_at + _QUOTA_WINDOW_S
        )


class Gathering:
    """For one transaction. Call `save` at its end."""

    def __init__(self, tx: Transaction, wait_s: float) -> None:
        self._tx, self._wait_s = tx, wait_s
        self._open: dict[Destination, _Open] = {}
        self._quota_until: dict[str, float] = {}

    def place(self, line: Placement) -> int:
        """Returns the id of its provider batch."""
        destination = line.destination
        allowed_at = self._spend(destination.tenant, line.quota_s) if line.quota_s else 0
        batch = self._open.get(destination) or self._find(destination)
        if batch and not batch.takes(line, allowed_at):
            self._save(batch, Stage.READY)
            batch = None
        batch = self._open[destination] = batch or self._create(destination, allowed_at)
        batch.lines += 1
        batch.bytes += line.bytes
        batch.items += line.items
        batch.quota_until = max(batch.quota_until, allowed_at + line.quota_s)
        return batch.id

    def save(self) -> None:
        for batch in self._open.values():
            self._save(batch, Stage.GATHERING)

    def _spend(self, tenant: str, quota_s: float) -> float:
        """GCRA, with its timestamp kept in the tenant's batches. Returns when the line may go."""
        if tenant not in self._quota_until:
            sql = "SELECT MAX(quota_until) FROM provider_batches WHERE tenant = ?"
            self._quota_until[tenant] = max(self._tx.now, self._tx.row(sql, tenant)[0] or 0)
        allowed_at = self._quota_until[tenant]
        self._quota_until[tenant] += quota_s
        return allowed_at

    def _find(self, destination: Destination) -> _Open | None:
        row = self._tx.row(
            "SELECT id, due_at, quota_until, lines, bytes, items FROM provider_batches "
            "WHERE destination_key = ? AND stage = 'gathering'",
            key_of(destination),
        )
        return _Open(*row) if row else None

    def _create(self, destination: Destination, allowed_at: float) -> _Open:
        tx = self._tx
        batch = _Open(tx.new_id(), max(tx.now + self._wait_s, allowed_at))
        tx.insert(
            "provider_batches",
            id=batch.id,
            destination_key=key_of(destination),
            stage=Stage.GATHERING.value,
            due_at=batch.due_at,
            **destination._asdict(),
        )
        return batch

    def _save(self, batch: _Open, stage: Stage) -> None:
        self._tx.run(
            "UPDATE provider_batches SET stage = ?, quota_until = ?, lines = ?, bytes = ?, "
            "items = ? WHERE id = ?",
            *(stage.value, batch.quota_until, batch.lines, batch.bytes, batch.items, batch.id),
        )
