"""What a fuzz target is, and how its input is cut."""

import random
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    # Raises if an invariant is broken. Returns something true if the parser accepted the input.
    check: Callable[[bytes], object]
    # Inputs that it accepts.
    seeds: Sequence[bytes]


def random_for(data):
    """Seeded by the input, so that a saved input fails again in the same way."""
    return random.Random(zlib.crc32(data.encode() if type(data) is str else data))


def pieces(data, longest=24):
    """`data`, cut at random."""
    rng, at, cut = random_for(data), 0, []
    while at < len(data):
        size = rng.randint(0, longest)
        cut.append(data[at : at + size])
        at += size
    return cut


def with_options(*bodies, count):
    """Each body under each value of the first byte, by which a target picks its options."""
    return [bytes([option]) + body for body in bodies for option in range(count)]


def split_option(data, options):
    return options[data[0] % len(options) if data else 0], data[1:]
