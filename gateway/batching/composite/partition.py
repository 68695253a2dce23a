"""Dividing a batch into calls, by what shows only once its requests are together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gateway.batching.base import BatchInput
from gateway.batching.composite.budget import MAX_ITEMS_TOKENS
from gateway.batching.composite.formats import AnswerFormat
from gateway.batching.composite.nesting import fits, nest
from gateway.batching.composite.prompt import ids_for
from gateway.batching.composite.savings import expected_saving
from gateway.batching.composite.template import NO_TEMPLATE, Template, edges, find_template
from gateway.batching.tokens import estimate_tokens
from gateway.config.profiles import Profile

# The positions in the batch of one call's inputs.
Places = list[int]


def partition(
    inputs: Sequence[BatchInput],
    profile: Profile,
    *,
    must_save: bool = False,
    minimal: bool = False,
) -> list[Places]:
    """Each input is in one call. With `must_save`, no call costs more than its inputs would alone.

    With `minimal`, the upstream has refused the composite schema.
    """
    everyone = list(range(len(inputs)))
    max_members = _max_members(inputs[0].extra.answer_format, len(inputs), profile, minimal=minimal)
    batch = _Batch(inputs, max_members)
    if not must_save:
        return list(batch.within_limits(everyone))
    plans = [batch.without_loss([everyone])]
    if len(clusters := batch.by_template(everyone)) > 1:
        plans.append(batch.without_loss(clusters))
    calls, _ = max(plans, key=lambda plan: plan[1])
    return sorted(calls, key=len, reverse=True)


def _max_members(wanted: AnswerFormat, count: int, profile: Profile, *, minimal: bool) -> int:
    """A call that cannot go without its schema takes only as many ids as that may have."""
    if not wanted.needs_schema:
        return count
    if minimal:
        return 1
    while (
        count > 1 and wanted.strict and not fits(nest(wanted.schema, ids_for(count)), profile.kind)
    ):
        count = (count + 1) // 2
    return count


class _Batch:
    def __init__(self, inputs: Sequence[BatchInput], max_members: int) -> None:
        self._inputs, self._max_members = inputs, max_members
        self._texts: list[str] = [each.items[0] for each in inputs]

    def _template(self, places: Places) -> Template:
        return find_template([self._texts[place] for place in places])

    def by_template(self, places: Places) -> list[Places]:
        """Those that start alike, then of the others those that end alike, and then the rest."""
        clusters: list[Places] = []
        for side in (0, 1):
            alike: defaultdict[str, Places] = defaultdict(list)
            for place in places:
                if found := edges(self._texts[place]):
                    alike[found[side]].append(place)
            clusters += (each for each in alike.values() if len(each) > 1)
            taken = {place for cluster in clusters for place in cluster}
            places = [place for place in places if place not in taken]
        return [*clusters, places] if places else clusters

    def within_limits(self, places: Places) -> Iterator[Places]:
        template = NO_TEMPLATE
        if sum(self._inputs[place].tokens for place in places) > MAX_ITEMS_TOKENS:
            template = self._template(places)
        sent_once = estimate_tokens("".join(template)) - 1
        call: Places = []
        tokens = 0
        for place in places:
            own = self._inputs[place].tokens - sent_once
            if call and (tokens + own > MAX_ITEMS_TOKENS or len(call) == self._max_members):
                yield call
                call, tokens = [], 0
            call.append(place)
            tokens += own
        yield call

    def without_loss(self, clusters: list[Places]) -> tuple[list[Places], int]:
        """Calls for these clusters, and the tokens that they save."""
        calls: list[Places] = []
        total = 0
        for call in (call for cluster in clusters for call in self.within_limits(cluster)):
            saving = expected_saving([self._inputs[place] for place in call], self._template(call))
            calls += [call] if saving > 0 else [[place] for place in call]
            total += max(saving, 0)
        return calls, total
