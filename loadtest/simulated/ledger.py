"""The calls, items and tokens that the simulated upstream has received."""

from collections import Counter

from loadtest.simulated.answers import count_tokens
from loadtest.simulated.replies import Work

MAX_ITEMS = 2_000_000
MAX_LABELS = 100


class Ledger:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.faulted: set[str] = set()
        self._accepted: set[str] = set()
        self._labels: set[str] = set()

    def fail(self, work: Work, fault: str, track_items: bool) -> None:
        self.counts["calls"] += 1
        self.note_fault(work, fault, track_items)

    def note_fault(self, work: Work, fault: str, track_items: bool) -> None:
        self.counts[fault] += 1
        if track_items and len(self.faulted) < MAX_ITEMS:
            self.faulted.update(work.items)

    def accept(self, work: Work, track_items: bool) -> None:
        counts = self.counts
        counts["calls"] += 1
        counts["items"] += len(work.items)
        counts["prompt_tokens"] += work.prompt_tokens
        counts["cached_tokens"] += work.cached_tokens
        counts["output_tokens"] += work.output_tokens
        if work.shape:
            counts[f"largest:{work.shape}"] = max(counts[f"largest:{work.shape}"], len(work.items))
        if work.garbled:
            counts["garbled"] += 1
        if track_items and len(self._accepted) < MAX_ITEMS:
            self._track_items(work.items)

    def _track_items(self, items: list[str]) -> None:
        repeats = len(self._accepted.intersection(items))
        self._accepted.update(items)
        self.counts["repeated_items"] += repeats
        self.counts["repeated_calls"] += repeats > 0
        # An item's first word is its label: the tenant or replica that it came from.
        labels = [item.partition(" ")[0] for item in items]
        is_shared = len(set(labels)) > 1
        for label, item in zip(labels, items, strict=True):
            if label in self._labels or len(self._labels) < MAX_LABELS:
                self._labels.add(label)
                self.counts[f"tokens:{label}"] += count_tokens(item)
                self.counts[f"shared:{label}"] += is_shared
