"""What the adaptive controller learns from."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

from gateway.scheduling.model import Permit

_Count = Annotated[int, Meta(ge=0, le=10**9)]
_Amount = Annotated[float, Meta(ge=0, le=1e12)]
_Size = Annotated[float, Meta(ge=1, le=1e15)]


class Sample(NamedTuple):
    """A call that succeeded. It crosses Redis with the response, and needs no other to be read."""

    took_ms: Annotated[float, Meta(ge=0.01, le=1e12)]
    requests: _Count
    tokens: _Size
    # Its tokens if every item were as long as the longest.
    padded_tokens: _Size
    # The calls that were in flight when it was sent, their mean size, and the time since one of
    # them had begun or ended.
    overlap: _Count
    overlap_tokens: _Amount
    progress_ms: _Amount
    # What request limits put between calls.
    spacing_ms: _Amount

    @classmethod
    def of(cls, permit: Permit, sizes: Sequence[tuple[int, int]], took_ms: float) -> "Sample":
        """`sizes` has each request's items and tokens."""
        tokens = max(1, sum(tokens for _, tokens in sizes))
        padded = sum(items for items, _ in sizes) * max(tokens / items for items, tokens in sizes)
        return cls(
            max(0.01, took_ms),
            len(sizes),
            tokens,
            max(tokens, padded),
            permit.overlap,
            permit.overlap_tokens or tokens,
            permit.progress_ms,
            permit.call_ms,
        )
