"""Playing a plan's rounds through the gateway's own pipeline, and keeping what came back."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from multidict import CIMultiDict

from gateway.batching.agreement import answer_in
from gateway.cli.compare.plan import Plan, Round
from gateway.config.file import DEFAULT, load_config
from gateway.pipeline.request import Request, RequestHead
from gateway.pipeline.response import Reason, Response
from gateway.pipeline.submit import Pipeline
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.series import total
from gateway.upstream.faults import Fault, classify, retry_after_ms
from gateway.upstream.headers import Header

_MAX_ATTEMPTS = 4
_MAX_PAUSE_S = 60
_SHOWN_ERROR_CHARS = 300


class UpstreamFailure(Exception):
    """The upstream answers nothing, so there is nothing to compare. One line for the user."""


class Outcome(NamedTuple):
    # None: the request failed.
    answer: Any
    # From its batch's flush to its response, so without its wait in the queue.
    latency_ms: float
    merged: bool = False
    fell_back: bool = False
    error: str = ""


@dataclass(slots=True)
class Tally:
    size: int
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    calls: int = 0
    # With the cached ones. None if no response gave a count.
    input_tokens: int | None = None
    cached_tokens: int = 0
    output_tokens: int = 0
    wall_s: float = 0

    @property
    def answered_nobody(self) -> bool:
        return all(outcome.answer is None for outcome in self.outcomes.values())

    def count(self, recorder: Recorder) -> None:
        """Whole calls are counted, so a merged response that was thrown away is still paid for."""
        self.calls = int(total(recorder.metrics.calls))
        tokens: Counter[str] = Counter()
        for (_, _, kind, source), cell in recorder.metrics.usage.series.items():
            if source == "reported":
                tokens[kind] += int(cell.value)
        self.input_tokens = tokens["input"] + tokens["cached"] if tokens else None
        self.cached_tokens, self.output_tokens = tokens["cached"], tokens["output"]


class Replay:
    def __init__(
        self, plan: Plan, headers: Sequence[Header], key: str | None, on_answer: Callable[[], None]
    ) -> None:
        self._plan, self._key, self._on_answer = plan, key, on_answer
        self._noise = [each for each in headers if each[0].lower() == "user-agent"]
        self._headers = [each for each in headers if each not in self._noise]
        # The upstream refused a schema, and answered without one.
        self.schema_refused = False

    async def run(self) -> list[Tally]:
        tallies: list[Tally] = []
        for round_ in self._plan.rounds:
            tallies.append(await self._play(round_, is_reference=not tallies))
            if tallies[-1].answered_nobody:
                break
        if tallies[0].answered_nobody:
            line, error = self._plan.samples[0].line, tallies[0].outcomes[0].error
            raise UpstreamFailure(f"no request was answered. Line {line}: {error}")
        return tallies

    async def _play(self, round_: Round, *, is_reference: bool) -> Tally:
        """Each round has a pipeline of its own, so that none starts with what another learned."""
        plan, settings, recorder, tally = (
            self._plan,
            round_.settings,
            Recorder(),
            Tally(round_.size),
        )
        pipeline, started_s = Pipeline(settings, recorder), time.perf_counter()
        alone, merging = (plan.head(settings, self._headers, direct=d) for d in (True, False))

        async def ask(places: Iterable[int]) -> list[Response]:
            heads = {p: merging if round_.size > 1 and p in plan.inputs else alone for p in places}
            return await asyncio.gather(
                *(self._ask(pipeline, h, p, tally) for p, h in heads.items())
            )

        try:
            await pipeline.configure(load_config(settings, {}))
            pipeline.planners[DEFAULT].dispatcher.max_pause_ms = _MAX_PAUSE_S * 1000
            # One call goes ahead: it finds a wrong key cheaply, and warms the prefix cache.
            ahead = await ask(range(is_reference))
            if not any(self._fault(each) in (Fault.SHARED, Fault.BILLING) for each in ahead):
                await ask(range(len(ahead), len(plan.samples)))
        finally:
            await pipeline.stop()
        tally.wall_s = time.perf_counter() - started_s
        tally.count(recorder)
        return tally

    async def _ask(
        self, pipeline: Pipeline, head: RequestHead, place: int, tally: Tally
    ) -> Response:
        """Tries again when the upstream is busy, as an SDK would."""
        body = msgspec.json.encode(self._plan.samples[place].body)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            response = await pipeline.submit(Request(head, body, body, self._noise, buffered=True))
            is_busy = self._fault(response) is Fault.RATE or response.status in (503, 529)
            if not is_busy or attempt == _MAX_ATTEMPTS:
                break
            pause_ms = retry_after_ms(CIMultiDict(response.headers), time.time())
            await asyncio.sleep(
                min(2**attempt if pause_ms is None else pause_ms / 1000, _MAX_PAUSE_S)
            )
        answer = answer_in(response.decoded() or b"") if response.status == 200 else None
        fell_back = response.batch_size < response.first_batch_size
        merged = response.batch_size > 1 and not fell_back
        self.schema_refused |= merged and answer is not None and response.reason is Reason.FALLBACK
        error = self._error(response) if answer is None else ""
        tally.outcomes[place] = Outcome(answer, response.call_ms, merged, fell_back, error)
        self._on_answer()
        return response

    def _fault(self, response: Response) -> Fault | None:
        if response.status == 200:
            return None
        if response.error and not response.reason:
            # Nothing answered, and nothing would answer the other requests.
            return Fault.SHARED
        return classify(response.status, response.decoded() or b"", self._plan.profile)

    def _error(self, response: Response) -> str:
        if response.error:
            return str(response.error)
        text = (response.decoded() or b"")[: 16 * _SHOWN_ERROR_CHARS].decode(errors="replace")
        text = text.replace(self._key, "<key>") if self._key else text
        return f"HTTP {response.status} {' '.join(text.split())[:_SHOWN_ERROR_CHARS]}"
