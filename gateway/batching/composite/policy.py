"""The policy behind `auto`: which shared prompts are worth merging just now."""

import enum
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from gateway.batching.base import SHORT_TOKENS, BatchInput
from gateway.batching.composite.savings import prompt_can_pay
from gateway.batching.composite.template import edges

MAX_PROMPTS = 4096

# The starts and ends of recent items, which show whether another may share a template with them.
_MAX_EDGES = 4096
# The first request with a new template matches nothing, so this many in a row wait all the same.
_MAX_UNMATCHED = 16

_MIN_LENGTH_SAMPLES = 4
# Merged streams may report no lengths, so what was seen must lapse to be measured again.
_LENGTH_LIFETIME_MS = 60_000
# One long answer holds up all its neighbours, so the average rises faster than it falls.
_RISE, _FALL = 0.5, 0.125

# Each prompt has a circuit breaker, which opens when its balance is too low.
# A call whose members all fall back takes 1 from the balance; one that answers them adds up to 1.
_MAX_BALANCE = 4.0
_LOSING_BALANCE = -1.9
_TRIAL_BALANCE = -1.0
_FIRST_PAUSE_MS = 5_000
_MAX_PAUSE_MS = 600_000
# A pause also lasts until this many requests have been answered for each wasted call. That holds
# the waste to 5% even when traffic is so thin that every pause is over before the next request.
_REQUESTS_PER_WASTED_CALL = 20
_MAX_BACKOFF_REQUESTS = 10_000


class MergeDecision(enum.Enum):
    MERGE = "merge"
    # Side by side, unless a request limit is what keeps requests waiting.
    LONG = "long"
    # The same, because it shares too little with other requests to pay for the instruction.
    NO_SAVING = "no_saving"
    # Do not merge for now.
    LOSING = "losing"


def prompt_key(batch_input: BatchInput) -> str:
    """Names the input's shared prompt and parameters, whatever the size of its item."""
    fields = [(name, batch_input.shared[name]) for name in sorted(batch_input.shared)]
    return hashlib.blake2b(msgspec.json.encode(fields), digest_size=16).hexdigest()


@dataclass(slots=True)
class _Record:
    answer_tokens: float = 0.0
    samples: int = 0
    sampled_ms: float = 0.0
    balance: float = 0.0
    backoff_requests: float = 0.0
    pause_ms: float = 0.0
    paused_until_ms: float | None = None
    unmatched: int = 0

    def is_short(self, now_ms: float) -> bool:
        fresh = now_ms - self.sampled_ms <= _LENGTH_LIFETIME_MS
        return fresh and self.samples >= _MIN_LENGTH_SAMPLES and self.answer_tokens <= SHORT_TOKENS

    def add_length(self, tokens: int, now_ms: float) -> None:
        weight = _RISE if tokens > self.answer_tokens else _FALL
        self.answer_tokens += (tokens - self.answer_tokens) * (weight if self.samples else 1)
        self.samples += 1
        self.sampled_ms = now_ms

    def add_merge(self, batch_size: int, fell_back: bool, now_ms: float) -> None:
        # A request that fell back was paid for and waited for twice. One that was answered
        # saved a call, less its share of the merged one.
        gain = -1 if fell_back else 1 - 1 / batch_size
        self.balance = min(self.balance + gain / batch_size, _MAX_BALANCE)
        if self.balance == _MAX_BALANCE:
            self.pause_ms = 0
        elif self.balance <= _LOSING_BALANCE:
            self.pause(now_ms)

    def pause(self, now_ms: float) -> None:
        self.pause_ms = min(2 * self.pause_ms or _FIRST_PAUSE_MS, _MAX_PAUSE_MS)
        self.paused_until_ms = now_ms + self.pause_ms


class CompositePolicy:
    def __init__(self) -> None:
        self._records: OrderedDict[str, _Record] = OrderedDict()
        self._edges: OrderedDict[int, None] = OrderedDict()

    def decide(self, key: str, batch_input: BatchInput, now_ms: float) -> MergeDecision:
        record = self._records.get(key)
        if record and record.paused_until_ms is not None:
            if now_ms < record.paused_until_ms or record.backoff_requests > 0:
                return MergeDecision.LOSING
            record.paused_until_ms, record.balance = None, _TRIAL_BALANCE
        if not (batch_input.short or (record and record.is_short(now_ms))):
            return MergeDecision.LONG
        may_pay = prompt_can_pay(batch_input) or self._may_share_template(key, batch_input.items[0])
        return MergeDecision.MERGE if may_pay else MergeDecision.NO_SAVING

    def _may_share_template(self, key: str, text: str) -> bool:
        """Remembers the text's edges. Its batch will show for certain; this only saves the wait."""
        hashes = [hash((key, *edge)) for edge in enumerate(edges(text))]
        if not hashes:
            return False
        record = self._record(key)
        record.unmatched = (
            0 if any(each in self._edges for each in hashes) else record.unmatched + 1
        )
        for each in hashes:
            self._edges[each] = None
            self._edges.move_to_end(each)
        while len(self._edges) > _MAX_EDGES:
            self._edges.popitem(last=False)
        return record.unmatched <= _MAX_UNMATCHED

    def observe(
        self,
        key: str,
        *,
        batch_size: int,
        fell_back: bool,
        output_tokens: int | None,
        now_ms: float,
    ) -> None:
        """Note how one request was answered. `batch_size` is that of the first call it was in."""
        record = self._record(key)
        if output_tokens is not None:
            record.add_length(output_tokens, now_ms)
        merged = batch_size > 1
        wasted_calls = 1 / batch_size if merged and fell_back else 0
        owed = record.backoff_requests + wasted_calls * _REQUESTS_PER_WASTED_CALL - 1
        record.backoff_requests = min(max(owed, 0), _MAX_BACKOFF_REQUESTS)
        # Calls that were already under way when a pause began must not lengthen it.
        if merged and record.paused_until_ms is None:
            record.add_merge(batch_size, fell_back, now_ms)

    def observe_break(self, key: str, now_ms: float) -> None:
        """A merged stream broke off. Unlike a fallback, that failed its caller."""
        record = self._record(key)
        if record.paused_until_ms is None:
            record.pause(now_ms)

    def _record(self, key: str) -> _Record:
        record = self._records[key] = self._records.get(key) or _Record()
        self._records.move_to_end(key)
        if len(self._records) > MAX_PROMPTS:
            self._records.popitem(last=False)
        return record
