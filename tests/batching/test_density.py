"""Counting what JSON holds without parsing it."""

import random

import pytest

from gateway.batching.density import count_rare


@pytest.mark.parametrize("seed", range(20))
def test_a_rare_byte_is_counted_exactly_however_rare_it_is(seed):
    rng = random.Random(seed)
    gaps = [b"x" * rng.randrange(2 ** rng.randrange(seed % 12 + 1)) for _ in range(200)]
    assert count_rare(b":".join(gaps), b":") == 199
    assert count_rare(b"".join(gaps), b":") == 0
