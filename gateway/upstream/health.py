"""An endpoint's health: ejection after consecutive failures, as in Envoy's outlier detection.

No I/O. Time is an argument.
"""

import math
from typing import NamedTuple

FAILURES_TO_EJECT = 3
FIRST_EJECTION_MS, MAX_EJECTION_MS = 5000, 300_000
# After this long in use, an endpoint's next ejection is as short as its first.
_RECOVERED_MS = 60_000
MAX_AVOIDED_MS = 5000


class _Errors(NamedTuple):
    """One tenant's unconfirmed failures since the endpoint's last success."""

    number: int
    first_ms: float
    last_ms: float


class Health:
    """`began_ms` is when a call began. One from before an ejection says nothing new."""

    __slots__ = (
        *("_ejected_ms", "_ejection_ms", "_failures", "_suspicions", "_unconfirmed"),
        *("back_at_ms", "is_faultless", "is_on_trial", "succeeded_ms"),
    )

    def __init__(self) -> None:
        self.succeeded_ms = self.back_at_ms = self._ejected_ms = -math.inf
        # It has been ejected, and has not succeeded since. One more failure ejects it again.
        self.is_on_trial = False
        # Nothing counts against it, so a success changes only `succeeded_ms`.
        self.is_faultless = True
        self._ejection_ms, self._failures = 0.0, 0
        self._unconfirmed: dict[str, _Errors] = {}
        # Failures that a check could confirm, since the last success or check.
        self._suspicions = 0

    def is_up(self, now_ms: float) -> bool:
        return now_ms >= self.back_at_ms

    def is_avoided_by(self, tenant: str, now_ms: float) -> bool:
        """Errors that are too doubtful to eject it still turn their own tenant away for a while.

        Otherwise an endpoint that fails fast, and so has the fewest calls in flight, would get
        nearly all of a lone tenant's requests.
        """
        errors = self._unconfirmed.get(tenant)
        if errors is None or errors.number < FAILURES_TO_EJECT:
            return False
        return now_ms < errors.last_ms + min(errors.last_ms - errors.first_ms, MAX_AVOIDED_MS)

    def succeeded(self, began_ms: float, now_ms: float) -> None:
        self.succeeded_ms = now_ms
        if began_ms > self._ejected_ms:
            self.is_faultless = True
            self._failures, self._unconfirmed, self.is_on_trial = 0, {}, False
            self._suspicions = 0
            self.back_at_ms = min(self.back_at_ms, now_ms)

    def failed(self, began_ms: float, now_ms: float) -> None:
        """In a way that no request can cause: no connection."""
        if self._counts(began_ms, now_ms):
            self._failures += 1
            self._review(now_ms)

    def was_silent(self, tenant: str, began_ms: float, now_ms: float) -> None:
        # If it has answered other calls meanwhile, this one was only slow.
        if self.succeeded_ms <= began_ms:
            self.suspect(tenant, began_ms, now_ms)

    def suspect(self, tenant: str, began_ms: float, now_ms: float) -> None:
        """As `erred`, for what a check can confirm: silence, or a refusal of the held key."""
        if self._counts(began_ms, now_ms):
            self._suspicions, self.is_faultless = self._suspicions + 1, False
            self.erred(tenant, began_ms, now_ms)

    @property
    def needs_check(self) -> bool:
        """Whether it would be ejected if its suspected failures were confirmed."""
        return self._suspicions > 0 and self._failures + self._suspicions >= self._tolerance

    def checked(self, began_ms: float, now_ms: float, *, has_failed: bool) -> None:
        suspicions, self._suspicions = self._suspicions, 0
        if has_failed and self.succeeded_ms <= began_ms and self._counts(began_ms, now_ms):
            self._failures += suspicions
            self._review(now_ms)

    def erred(self, tenant: str, began_ms: float, now_ms: float) -> None:
        """In a way that the request may have caused. `tenant` is "" for a call of several."""
        if tenant and self._counts(began_ms, now_ms):
            number, first_ms, _ = self._unconfirmed.get(tenant, (0, now_ms, 0))
            self._unconfirmed[tenant] = _Errors(number + 1, first_ms, now_ms)
            self._review(now_ms)

    def confirm(self, tenant: str, erred_ms: float, now_ms: float) -> None:
        """A call that erred here has succeeded elsewhere, so the request was not the cause."""
        if self.succeeded_ms > erred_ms or not self._counts(erred_ms, now_ms):
            return
        if (errors := self._unconfirmed.get(tenant)) and errors.number:
            self._unconfirmed[tenant] = errors._replace(number=errors.number - 1)
        self.failed(erred_ms, now_ms)

    @property
    def _tolerance(self) -> int:
        return 1 if self.is_on_trial else FAILURES_TO_EJECT

    def _counts(self, began_ms: float, now_ms: float) -> bool:
        return self.is_up(now_ms) and began_ms > self._ejected_ms

    def _review(self, now_ms: float) -> None:
        failures, self.is_faultless = self._failures, False
        if len(self._unconfirmed) > 1:
            failures += sum(errors.number for errors in self._unconfirmed.values())
        if failures < self._tolerance:
            return
        has_recovered = not self.is_on_trial and now_ms > self.back_at_ms + _RECOVERED_MS
        doubled_ms = min(2 * self._ejection_ms, MAX_EJECTION_MS)
        self._ejection_ms = FIRST_EJECTION_MS if has_recovered else doubled_ms
        self._ejected_ms, self.back_at_ms = now_ms, now_ms + self._ejection_ms
        self._failures, self._unconfirmed, self.is_on_trial = 0, {}, True
        self._suspicions = 0
