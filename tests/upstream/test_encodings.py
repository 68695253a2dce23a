"""Decoding bodies and streams, within a bound."""

import gzip
import random
import tracemalloc
import zlib
from functools import partial

import brotli
import pytest

from gateway.upstream.encodings import (
    StreamDecoder,
    decode_body,
    decode_in_steps,
    offering_readable_encodings,
    zstd,
)

TEXT = b'{"model": "m", "input": "some text"}' * 50
SINGLE = [
    ("gzip", gzip.compress),
    ("X-Gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("zstd", zstd.compress),
    ("br", lambda raw: brotli.compress(raw, quality=4)),
]
ALL = [
    *SINGLE,
    ("deflate", lambda raw: zlib.compress(raw, wbits=-15)),
    ("zstd, identity, gzip", lambda raw: gzip.compress(zstd.compress(raw))),
]


@pytest.mark.parametrize(("name", "encode"), ALL)
def test_a_body_of_exactly_the_limit_is_decoded(name, encode):
    assert decode_body(encode(TEXT), name, len(TEXT)) == TEXT


@pytest.mark.parametrize(("name", "encode"), ALL)
def test_a_damaged_body_is_unreadable(name, encode):
    for raw in (encode(TEXT)[:-3], encode(TEXT) + b"more", b"\xff" * 40):
        assert decode_body(raw, name, 10**6) is None


def test_an_unknown_encoding_or_too_many_layers_are_unreadable():
    raw = TEXT
    for _ in range(4):
        raw = gzip.compress(raw)
    assert decode_body(raw, "gzip, gzip, gzip, gzip", 10**6) is None
    assert decode_body(TEXT, "compress", 10**6) is None


@pytest.mark.parametrize(("name", "encode"), [*ALL, ("br, gzip", gzip.compress)])
def test_a_bomb_shows_as_too_large_without_being_expanded(name, encode):
    bomb = encode(bytes(2**24))
    tracemalloc.start()
    decoded = decode_body(bomb, name, 100_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(decoded) > 100_000
    assert peak_bytes < 2**21


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(("name", "encode"), SINGLE)
def test_a_stream_may_be_cut_anywhere(name, encode, step):
    raw, decoder = encode(TEXT), StreamDecoder(name)
    assert b"".join(decoder.decode(raw[at : at + step]) for at in range(0, len(raw), step)) == TEXT


@pytest.mark.parametrize(("name", "encode"), SINGLE)
def test_a_stream_gives_nothing_more_after_a_bomb_or_damage(name, encode):
    for chunk in (encode(bytes(2**25)), b"\xff" * 40):
        decoder = StreamDecoder(name)
        assert len(decoder.decode(chunk)) < 2**24
        assert decoder.decode(encode(TEXT)) == b""


@pytest.mark.parametrize(
    ("asked", "offered"), [("br, GZIP;q=0.5, deflate", "GZIP;q=0.5, deflate"), ("*", "identity")]
)
def test_only_gzip_and_deflate_are_offered_upstream(asked, offered):
    headers = offering_readable_encodings([("Accept-Encoding", asked), ("X-Other", "br")])
    assert headers == [("Accept-Encoding", offered), ("X-Other", "br")]


@pytest.mark.parametrize(
    ("name", "compress"),
    [("gzip", gzip.compress), ("br", partial(brotli.compress, quality=1)), ("zstd", zstd.compress)],
)
def test_decoding_in_steps_gives_the_whole_body_or_says_that_it_cannot(name, compress):
    body = random.Random(0).randbytes(600_000) + bytes(2_000_000)
    packed = compress(body)
    assert b"".join(decode_in_steps(packed, name)) == body
    for damaged in (packed[:-5], packed + b"more"):
        assert list(decode_in_steps(damaged, name))[-1] is None
