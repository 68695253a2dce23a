"""What an upstream is like, estimated from its calls' times. No I/O, no clock.

A slow call may have been large, or may have queued. To tell these apart, one line is fitted for
each hypothesis about the upstream: how many workers it has, and whether it pads a call's items to
the longest. The hypothesis whose line predicts best is believed. This is multiple-model adaptive
estimation.
"""

import math
from copy import copy
from dataclasses import dataclass

from gateway.scheduling.adaptive import parameters as p
from gateway.scheduling.adaptive.line import Line
from gateway.scheduling.adaptive.sample import Sample


@dataclass(slots=True)
class Hypothesis:
    workers: float
    pads: bool
    line: Line
    # The moving mean of its line's misses.
    error: float = 0

    def calls_ahead(self, sample: Sample) -> float:
        """The calls that a worker had to get through first, for a call that found none free."""
        done = sample.progress_ms / self.line.predict_ms(sample.overlap_tokens)
        return (sample.overlap + 1) / self.workers - 1 - min(done, 1 / self.workers)


class UpstreamModel:
    def __init__(self, first: Sample) -> None:
        self.typical_ms, self.typical_tokens = first.took_ms, first.tokens
        # Unlimited workers come last. A count is added once calls could have queued for it, since
        # until then its line would equal theirs.
        self._hypotheses = [
            Hypothesis(math.inf, False, Line.through(first.tokens, first.took_ms)),
            Hypothesis(math.inf, True, Line.through(first.padded_tokens, first.took_ms)),
        ]
        self._untried = list(p.WORKER_COUNTS)
        self.best = self._hypotheses[0]

    @property
    def useful_calls(self) -> float:
        """The calls in flight that keep every worker busy.

        Behind a random balancer one call queues while another worker is idle, so no line predicts
        well, and it takes several calls a worker.
        """
        best = self.best
        if best.workers == 1:
            return 1
        return best.workers * (1 + p.HEADROOM * max(0, best.error - p.ORDERLY_ERROR))

    def observe(self, sample: Sample) -> None:
        took_ms, overlap = sample.took_ms, sample.overlap
        self.typical_ms += p.MEAN_GAIN * (min(took_ms, 4 * self.typical_ms) - self.typical_ms)
        self.typical_tokens += p.MEAN_GAIN * (sample.tokens - self.typical_tokens)
        while self._untried and self._untried[0] <= overlap:
            workers = self._untried.pop(0)
            self._hypotheses[-2:-2] = [
                Hypothesis(workers, each.pads, copy(each.line), each.error)
                for each in self._hypotheses[-2:]
            ]
        gain = 1 / (p.MEMORY * (overlap + 1))
        for each in self._hypotheses:
            ahead = each.calls_ahead(sample) if overlap >= each.workers else 0
            tokens = sample.padded_tokens if each.pads else sample.tokens
            tokens += ahead * sample.overlap_tokens
            miss = each.line.update(
                1 + ahead, tokens, took_ms, self.typical_ms, self.typical_tokens
            )
            each.error += gain * (miss - each.error)
        tied = min(each.error for each in self._hypotheses) + p.TIE
        # A tie on padding changes nothing: batches that avoid it show nothing about it.
        self.best = max(
            (each for each in self._hypotheses if each.error <= tied),
            key=lambda each: (each.workers, each.pads == self.best.pads),
        )
