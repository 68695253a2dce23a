"""A batch's life: created, validated, in progress, perhaps wound up early, ended and forgotten."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gateway.errors import Code, GatewayError
from gateway.jobs.records import (
    RETENTION_S,
    Batch,
    Job,
    Line,
    NewLine,
    Order,
    Owner,
    Problem,
    Status,
    Template,
)
from gateway.jobs.store import files, lines, space
from gateway.jobs.store.transaction import Transaction

ID_PREFIX = "batch_bg"
_JOINED = "jobs JOIN batches ON job_id = jobs.id"
SELECT = f"SELECT {', '.join(Batch.__struct_fields__)} FROM {_JOINED}"
OPEN = "status IN ('validating', 'in_progress')"
_PAUSED = msgspec.json.encode([Problem(Code.store_full.name, space.PAUSED)]).decode()


class Validation(NamedTuple):
    job: Job
    endpoint: str
    file_id: int
    # The lines that an earlier attempt has added.
    added: int


def create(tx: Transaction, owner: Owner, template: Template, order: Order) -> Batch:
    """Its lines are a copy of its file. They count from now on, but need not fit."""
    source = files.find(tx, owner, order.input_file)
    if source.purpose != "batch":
        raise GatewayError(Code.invalid_body, "input_file_id must name a file of purpose batch.")
    space.require_room(tx, owner.tenant, 0)
    job_id, public_id = tx.new_id(), files.new_public_id(tx, ID_PREFIX)
    tx.insert("jobs", id=job_id, status=Status.VALIDATING.value, **template._asdict())
    tx.insert(
        "batches",
        job_id=job_id,
        public_id=public_id,
        owner=owner.digest,
        endpoint=order.endpoint,
        completion_window=order.completion_window,
        metadata=order.metadata,
        input_file_id=source.id,
        input_file=source.public_id,
        output_file_id=files.create(tx, owner, "batch_output"),
        error_file_id=files.create(tx, owner, "batch_output"),
        output_ttl_s=order.output_ttl_s,
        held_bytes=space.ROW_BYTES + source.bytes,
        created_at=tx.now,
        expires_at=tx.now + order.window_s,
    )
    space.charge(tx, owner.tenant, space.ROW_BYTES + source.bytes)
    return find(tx, owner, public_id)


def find(tx: Transaction, owner: Owner, public_id: str) -> Batch:
    row = tx.row(f"{SELECT} WHERE owner = ? AND public_id = ?", owner.digest, public_id)
    if row is None:
        raise GatewayError(Code.not_found, "No such batch.")
    return Batch(*row)


def page_of(tx: Transaction, owner: Owner, page: files.Page) -> list[Batch]:
    rows = tx.run(f"{SELECT} WHERE owner = ? {page.sql}", owner.digest, *page.values)
    return [Batch(*row) for row in rows]


def claim_validation(tx: Transaction, worker_id: int) -> Validation | None:
    """The tenant with the fewest waiting goes first. A worker also gets back what it has left."""
    row = tx.row(
        "SELECT id, tenant, path, headers, mode, endpoint, input_file_id, total "
        f"FROM {_JOINED} WHERE status = 'validating' AND worker_id IN (0, ?) "
        "ORDER BY COUNT(*) OVER (PARTITION BY tenant), id LIMIT 1",
        worker_id,
    )
    if row is None:
        return None
    tx.run("UPDATE jobs SET worker_id = ? WHERE id = ?", worker_id, row[0])
    return Validation(Job(row[0], Template(*row[1:5]), True), *row[5:])


def add_lines(tx: Transaction, job_id: int, added: int, new: Sequence[NewLine]) -> bool:
    """False if the job does not have just `added` lines, because another worker took it over."""
    sql = "SELECT 1 FROM jobs WHERE id = ? AND status = 'validating' AND total = ?"
    if is_next := bool(tx.row(sql, job_id, added)):
        lines.add(tx, job_id, new)
    return is_next


def end_validation(tx: Transaction, job_id: int, problem: Problem | None) -> None:
    """Until now none of its lines could be claimed."""
    sql = "UPDATE jobs SET status = 'in_progress', worker_id = 0 WHERE id = ? AND status = ?"
    if not tx.row(f"{sql} RETURNING id", job_id, Status.VALIDATING.value):
        return
    if problem:
        tx.run("UPDATE jobs SET ending = NULL WHERE id = ?", job_id)
        stop(tx, job_id, Status.FAILED, problem)
    else:
        tx.run("UPDATE batches SET started_at = ? WHERE job_id = ?", tx.now, job_id)


def claim_lines(
    tx: Transaction, worker_id: int, job: Job, count: int, max_bytes: int, max_first_bytes: int
) -> list[Line] | None:
    """As `lines.claim`, but a batch gives none while the store is overrun, and says so."""
    sql = f"SELECT errors FROM {_JOINED} WHERE id = ? AND {OPEN} AND ending IS NULL"
    if row := job.is_batch and tx.row(sql, job.id):
        is_paused = space.is_overrun(tx, job.template.tenant)
        if row[0] != (errors := _PAUSED if is_paused else "[]"):
            tx.run("UPDATE batches SET errors = ? WHERE job_id = ?", errors, job.id)
        if is_paused:
            return None
    return lines.claim(tx, worker_id, job.id, count, max_bytes, max_first_bytes)


def cancel(tx: Transaction, owner: Owner, public_id: str) -> Batch:
    """A batch that has ended, or is about to, stays as it is."""
    stop(tx, find(tx, owner, public_id).job_id, Status.CANCELLED)
    return find(tx, owner, public_id)


def stop(tx: Transaction, job_id: int, ending: Status, problem: Problem | None = None) -> None:
    """No more of its lines are sent. It ends once those that are out have come back."""
    sql = f"UPDATE jobs SET ending = ?, ending_at = ? WHERE id = ? AND {OPEN} AND ending IS NULL"
    if not tx.row(f"{sql} RETURNING id", ending.value, tx.now, job_id):
        return
    if problem:
        errors = msgspec.json.encode([problem]).decode()
        tx.run("UPDATE batches SET errors = ? WHERE job_id = ?", errors, job_id)
    sql = "UPDATE provider_batches SET due_at = ? WHERE job_id = ? AND stage != 'cleaning'"
    tx.run(sql, tx.now, job_id)


def expire(tx: Transaction) -> None:
    sql = f"SELECT id FROM {_JOINED} WHERE {OPEN} AND ending IS NULL AND expires_at <= ? LIMIT 100"
    for job_id in tx.column(sql, tx.now):
        stop(tx, job_id, Status.EXPIRED)


def end_if_done(tx: Transaction, job_id: int) -> None:
    """The result files appear in the same transaction as the final status."""
    row = tx.row(
        "SELECT tenant, public_id, ending, output_file_id, error_file_id, output_ttl_s, "
        f"held_bytes, started_at FROM {_JOINED} WHERE id = ? AND status = 'in_progress'",
        job_id,
    )
    if row is None or tx.row("SELECT 1 FROM lines WHERE job_id = ? LIMIT 1", job_id):
        return
    tenant, public_id, ending, output_id, error_id, ttl_s, held_bytes, started_at = row
    output_file = _publish_unless_empty(tx, output_id, f"{public_id}_output.jsonl", ttl_s)
    error_file = _publish_unless_empty(tx, error_id, f"{public_id}_error.jsonl", ttl_s)
    sql = "UPDATE jobs SET status = ?, headers = '[]' WHERE id = ?"
    tx.run(sql, ending or Status.COMPLETED.value, job_id)
    if not ending:
        tx.run("UPDATE batches SET errors = '[]' WHERE job_id = ?", job_id)
    if started_at is None:
        tx.run("UPDATE jobs SET total = 0 WHERE id = ?", job_id)
    tx.run(
        "UPDATE batches SET output_file = ?, error_file = ?, ended_at = ?, held_bytes = ? "
        "WHERE job_id = ?",
        *(output_file, error_file, tx.now, space.ROW_BYTES, job_id),
    )
    space.charge(tx, tenant, space.ROW_BYTES - held_bytes)


def _publish_unless_empty(tx: Transaction, file_id: int, name: str, ttl_s: float) -> str | None:
    if tx.number("SELECT bytes FROM files WHERE id = ?", file_id):
        return files.publish(tx, file_id, name, ttl_s).public_id
    files.discard(tx, file_id)
    return None


def forget_old(tx: Transaction) -> None:
    sql = f"SELECT id, tenant, held_bytes FROM {_JOINED} WHERE ended_at <= ? LIMIT 100"
    for job_id, tenant, held_bytes in tx.run(sql, tx.now - RETENTION_S):
        tx.run("DELETE FROM batches WHERE job_id = ?", job_id)
        tx.run("DELETE FROM jobs WHERE id = ?", job_id)
        space.charge(tx, tenant, -held_bytes)
