"""The adaptive controller: from an upstream's replies to the queue's Tuning. No I/O, no clock.

With a call's time modelled as `fixed + per_token * tokens` on `workers` workers:

    calls in flight  <=  min(workers * headroom, RAMP * the most that have been seen)
    a batch's tokens <=  SLOWDOWN * typical time / per_token    while the upstream has room
                         EFFICIENT * fixed / per_token          behind a backlog

Every replica with a member in a call gets its sample, and the leader's tuning goes to the queue.
"""

from typing import NamedTuple

from gateway.scheduling.adaptive import parameters as p
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.adaptive.upstream_model import UpstreamModel
from gateway.scheduling.model import UNLIMITED_TOKENS, Probe, Tuning

_MIN_TOKEN_MS = 1e-9


class Estimates(NamedTuple):
    """What the controller believes, for /stats and /metrics."""

    fixed_ms: float
    token_ms: float
    # None: unlimited, as far as has been seen.
    workers: int | None
    max_calls: int
    # Merging would slow typical requests, so they go alone unless they have to queue.
    steps_aside: bool


class Controller:
    """One for each kind of work on an upstream, in each replica."""

    def __init__(
        self, max_wait_ms: float, spacing_ms: float = 0, *, saves_tokens: bool = False
    ) -> None:
        """With `saves_tokens` merging is worth its time, so only calls in flight are limited."""
        self._max_wait_ms, self._saves_tokens = max_wait_ms, saves_tokens
        self._model: UpstreamModel | None = None
        # The calls that it has learned from.
        self.calls = 0
        self._peak_calls = p.FIRST_CALLS // p.RAMP
        self._largest_tokens = self._request_tokens = 0.0
        # Calls in a row that were merged, and that were not. The first lone call is due at once.
        self._merged_run, self._lone_run = p.PROBE_INTERVAL, 0
        self.tuning = Tuning(
            min(max_wait_ms, p.BRIEF_MS),
            max_calls=p.FIRST_CALLS,
            stall_ms=p.FIRST_STALL_MS,
            free_tokens=UNLIMITED_TOKENS if saves_tokens or spacing_ms else p.FIRST_TOKENS,
        )

    def observe(self, sample: Sample) -> None:
        if self._model:
            self._model.observe(sample)
        else:
            self._model = UpstreamModel(sample)
        useful_calls = self._model.useful_calls
        self.calls += 1
        self._peak_calls = int(min(max(self._peak_calls, sample.overlap + 1), useful_calls))
        self._largest_tokens = max(self._largest_tokens, sample.tokens)
        self._request_tokens += max(p.MEAN_GAIN, 1 / self.calls) * (
            sample.tokens / max(1, sample.requests) - self._request_tokens
        )
        is_merged = sample.requests > 1
        self._merged_run = self._merged_run + 1 if is_merged else 0
        self._lone_run = 0 if is_merged else self._lone_run + 1
        self.tuning = self._timing(self._model)
        if not self._saves_tokens:
            self.tuning = self._sized(self.tuning, self._model, sample.spacing_ms)

    def _is_ramping(self, model: UpstreamModel) -> bool:
        """Whether calls are limited only by slow start, and not by a queue that has been seen."""
        return p.RAMP * self._peak_calls < model.best.workers

    def _timing(self, model: UpstreamModel) -> Tuning:
        """When batches go."""
        line = model.best.line
        wait_ms = min(self._max_wait_ms, max(line.fixed_ms, p.BRIEF_MS))
        for_many_ms = min(
            p.RETURN_TOKEN_SHARE * (model.typical_ms - line.fixed_ms),
            p.RETURN_CALLS * line.fixed_ms,
        )
        stall_ms = p.STALL * max(line.fixed_ms, model.typical_ms)
        stall_token_ms = p.STALL * line.token_ms
        if self._is_ramping(model):
            # Caution alone must not keep short requests waiting behind long calls.
            stall_ms, stall_token_ms = model.typical_ms, 0
        return Tuning(
            wait_ms,
            return_wait_ms=min(wait_ms, 0.5 + max(p.RETURN_WAIT * model.typical_ms, for_many_ms)),
            max_calls=int(min(model.useful_calls, p.RAMP * self._peak_calls)),
            stall_ms=max(stall_ms, p.BRIEF_MS),
            stall_token_ms=stall_token_ms,
            samples=min(self.calls, p.MAX_SAMPLES),
        )

    def _sized(self, tuning: Tuning, model: UpstreamModel, spacing_ms: float) -> Tuning:
        """What batches hold."""
        best, typical_ms = model.best, model.typical_ms
        fixed_ms, spare_ms = best.line.fixed_ms, max(tuning.wait_ms / 2, p.SLOWDOWN * typical_ms)

        def tokens_in(time_ms: float, token_ms: float = best.line.token_ms) -> float:
            return min(time_ms / max(token_ms, _MIN_TOKEN_MS), UNLIMITED_TOKENS)

        reach = max(p.FIRST_TOKENS, p.REACH * self._largest_tokens)
        efficient = tokens_in(p.EFFICIENT * fixed_ms)
        paced_return_ms = min(tuning.wait_ms, p.PACED_RETURN_WAIT * spacing_ms)
        return tuning._replace(
            return_wait_ms=max(tuning.return_wait_ms, paced_return_ms),
            free_tokens=min(tokens_in(spare_ms, best.line.least_token_ms), reach),
            # Few calls and small ones together would take a burst several round trips.
            backlog_tokens=efficient if self._is_ramping(model) else min(efficient, reach),
            efficient_tokens=efficient,
            max_padding=tokens_in(fixed_ms) if best.pads else UNLIMITED_TOKENS,
            paced_tokens=tokens_in(spacing_ms),
            paced_share=min(1, spacing_ms / (p.DRAIN * typical_ms)),
            probe=self._take_probe(best.workers, spacing_ms),
        )

    def _take_probe(self, workers: float, spacing_ms: float) -> Probe:
        """Calls of one size cannot tell the two costs apart, so now and then one is unlike them."""
        if self._lone_run >= p.PROBE_INTERVAL:
            self._lone_run = 0
            return Probe.PAIR
        # A lone call would waste a request limit, and cannot be quicker on a single worker.
        if self._merged_run >= p.PROBE_INTERVAL and workers > 1 and not spacing_ms:
            self._merged_run = 0
            return Probe.ALONE
        return Probe.NONE

    @property
    def estimates(self) -> Estimates | None:
        """None before the first reply."""
        if self._model is None:
            return None
        best, tuning = self._model.best, self.tuning
        return Estimates(
            best.line.fixed_ms,
            best.line.token_ms,
            int(best.workers) if best.workers in p.WORKER_COUNTS else None,
            tuning.max_calls,
            steps_aside=max(tuning.free_tokens, tuning.paced_tokens) < 2 * self._request_tokens,
        )
