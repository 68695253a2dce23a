"""Merging for any API that takes a list and returns one result per item.

A response is read into one row per item, and a head with the rest. Splitting a batch, the cache and
the splitting of long lists all write responses from some of those rows.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import orjson

from gateway.batching.base import Batcher, BatchInput, Json, MergedCall, Part
from gateway.batching.items import (
    Items,
    refuse_fields,
    require_encodable,
    require_shareable,
    take_items,
)
from gateway.batching.usage import Usage, apportion, read_usage, share_usage
from gateway.config.profiles import Profile

# TEI's count of a call's tokens, and on its own routes the only one.
TOKENS_HEADER = "x-compute-tokens"

_COUNT = re.compile(r"[0-9]{1,9}")


@dataclass(slots=True)
class ListResponse:
    # The head and the rows are opaque outside the batcher, and must survive MessagePack.
    head: Any
    rows: list[Any]
    # The reply's top-level fields that count the whole call, such as {"usage": {...}}.
    counts: Json


class ListBatcher(Batcher):
    # The request field that holds the items.
    field: ClassVar[str]
    takes_tokens: ClassVar[bool] = False
    # False: an item is more than one text or token list, and `take_items` reads it.
    has_plain_items: ClassVar[bool] = True
    # Request fields that are lists, yet apply to every item.
    shared_lists: ClassVar[tuple[str, ...]] = ()
    # Reply headers that count the whole call.
    counted_headers: ClassVar[tuple[str, ...]] = ()
    idempotent = True

    @abstractmethod
    def read(self, raw: bytes, count: int) -> ListResponse:
        """The rows for `count` items, in the items' order. Raises SplitError if in any doubt."""

    @abstractmethod
    def write(self, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        """The reply that a request for just these rows would have had, with an id of its own."""

    @abstractmethod
    def row_bytes(self, shared: Json) -> int:
        """The expected size of one item's result."""

    def reply_for(self, asked: BatchInput, head: Any, rows: Sequence[Any], counts: Json) -> bytes:
        """As `write`, in the form that this request asked for, where an API has several."""
        return self.write(head, rows, counts)

    def divide(self, row: Any, index: int) -> tuple[bytes, Any]:
        """For a reply that is written a row at a time.

        The row's entry in the reply's first list, and a row with no more than the rest.
        """
        return row, b""

    def usage_in(self, counts: Json) -> Usage | None:
        return read_usage(counts.get("usage"))

    def read_request(self, body: Json, profile: Profile) -> BatchInput:
        batch_input = super().read_request(body, profile)
        if batch_input.ignored:
            # The pieces of a long list carry them.
            require_encodable(batch_input.ignored)
        return batch_input

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        shared = body.copy()
        values, variant, sizes = self.take_items(shared)
        refuse_fields(shared, "stream")
        require_shareable(shared, self.shared_lists)
        return BatchInput(
            values, shared, variant, sizes, sum(sizes), self.row_bytes(shared) * len(values)
        )

    def take_items(self, fields: Json) -> Items:
        """Removes the items from these fields. Raises Unbatchable."""
        return take_items(fields, self.field, tokens=self.takes_tokens)

    def body_for(self, shared: Json, items: Sequence[Any]) -> bytes:
        if type(items[0]) is not str:
            items = [orjson.Fragment(item) if type(item) is bytes else item for item in items]
        return orjson.dumps({**shared, self.field: items})

    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        return MergedList(self, inputs, tenants)


class MergedList(MergedCall):
    def __init__(
        self, batcher: ListBatcher, inputs: Sequence[BatchInput], tenants: Sequence[str]
    ) -> None:
        self._batcher, self._inputs = batcher, inputs
        self._items: list[Any] = []
        # For each input, where its items are in the call. Equal items share a place only within a
        # tenant: across tenants, a smaller bill would reveal what another has asked.
        self._places: list[list[int]] = []
        seen: dict[tuple[str, Any], int] = {}
        for batch_input, tenant in zip(inputs, tenants, strict=True):
            places = []
            for item in batch_input.items:
                place = len(self._items)
                if batcher.idempotent:
                    key = item if type(item) is str or type(item) is bytes else orjson.dumps(item)
                    place = seen.setdefault((tenant, key), place)
                if place == len(self._items):
                    self._items.append(item)
                places.append(place)
            self._places.append(places)
        self.body = batcher.body_for(inputs[0].shared, self._items)

    def split(self, raw: bytes, headers: Mapping[str, str]) -> list[Part]:
        batcher = self._batcher
        listed = batcher.read(raw, len(self._items))
        weights = self._weights()
        columns = [
            [(name, str(share)) for share in apportion(int(headers[name]), weights)]
            for name in batcher.counted_headers
            if _COUNT.fullmatch(headers.get(name, ""))
        ]
        parts = []
        shares = share_usage(listed.counts, weights)
        usages = self._usages(listed.counts, shares, weights)
        for member, (places, counts) in enumerate(zip(self._places, shares, strict=True)):
            rows = [listed.rows[place] for place in places]
            body = batcher.reply_for(self._inputs[member], listed.head, rows, counts)
            own = tuple(column[member] for column in columns) if columns else ()
            usage = usages[member]
            if usage is None:
                usage = next((Usage(int(n)) for name, n in own if name == TOKENS_HEADER), None)
            parts.append(Part(body, usage, own))
        return parts

    def _usages(self, whole: Json, shares: list[Json], weights: list[int]) -> list[Usage | None]:
        total = self._batcher.usage_in(whole)
        if total and total == Usage(total.input_tokens):
            # One number is divided as the shares were, which spares reading each of them back.
            return list(map(Usage, apportion(total.input_tokens, weights, minimum=1)))
        return list(map(self._batcher.usage_in, shares))

    def _weights(self) -> list[int]:
        """Each input's part of the input. Those who share an item share its cost."""
        if len(self._items) == sum(map(len, self._places)):
            return [sum(batch_input.sizes) for batch_input in self._inputs]
        uses = [0] * len(self._items)
        for places in self._places:
            for place in places:
                uses[place] += 1
        return [
            sum(
                1024 * size // uses[place]
                for size, place in zip(batch_input.sizes, places, strict=True)
            )
            for batch_input, places in zip(self._inputs, self._places, strict=True)
        ]
