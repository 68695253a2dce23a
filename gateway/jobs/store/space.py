"""The size bound. New work must fit under it, but the results of accepted work are always kept."""

from gateway.jobs.store.transaction import Full, Transaction

# What a file, a batch or a request counts for besides its content, which bounds their number.
ROW_BYTES = 1024

_ADVICE = "of BATCHGATE_JOB_STORE_MB. Delete files that are no longer needed."


def held_bytes(tx: Transaction) -> int:
    return tx.number("SELECT SUM(held_bytes) FROM tenants")


def require_room(tx: Transaction, tenant: str, size: int) -> None:
    """Raises Full."""
    own = tx.number("SELECT SUM(held_bytes) FROM tenants WHERE name = ?", tenant)
    if own + size > tx.max_bytes // 2:
        raise Full(f"This tenant would hold more than half {_ADVICE}")
    if held_bytes(tx) + size > tx.max_bytes:
        raise Full(f"The job store would hold more than all {_ADVICE}")


def charge(tx: Transaction, tenant: str, size: int) -> None:
    """Negative to free some."""
    held = tx.number(
        "INSERT INTO tenants (name, held_bytes) VALUES (?, ?) ON CONFLICT (name) "
        "DO UPDATE SET held_bytes = tenants.held_bytes + excluded.held_bytes RETURNING held_bytes",
        *(tenant, size),
    )
    if not held:
        tx.run("DELETE FROM tenants WHERE name = ?", tenant)
