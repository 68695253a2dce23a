"""Ending lines. One transaction removes a line and stores its result, so it has exactly one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gateway.batching.usage import Usage
from gateway.jobs import results
from gateway.jobs.records import Ended, Outcome, Status
from gateway.jobs.store import batches, files, lines, requests
from gateway.jobs.store.transaction import Transaction, leading

# A batch that is being wound up waits this long for a provider to give up what it has finished.
WIND_UP_S = 1800
_GROUP_LINES, _GROUP_BYTES = 1000, 2**24


class Finished(NamedTuple):
    counts: Counter[Ended]
    # By tenant.
    usages: dict[str, list[Usage]]


def finish(tx: Transaction, outcomes: Sequence[Outcome]) -> Finished:
    """It ignores an outcome whose line already has one, so it may be repeated."""
    by_line, finished = {each.line_id: each for each in outcomes}, Finished(Counter(), {})
    by_job = defaultdict[int, list[lines.Removed]](list)
    for line in lines.remove(tx, by_line):
        by_job[line.job_id].append(line)
    for job_id, removed in by_job.items():
        own = [by_line[line.id] for line in removed]
        completed = sum(results.is_success(each.status) for each in own)
        tenant, template_key = _count(tx, job_id, completed, len(own) - completed)
        usages = [each.usage for each in own if each.usage]
        if template_key:
            requests.store_answers(tx, tenant, own)
        else:
            _write_results(tx, job_id, removed, own, usages)
        finished.usages.setdefault(tenant, []).extend(usages)
        kinds = Counter((each.via, results.is_success(each.status)) for each in own)
        for (via, is_good), count in kinds.items():
            result = Status.COMPLETED if is_good else Status.FAILED
            finished.counts[Ended(tenant, via, result)] += count
    return finished


def _count(tx: Transaction, job_id: int, completed: int, failed: int) -> tuple[str, str | None]:
    tenant, template_key = tx.row(
        "UPDATE jobs SET completed = completed + ?, failed = failed + ? WHERE id = ? "
        "RETURNING tenant, template_key",
        *(completed, failed, job_id),
    )
    return tenant, template_key


def _name(public_id: str, line_id: int) -> bytes:
    return f"{public_id[-16:]}{line_id:x}".encode()


def _write_results(
    tx: Transaction,
    job_id: int,
    removed: Sequence[lines.Removed],
    outcomes: Sequence[Outcome],
    usages: Sequence[Usage],
) -> None:
    reported = [each for each in usages if not each.estimated]
    public_id, output_id, error_id = tx.row(
        "UPDATE batches SET input_tokens = input_tokens + ?, cached_tokens = cached_tokens + ?, "
        "output_tokens = output_tokens + ?, reasoning_tokens = reasoning_tokens + ? "
        "WHERE job_id = ? RETURNING public_id, output_file_id, error_file_id",
        sum(each.input_tokens for each in reported),
        sum(each.cached_tokens for each in reported),
        sum(each.output_tokens for each in reported),
        sum(map(results.reasoning_tokens, outcomes)),
        job_id,
    )
    written = defaultdict[int, list[bytes]](list)
    for line, outcome in zip(removed, outcomes, strict=True):
        text = results.answered_line(_name(public_id, line.id), line.custom_id, outcome)
        written[output_id if results.is_success(outcome.status) else error_id].append(text)
    for file_id, texts in written.items():
        files.append(tx, file_id, b"".join(texts))
    batches.end_if_done(tx, job_id)


def wind_up(tx: Transaction) -> Counter[Ended] | None:
    """Ends one group of the lines that a stopped batch will not run. None if there is no such."""
    stopped = tx.run(
        "SELECT id, tenant, ending, ending_at, public_id, error_file_id, started_at FROM jobs "
        "JOIN batches ON job_id = jobs.id WHERE status = 'in_progress' AND ending IS NOT NULL"
    )
    for job_id, tenant, ending, ending_at, public_id, error_id, started_at in stopped:
        # Lines that are at a provider, or with a worker, may yet bring a result.
        is_idle = "AND provider_batch_id IN (0, -1) AND worker_id = 0"
        if started_at is None or tx.now > ending_at + WIND_UP_S:
            is_idle = ""
        sql = f"SELECT id, bytes FROM lines WHERE job_id = ? {is_idle} LIMIT ?"
        removed = lines.remove(tx, leading(tx.run(sql, job_id, _GROUP_LINES), _GROUP_BYTES))
        result, counts = Status(ending), Counter[Ended]()
        # A file that failed validation has no results.
        if removed and started_at is not None:
            texts = [
                results.unanswered_line(_name(public_id, line.id), line.custom_id, result)
                for line in removed
            ]
            files.append(tx, error_id, b"".join(texts))
            _count(tx, job_id, 0, len(removed))
            counts.update(Ended(tenant, line.via, result) for line in removed)
        batches.end_if_done(tx, job_id)
        if removed:
            return counts
    return None
