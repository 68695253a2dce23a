"""Lines: adding them, claiming them for the queue, and removing them, always in groups."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gateway.jobs.records import Job, Line, NewLine, Template, Via
from gateway.jobs.store.gathering import Gathering
from gateway.jobs.store.transaction import Transaction, leading, listed

# A replica runs this many of a tenant's batches at once, and as many kinds of deferred request.
_JOBS_PER_TENANT = 8
_MAX_JOBS = 64
_UNCLAIMED = "provider_batch_id = 0 AND worker_id = 0"


class Removed(NamedTuple):
    id: int
    job_id: int
    custom_id: bytes
    via: Via


def add(tx: Transaction, job_id: int, lines: Sequence[NewLine], wait_s: float = 0) -> int:
    """Returns the first one's id. A provider batch that they open gathers for `wait_s`."""
    first, gathering = tx.new_id(len(lines)), Gathering(tx, wait_s)
    rows = []
    for line_id, line in enumerate(lines, first):
        batch_id = gathering.place(line.placement) if line.placement else 0
        rows.append((line_id, job_id, batch_id, line.sort_key, len(line.body), line.custom_id))
    gathering.save()
    tx.insert_many("lines (id, job_id, provider_batch_id, sort_key, bytes, custom_id)", rows)
    tx.insert_many("bodies (line_id, body)", list(enumerate((x.body for x in lines), first)))
    tx.run("UPDATE jobs SET total = total + ? WHERE id = ?", len(lines), job_id)
    return first


def jobs_to_run(tx: Transaction) -> list[Job]:
    """Those with lines for the queue that nobody has claimed. Each tenant's oldest come first."""
    rows = tx.run(
        "SELECT id, tenant, path, headers, mode, is_batch FROM ("
        "  SELECT id, tenant, path, headers, mode, template_key IS NULL AS is_batch, "
        "  ROW_NUMBER() OVER (PARTITION BY tenant, template_key IS NULL ORDER BY id) AS place "
        "  FROM jobs WHERE status = 'in_progress' AND ending IS NULL "
        f" AND (SELECT 1 FROM lines WHERE job_id = jobs.id AND {_UNCLAIMED} LIMIT 1) = 1"
        ") AS waiting WHERE place <= ? ORDER BY place, id LIMIT ?",
        *(_JOBS_PER_TENANT, _MAX_JOBS),
    )
    return [Job(job_id, Template(*rest), bool(is_batch)) for job_id, *rest, is_batch in rows]


def stopped_among(tx: Transaction, job_ids: Collection[int]) -> set[int]:
    sql = f"SELECT id FROM jobs WHERE id IN {listed(job_ids)} AND ending IS NULL"
    return set(job_ids).difference(tx.column(sql))


def claim(
    tx: Transaction, worker_id: int, job_id: int, count: int, max_bytes: int, max_first_bytes: int
) -> list[Line] | None:
    """None if the job has no more to give. The first line alone may be over `max_bytes`."""
    sized = tx.run(
        f"SELECT id, bytes FROM lines WHERE job_id = ? AND {_UNCLAIMED} "
        "ORDER BY sort_key, id LIMIT ?",
        *(job_id, count),
    )
    if not sized or stopped_among(tx, [job_id]):
        return None
    ids = leading(sized, max_bytes) if sized[0][1] <= max_first_bytes else []
    tx.run(f"UPDATE lines SET worker_id = ? WHERE id IN {listed(ids)}", worker_id)
    return with_bodies(tx, ids)


def with_bodies(tx: Transaction, ids: Sequence[int]) -> list[Line]:
    bodies = dict(tx.run(f"SELECT line_id, body FROM bodies WHERE line_id IN {listed(ids)}"))
    return [Line(each, bodies[each]) for each in ids]


def release(tx: Transaction, worker_id: int, kept: Collection[int] = ()) -> None:
    """Gives back all of a worker's lines but these."""
    tx.run(
        "UPDATE lines SET worker_id = 0 "
        f"WHERE worker_id > 0 AND worker_id = ? AND id NOT IN {listed(kept)}",
        worker_id,
    )


def remove(tx: Transaction, ids: Collection[int]) -> list[Removed]:
    """Only one transaction can remove a line, which is what gives each exactly one result."""
    among = listed(ids)
    tx.run(f"DELETE FROM bodies WHERE line_id IN {among}")
    rows = tx.run(
        f"DELETE FROM lines WHERE id IN {among} RETURNING id, job_id, custom_id, provider_batch_id"
    )
    return [
        Removed(line_id, job_id, custom_id, Via.PROVIDER if batch_id else Via.QUEUE)
        for line_id, job_id, custom_id, batch_id in sorted(rows)
    ]
