"""What the simulated upstream answers. Each answer is a hash of its input, so a swap shows."""

import base64
import functools
import hashlib
import random
import struct

import orjson

DIMENSIONS = 1536
CHARS_PER_TOKEN = 4
# Only the first values of a vector depend on the input, which keeps the upstream cheap.
# Six of them fill whole base64 groups, so the rest can be encoded once.
OWN_VALUES = 6


def count_tokens(text: str) -> int:
    return -(-len(text) // CHARS_PER_TOKEN)


def _own_values(text: str) -> list[float]:
    digest = hashlib.blake2b(text.encode(), digest_size=2 * OWN_VALUES).digest()
    return [number / 2**20 for number in struct.unpack(f"<{OWN_VALUES}h", digest)]


def _pack(values: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


@functools.lru_cache(maxsize=8)
def _shared_values(dimensions: int) -> tuple[list[float], str, bytes]:
    rng = random.Random(0)
    # Nine decimals make a float reply about as long as a real one.
    values = [round(rng.gauss(0, 0.025), 9) for _ in range(dimensions - OWN_VALUES)]
    return values, _pack(values), orjson.dumps(values)[1:]


def vector(text: str, dimensions: int) -> list[float]:
    return _own_values(text) + _shared_values(dimensions)[0]


def vector_json(text: str, dimensions: int) -> bytes:
    return orjson.dumps(_own_values(text))[:-1] + b"," + _shared_values(dimensions)[2]


def packed(text: str, dimensions: int) -> str:
    return _pack(_own_values(text)) + _shared_values(dimensions)[1]


def completion(text: str, words: int) -> str:
    """A word is two tokens."""
    word = hashlib.blake2b(text.encode(), digest_size=4).hexdigest()[:7]
    return " ".join([word] * words)
