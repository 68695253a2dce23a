"""Simulated replies in each provider's shape. Every result is derived from its item."""

import hashlib
import json
import re
from itertools import pairwise

from hypothesis import strategies as st

from gateway.apis.registry import find_route
from gateway.batching.base import parse_body
from gateway.config.profiles import PROFILES

texts = st.sampled_from(["a", "b", "same", 'say "hi"\n', "日本語 🙂", "long " * 40, "},{"])
token_lists = st.lists(st.integers(0, 3), min_size=1, max_size=4)
text_inputs = texts | st.lists(texts, min_size=1, max_size=4)
token_inputs = token_lists | st.lists(token_lists, min_size=1, max_size=3)
indents = st.sampled_from([None, 1])


def native_batcher(path, kind="generic"):
    route = find_route("POST", path)
    return route.api.on(PROFILES[kind], route.model).native


def callers(inputs):
    return st.lists(inputs, min_size=2, max_size=5)


def items_of(value):
    return [value] if type(value) is str or type(value[0]) is int else value


def mark(item):
    return hashlib.sha256(json.dumps(item).encode()).hexdigest()[:12]


def vector(item, kind=""):
    """Numbers that any float parser would respell. `dump` writes them bare; `load` keeps them."""
    return [f"#0.{int(mark([item, kind]), 16)}000000000000000010", "#1E+2", "#-0.0"]


def dump(value, indent=None):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return re.sub(r'"#([-+.E0-9]+)"', r"\1", text).encode()


def load(raw):
    def once_each(pairs):
        assert len(dict(pairs)) == len(pairs), "a key is repeated"
        return dict(pairs)

    return json.loads(raw, parse_float=lambda text: "#" + text, object_pairs_hook=once_each)


def recognise(path, body, kind="generic"):
    parsed = parse_body(body if type(body) is bytes else json.dumps(body).encode())
    batcher = native_batcher(path, kind)
    return batcher.recognise(parsed, PROFILES[kind]) if batcher and parsed is not None else None


def merge(path, bodies, kind="generic", tenants=None, **options):
    inputs = [recognise(path, body, kind) for body in bodies]
    assert all(
        (batch_input.shared, batch_input.variant) == (inputs[0].shared, inputs[0].variant)
        for batch_input in inputs
    )
    return native_batcher(path, kind).merge(
        inputs, tenants or ["t"] * len(inputs), PROFILES[kind], **options
    )


@st.composite
def usages(draw):
    given, made = draw(st.integers(0, 300)), draw(st.integers(0, 60))
    return {
        "prompt_tokens": given,
        "completion_tokens": made,
        "total_tokens": given + made,
        "reasoning_tokens": draw(st.integers(0, made)),
        "prompt_tokens_details": {"cached_tokens": draw(st.integers(0, given))},
        "completion_tokens_details": {"reasoning_tokens": draw(st.integers(0, made))},
    }


def assert_adds_up(shares, total):
    if type(total) is dict:
        for name in total:
            assert_adds_up([share[name] for share in shares], total[name])
    else:
        assert all(type(share) is int and share >= 0 for share in shares)
        assert sum(shares) == total


def assert_consistent(usage):
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    assert usage["prompt_tokens_details"]["cached_tokens"] <= usage["prompt_tokens"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] <= usage["completion_tokens"]
    assert usage["reasoning_tokens"] <= usage["completion_tokens"]


def cut(raw, places):
    edges = [0, *sorted(places), len(raw)]
    return [raw[start:stop] for start, stop in pairwise(edges)]
