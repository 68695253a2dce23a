"""Whether audits show that merging changes answers: a sequential McNemar test, run as a CUSUM.

An audit that does not agree is a discordant pair. If merging does no harm, it is at most as likely
to be `differed` as `noisy`. The null hypothesis is a little wider than that:

    P(differed) - P(noisy) <= MARGIN

With x = 1, 0 or -1 for differed, agreed or noisy, each audit adds log(1 + effect * (x - MARGIN)) to
a sum. Apart from the margin, that is Wald's log likelihood ratio for a share (1 + effect) / 2 of
`differed` among the discordant pairs. There is one sum for each of several effects, and drift is
found when any reaches the threshold, so the test may be read after every audit.
"""

import math
from enum import StrEnum, auto

MARGIN = 0.02
# The largest finds drift in a steady model soonest. The smaller ones find it in a noisy one.
_EFFECTS = (0.95, 0.5, 0.2)
_THRESHOLD = math.log(250)
# Page's CUSUM never goes below 0, so a noisy model's runs of bad luck would each get a fresh try.
# Here noise takes a sum down to this floor. Agreement still stops at 0, so that drift is found as
# quickly after a long good record as at the start.
_FLOOR = -10.0


class AuditResult(StrEnum):
    """The `result` label of batchgate_audits_total."""

    AGREED = auto()
    # Two lone answers agree with each other, and the merged one differs.
    DIFFERED = auto()
    # The lone answers differ too.
    NOISY = auto()


_STEPS = {
    result: [math.log1p(effect * (x - MARGIN)) for effect in _EFFECTS]
    for result, x in ((AuditResult.DIFFERED, 1), (AuditResult.AGREED, 0), (AuditResult.NOISY, -1))
}


class DriftTest:
    def __init__(self) -> None:
        self._sums = [0.0] * len(_EFFECTS)

    def add(self, result: AuditResult) -> None:
        self._sums = [
            max(total + step, min(total, 0) if result is AuditResult.AGREED else _FLOOR)
            for total, step in zip(self._sums, _STEPS[result], strict=True)
        ]

    @property
    def evidence(self) -> float:
        """From 0 for none, to 1 when drift is found."""
        return min(max(0, *self._sums) / _THRESHOLD, 1)

    @property
    def found_drift(self) -> bool:
        return self.evidence == 1
