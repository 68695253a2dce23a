"""Provider batches. A worker claims one for a single step, and only that worker may change it."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gateway.jobs.records import DAY_S, RETENTION_S, Line, ProviderBatch, Stage
from gateway.jobs.store import lines, requests
from gateway.jobs.store.transaction import Transaction, Unavailable, leading, listed

_FIELDS = ProviderBatch.__struct_fields__
_CHANGING = _FIELDS[_FIELDS.index("stage") :]
# The first condition selects the partial index.
_ITS_LINES = "provider_batch_id > 0 AND provider_batch_id = ?"
_PAGE_LINES, _PAGE_BYTES = 1000, 2**19
# Longer than a provider keeps a batch's results.
_REMOTE_ID_S = RETENTION_S + 7 * DAY_S


class Retry(NamedTuple):
    delay_s: float
    parts: int = 1
    is_bisection: bool = False


class Due(NamedTuple):
    batch: ProviderBatch
    now: float
    # Somebody still waits for one of its lines, and has the time to.
    is_needed: bool


def claim_due(tx: Transaction, worker_id: int, busy: Collection[int], count: int) -> list[Due]:
    """A worker also gets back those that it holds and is not `busy` with."""
    rows = tx.run(
        f"SELECT ending, {', '.join(f'p.{name}' for name in _FIELDS)} FROM provider_batches AS p "
        "LEFT JOIN jobs ON jobs.id = job_id WHERE due_at <= ? AND p.worker_id IN (0, ?) "
        f"AND p.id NOT IN {listed(busy)} AND COALESCE(status, '') != 'validating' "
        "ORDER BY due_at LIMIT ?",
        *(tx.now, worker_id, count),
    )
    claimed, too_late = [], requests.batches_near_deadline(tx) if rows else set()
    for ending, *values in rows:
        batch = ProviderBatch(*values)
        if batch.stage == Stage.GATHERING:
            batch.stage = Stage.READY
        sql = "UPDATE provider_batches SET worker_id = ?, stage = ? WHERE id = ?"
        tx.run(sql, worker_id, str(batch.stage), batch.id)
        has_lines = tx.row(f"SELECT 1 FROM lines WHERE {_ITS_LINES} LIMIT 1", batch.id)
        is_late = batch.stage == Stage.RUNNING and batch.id in too_late
        claimed.append(Due(batch, tx.now, bool(has_lines) and not (ending or is_late)))
    return claimed


def save(tx: Transaction, worker_id: int, batch: ProviderBatch) -> None:
    """Raises Unavailable if the worker has lost it, which ends that worker's step."""
    values = [getattr(batch, name) for name in _CHANGING]
    if not tx.row(
        f"UPDATE provider_batches SET {', '.join(f'{name} = ?' for name in _CHANGING)} "
        "WHERE id = ? AND worker_id = ? RETURNING id",
        *(str(batch.stage), *values[1:], batch.id, worker_id),
    ):
        raise Unavailable("a lease ran out")
    remote_ids = (batch.remote_file, batch.remote_id, *batch.remote_results.split())
    tx.run_many(
        "INSERT INTO remote_ids (id, expires_at) VALUES (?, ?) ON CONFLICT (id) DO NOTHING",
        [(each, tx.now + _REMOTE_ID_S) for each in remote_ids if each],
    )


def put_back(tx: Transaction, worker_id: int, batch: ProviderBatch, delay_s: float) -> None:
    save(tx, worker_id, batch)
    sql = "UPDATE provider_batches SET worker_id = 0, due_at = ? WHERE id = ?"
    tx.run(sql, tx.now + delay_s, batch.id)


def hand_to_queue(tx: Transaction, worker_id: int, batch: ProviderBatch) -> int:
    """Its lines that have no result go to the queue, unless their job is ending. Says how many."""
    save(tx, worker_id, batch)
    sql = "SELECT 1 FROM provider_batches AS p JOIN jobs ON jobs.id = job_id WHERE p.id = ?"
    new_id = -1 if tx.row(f"{sql} AND ending IS NOT NULL", batch.id) else 0
    count, _ = held(tx, batch.id)
    tx.run(f"UPDATE lines SET provider_batch_id = ? WHERE {_ITS_LINES}", new_id, batch.id)
    return 0 if new_id else count


def hand_to_new(tx: Transaction, worker_id: int, batch: ProviderBatch, retry: Retry) -> None:
    """Its lines go to new batches, which are submitted after a delay."""
    save(tx, worker_id, batch)
    ids = tx.column(f"SELECT id FROM lines WHERE {_ITS_LINES} ORDER BY id", batch.id)
    size = max(1, -(-len(ids) // retry.parts))
    copied = "destination_key, upstream, api, endpoint, model, headers, job_id, tenant"
    counts = batch.failures + (not retry.is_bisection), batch.bisections + retry.is_bisection
    for part in (ids[at : at + size] for at in range(0, len(ids), size)):
        new_id = tx.new_id()
        tx.run(
            f"INSERT INTO provider_batches (id, stage, due_at, failures, bisections, lines, "
            f"{copied}) SELECT ?, 'ready', ?, ?, ?, ?, {copied} FROM provider_batches WHERE id = ?",
            *(new_id, tx.now + retry.delay_s, *counts, len(part), batch.id),
        )
        sql = f"UPDATE lines SET provider_batch_id = ? WHERE {_ITS_LINES} AND id BETWEEN ? AND ?"
        tx.run(sql, new_id, batch.id, part[0], part[-1])


def delete(tx: Transaction, worker_id: int, batch: ProviderBatch) -> None:
    """One that was submitted stays for as long as it counts against its tenant's quota."""
    hand_to_queue(tx, worker_id, batch)
    until = tx.row("SELECT quota_until FROM provider_batches WHERE id = ?", batch.id)[0]
    if batch.token and until > tx.now:
        put_back(tx, worker_id, batch, until - tx.now)
    else:
        tx.run("DELETE FROM provider_batches WHERE id = ?", batch.id)


def next_page(tx: Transaction, batch_id: int, after_id: int) -> tuple[list[int], int]:
    """The ids of its next lines, and their bytes."""
    sql = f"SELECT id, bytes FROM lines WHERE {_ITS_LINES} AND id > ? ORDER BY id LIMIT ?"
    sized = tx.run(sql, batch_id, after_id, _PAGE_LINES)
    ids = leading(sized, _PAGE_BYTES)
    return ids, sum(size for _, size in sized[: len(ids)])


def lines_among(tx: Transaction, ids: Collection[int]) -> list[Line]:
    sql = f"SELECT id FROM lines WHERE id IN {listed(ids)} ORDER BY id"
    return lines.with_bodies(tx, tx.column(sql))


def held(tx: Transaction, batch_id: int) -> tuple[int, int]:
    """The number of its lines, and their bytes."""
    count, size = tx.row(f"SELECT COUNT(*), SUM(bytes) FROM lines WHERE {_ITS_LINES}", batch_id)
    return count, int(size or 0)


def known_among(tx: Transaction, remote_ids: Collection[str]) -> set[str]:
    """Those that are the provider's names for the gateway's own work."""
    sql = "SELECT 1 FROM remote_ids WHERE id = ?"
    return {each for each in remote_ids if each.isprintable() and tx.row(sql, each)}


def is_any_in_doubt(tx: Transaction, api: str) -> bool:
    """Whether one may exist at such a provider under an id that is not known."""
    sql = "SELECT 1 FROM provider_batches WHERE stage = 'creating' AND api = ? LIMIT 1"
    return bool(tx.row(sql, api))


def count_by_stage(tx: Transaction) -> Counter[str]:
    return Counter(dict(tx.run("SELECT stage, COUNT(*) FROM provider_batches GROUP BY stage")))


def forget_old(tx: Transaction) -> None:
    tx.run("DELETE FROM remote_ids WHERE expires_at <= ?", tx.now)
