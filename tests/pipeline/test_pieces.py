"""Where lists are cut."""

import math
import random

import pytest

from gateway.pipeline.pieces import Pieces


def cut(sizes, max_items=math.inf, max_tokens=math.inf, wanted=math.inf):
    pieces, taken = Pieces(sizes, max_items, max_tokens, lambda: wanted), []
    while pieces:
        taken.append(pieces.take())
    return taken


@pytest.mark.parametrize("seed", range(30))
def test_every_item_is_in_one_piece_and_no_piece_is_over_a_cap(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 5, 40, 900]) for _ in range(rng.randrange(1, 300))]
    max_items, max_tokens = rng.randrange(1, 50), rng.randrange(1, 2000)
    pieces = cut(sizes, max_items, max_tokens, rng.choice([1, 30, 700, math.inf]))
    assert [at for piece in pieces for at in piece] == list(range(len(sizes)))
    for piece in pieces:
        assert len(piece) <= max_items
        assert len(piece) == 1 or sum(sizes[at] for at in piece) <= max_tokens


def test_pieces_for_a_target_are_equal_so_that_none_is_a_scrap():
    assert list(map(len, cut([10] * 105, wanted=500))) == [53, 52]
    assert list(map(len, cut([10] * 120, wanted=500))) == [40, 40, 40]


def test_pieces_for_a_cap_are_full():
    assert list(map(len, cut([10] * 105, max_items=50))) == [50, 50, 5]
