"""The size bound. New work must fit under it. Results are always kept, but may pause batches."""

from typing import NamedTuple

from gateway.jobs.store.transaction import Full, Transaction

# What a file, a batch or a request counts for besides its content, which bounds their number.
ROW_BYTES = 1024

_ADVICE = "of BATCHGATE_JOB_STORE_MB. Delete files that are no longer needed."
PAUSED = f"This batch is paused, because results have taken all {_ADVICE}"
# A tenant that keeps to its half may go on until the store holds this many times its bound.
_OVERRUN = 2


class _Held(NamedTuple):
    own: int
    total: int
    # It counts no tenant for more than its half, so that one's results cannot lock the others out.
    within_shares: int


def held_bytes(tx: Transaction) -> int:
    return tx.number("SELECT SUM(held_bytes) FROM tenants")


def require_room(tx: Transaction, tenant: str, size: int) -> None:
    """Raises Full."""
    held = _held(tx, tenant)
    if held.own + size > tx.max_bytes // 2:
        raise Full(f"This tenant would hold more than half {_ADVICE}")
    if held.within_shares + size > tx.max_bytes or held.total > _OVERRUN * tx.max_bytes:
        raise Full(f"The job store would hold more than all {_ADVICE}")


def is_overrun(tx: Transaction, tenant: str) -> bool:
    """Whether this tenant's batches must wait. A result's size is unknown until it is paid for."""
    held = _held(tx, tenant)
    return held.total > tx.max_bytes * (1 if held.own > tx.max_bytes // 2 else _OVERRUN)


def _held(tx: Transaction, tenant: str) -> _Held:
    share = tx.max_bytes // 2
    sums = tx.row(
        "SELECT SUM(CASE WHEN name = ? THEN held_bytes END), SUM(held_bytes), "
        "SUM(CASE WHEN held_bytes > ? THEN ? ELSE held_bytes END) FROM tenants",
        *(tenant, share, share),
    )
    return _Held(*(int(each or 0) for each in sums))


def charge(tx: Transaction, tenant: str, size: int) -> None:
    """Negative to free some."""
    held = tx.number(
        "INSERT INTO tenants (name, held_bytes) VALUES (?, ?) ON CONFLICT (name) "
        "DO UPDATE SET held_bytes = tenants.held_bytes + excluded.held_bytes RETURNING held_bytes",
        *(tenant, size),
    )
    if not held:
        tx.run("DELETE FROM tenants WHERE name = ?", tenant)
