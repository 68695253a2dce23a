"""What the store holds just now, for the metrics and /stats."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.jobs.records import Batch
from gateway.jobs.store import batches, provider_batches, space
from gateway.jobs.store.transaction import Transaction

_OPEN_SHOWN, _ENDED_SHOWN = 50, 10


class Overview(NamedTuple):
    now: float = 0
    held_bytes: int = 0
    # Lines with no result, and those of them that are deferred requests.
    lines_waiting: int = 0
    requests_waiting: int = 0
    open_batches: int = 0
    # The oldest that are open, and the latest that have ended.
    batches: Sequence[Batch] = ()
    provider_batches: Mapping[str, int] = {}


def overview(tx: Transaction) -> Overview:
    waiting = f"SELECT SUM(total - completed - failed) FROM jobs WHERE {batches.OPEN}"
    shown = [
        *tx.run(f"{batches.SELECT} WHERE {batches.OPEN} ORDER BY id LIMIT ?", _OPEN_SHOWN),
        *tx.run(
            f"{batches.SELECT} WHERE ended_at > 0 ORDER BY ended_at DESC LIMIT ?", _ENDED_SHOWN
        ),
    ]
    return Overview(
        tx.now,
        space.held_bytes(tx),
        tx.number(waiting),
        tx.number(f"{waiting} AND template_key IS NOT NULL"),
        tx.number(f"SELECT COUNT(*) FROM jobs WHERE {batches.OPEN} AND template_key IS NULL"),
        [Batch(*row) for row in shown],
        provider_batches.count_by_stage(tx),
    )
