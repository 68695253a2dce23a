"""The fuzz targets still fit the code, and their seeds get past the parsers' first checks."""

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_survives_their_beginnings(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        assert check(seed), seed
        for length in range(0, len(seed), 1 + len(seed) // 16):
            check(seed[:length])
