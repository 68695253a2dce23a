"""Deferred requests: who waits for each, who may take an abandoned one's place, and its answer."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.jobs.records import DAY_S, Answer, NewRequest, Outcome, Status, Template
from gateway.jobs.store import lines, space
from gateway.jobs.store.gathering import key_of
from gateway.jobs.store.transaction import Full, Transaction, Unavailable, listed

# OpenAI takes up to 10 minutes to cancel a batch. The share applies to a short deadline.
_CANCEL_S, _CANCEL_SHARE = 900, 0.1


class Timing(NamedTuple):
    wait_s: float
    deadline_s: float


class InDoubt(NamedTuple):
    """An equal request waits on another replica, which may be dead. Add it again shortly."""

    since: float


class Departure(NamedTuple):
    caller: str
    # False: its work, or its answer, is left for an equal request.
    is_answered: bool


Arrival = InDoubt | Full | Unavailable | None


def apply(
    tx: Transaction, worker_id: int, timing: Timing, events: Sequence[NewRequest | Departure]
) -> list[Arrival]:
    """In order, so that a caller's retry finds what it has just left. Each may be repeated."""
    results: list[Arrival] = []
    for event in events:
        if isinstance(event, Departure):
            _depart(tx, event)
            results.append(None)
        else:
            results.append(_arrive(tx, worker_id, timing, event))
    return results


def _arrive(tx: Transaction, worker_id: int, timing: Timing, new: NewRequest) -> Arrival:
    if tx.row("SELECT 1 FROM requests WHERE caller = ?", new.caller):
        return None
    equal = "FROM requests LEFT JOIN workers ON workers.id = worker_id WHERE fingerprint = ?"
    abandoned = tx.row(
        f"SELECT line_id {equal} AND workers.id IS NULL AND COALESCE(expires_at, ?) >= ? "
        # An error cost nothing, and its cause may have been put right since.
        "AND COALESCE((SELECT status FROM answers WHERE line_id = requests.line_id), 0) < 400 "
        "ORDER BY expires_at IS NULL, line_id LIMIT 1",
        *(new.fingerprint, tx.now, tx.now),
    )
    if abandoned:
        sql = "UPDATE requests SET caller = ?, worker_id = ? WHERE line_id = ?"
        tx.run(sql, new.caller, worker_id, abandoned[0])
        return None
    # A worker that has renewed its lease since this request came is alive, and so is its caller.
    since = new.doubted_at or tx.now
    sql = f"SELECT 1 {equal} AND worker_id != ? AND renewed_at <= ? LIMIT 1"
    if tx.row(sql, new.fingerprint, worker_id, since):
        return InDoubt(since)
    tenant, size = new.template.tenant, space.ROW_BYTES + len(new.line.body)
    try:
        space.require_room(tx, tenant, size)
    except Full as full:
        return full
    tx.insert(
        "requests",
        line_id=lines.add(tx, _job_for(tx, new.template, new.model), [new.line], timing.wait_s),
        fingerprint=new.fingerprint,
        tenant=tenant,
        caller=new.caller,
        worker_id=worker_id,
        held_bytes=size,
        created_at=tx.now,
        deadline_at=tx.now + timing.deadline_s if new.line.placement else None,
    )
    space.charge(tx, tenant, size)
    return None


def _job_for(tx: Transaction, template: Template, model: str) -> int:
    key, status = key_of((*template, model)), Status.IN_PROGRESS.value
    if job_id := tx.number("SELECT MAX(id) FROM jobs WHERE template_key = ?", key):
        return job_id
    job_id = tx.new_id()
    tx.insert("jobs", id=job_id, template_key=key, status=status, **template._asdict())
    return job_id


def _depart(tx: Transaction, departure: Departure) -> None:
    caller = departure.caller
    if departure.is_answered:
        _delete(tx, tx.column("SELECT line_id FROM requests WHERE caller = ?", caller))
    else:
        tx.run("UPDATE requests SET caller = NULL, worker_id = 0 WHERE caller = ?", caller)


def _delete(tx: Transaction, line_ids: Sequence[int]) -> None:
    among = listed(line_ids)
    tx.run(f"DELETE FROM answers WHERE line_id IN {among}")
    sql = f"DELETE FROM requests WHERE line_id IN {among} RETURNING tenant, held_bytes"
    for tenant, held_bytes in tx.run(sql):
        space.charge(tx, tenant, -held_bytes)


def store_answers(tx: Transaction, tenant: str, outcomes: Sequence[Outcome]) -> None:
    among = listed(each.line_id for each in outcomes)
    before = tx.number(f"SELECT SUM(held_bytes) FROM requests WHERE line_id IN {among}")
    sizes = [(space.ROW_BYTES + len(each.body), each.line_id) for each in outcomes]
    tx.run_many(
        "UPDATE requests SET expires_at = ?, deadline_at = NULL, held_bytes = ? WHERE line_id = ?",
        [(tx.now + DAY_S, *sized) for sized in sizes],
    )
    tx.insert_many(
        "answers (line_id, status, content_type, request_id, body)",
        [(x.line_id, x.status, x.content_type, x.request_id, x.body) for x in outcomes],
    )
    space.charge(tx, tenant, sum(size for size, _ in sizes) - before)


def answered_callers(tx: Transaction, worker_id: int) -> dict[str, int]:
    """With about the size of each one's answer."""
    sql = "SELECT caller, held_bytes FROM requests WHERE worker_id = ? AND expires_at > 0"
    return dict(tx.run(sql, worker_id))


def callers(tx: Transaction, worker_id: int) -> set[str]:
    return set(tx.column("SELECT caller FROM requests WHERE worker_id = ?", worker_id))


def answer_for(tx: Transaction, caller: str) -> Answer | None:
    row = tx.row(
        "SELECT status, content_type, request_id, body FROM requests "
        "JOIN answers ON answers.line_id = requests.line_id WHERE caller = ?",
        caller,
    )
    return Answer(*row) if row else None


def batches_near_deadline(tx: Transaction) -> set[int]:
    """The provider batches to cancel now, so that what they have finished is not sent again."""
    sql = (
        "SELECT DISTINCT provider_batch_id FROM requests JOIN lines ON lines.id = line_id "
        "WHERE deadline_at <= ? AND deadline_at - ? * (deadline_at - created_at) <= ?"
    )
    return set(tx.column(sql, tx.now + _CANCEL_S, _CANCEL_SHARE, tx.now))


def apply_deadlines(tx: Transaction) -> bool:
    """Moves overdue requests to the queue. False if there were none."""
    if near := batches_near_deadline(tx):
        # One that has stalled is being cancelled already, or cannot be reached.
        sql = "UPDATE provider_batches SET due_at = ? WHERE stage = 'running' AND stalls = 0"
        tx.run(f"{sql} AND id IN {listed(near)}", tx.now)
    due = tx.column("SELECT line_id FROM requests WHERE deadline_at <= ? LIMIT 1000", tx.now)
    if not due:
        return False
    among = listed(due)
    tx.run(f"UPDATE requests SET deadline_at = NULL WHERE line_id IN {among}")
    left = set(tx.column(f"SELECT provider_batch_id FROM lines WHERE id IN {among}"))
    tx.run(f"UPDATE lines SET provider_batch_id = 0 WHERE id IN {among}")
    # One that nobody needs any more is cancelled at its next step.
    sql = f"UPDATE provider_batches SET due_at = ? WHERE id IN {listed(left)} AND stage = 'running'"
    tx.run(sql, tx.now)
    return True


def forget_old(tx: Transaction) -> None:
    _delete(tx, tx.column("SELECT line_id FROM requests WHERE expires_at < ? LIMIT 1000", tx.now))
    tx.run("DELETE FROM jobs WHERE template_key IS NOT NULL AND total = completed + failed")
