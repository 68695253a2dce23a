"""Leases. A worker has one, which covers everything that it has claimed."""

from gateway.jobs.store import lines
from gateway.jobs.store.transaction import Transaction

LEASE_S = 15


def enrol(tx: Transaction, worker_id: int) -> None:
    """Gives it a lease if it has none, as after it was taken for dead."""
    sql = "INSERT INTO workers (id, renewed_at) VALUES (?, ?) ON CONFLICT (id) DO NOTHING"
    tx.run(sql, worker_id, tx.now)


def renew(tx: Transaction, worker_id: int) -> None:
    enrol(tx, worker_id)
    tx.run("UPDATE workers SET renewed_at = ? WHERE id = ?", tx.now, worker_id)


def retire(tx: Transaction, worker_id: int) -> None:
    """Its work is free for others, and its callers count as gone."""
    lines.release(tx, worker_id)
    tx.run("UPDATE jobs SET worker_id = 0 WHERE status = 'validating' AND worker_id = ?", worker_id)
    tx.run("UPDATE provider_batches SET worker_id = 0 WHERE worker_id = ?", worker_id)
    tx.run("DELETE FROM workers WHERE id = ?", worker_id)


def retire_dead(tx: Transaction) -> None:
    for worker_id in tx.column("SELECT id FROM workers WHERE renewed_at < ?", tx.now - LEASE_S):
        retire(tx, worker_id)
