import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.composite.partition import partition
from gateway.config.profiles import PROFILES
from tests.batching.composite.wire import CHAT, CHAT_TOOL, GENERIC, MESSAGES, RULES

OTHER_RULES = RULES.upper()


def calls_for(texts, api=CHAT, profile=GENERIC, options=None, **fields):
    inputs = [api.batch_input(text, profile, max_tokens=4, **fields) for text in texts]
    return sorted(partition(inputs, profile, **options or {}))


def saving_calls(texts, **fields):
    return calls_for(texts, MESSAGES, options={"must_save": True}, **fields)


def test_nothing_is_divided_unless_it_must_be():
    assert calls_for("abc") == [[0, 1, 2]]


def test_a_shared_prompt_must_outweigh_the_instruction():
    assert saving_calls("ab", system=RULES[:400]) == [[0], [1]]
    assert saving_calls("abcdefgh", system=RULES[:400]) == [list(range(8))]
    assert saving_calls("ab", system=RULES) == [[0, 1]]


def test_each_template_gets_a_call_of_its_own():
    texts = [f"{RULES} a", f"b {OTHER_RULES}", "c " * 500, f"{RULES} d", f"e {OTHER_RULES}"]
    assert saving_calls(texts) == [[0, 3], [1, 4], [2]]
    assert saving_calls(texts, system=RULES * 10) == [[0, 1, 2, 3, 4]]


@given(
    system=st.integers(1, 900),
    items=st.lists(
        st.tuples(st.sampled_from([0, 250, 700, 1900]), st.text('ab "\n', max_size=300)),
        min_size=2,
        max_size=16,
    ),
)
def test_no_call_is_larger_than_its_requests_would_be_alone(system, items):
    texts = [f"{RULES[:length]} {n}{text}" for n, (length, text) in enumerate(items)]
    calls = saving_calls(texts, system=RULES[:system])
    assert sorted(place for call in calls for place in call) == list(range(len(texts)))
    for call in (call for call in calls if len(call) > 1):
        body = json.loads(MESSAGES.merge([texts[n] for n in call], system=RULES[:system]).body)
        merged = system + sum(len(turn["content"]) for turn in body["messages"])
        assert merged < sum(system + len(texts[n]) for n in call)


def test_long_items_fill_a_call_only_if_they_are_mostly_a_template():
    templated = [f"{RULES * 2} {n}" for n in range(16)]
    first = CHAT.batch_input(templated[0], max_tokens=4)
    assert CHAT.batcher.token_budget(first, GENERIC) > 16 * first.tokens
    assert list(map(len, calls_for(templated))) == [16]
    assert list(map(len, calls_for([f"{n} {RULES * 2} {n}" for n in range(16)]))) == [7, 7, 2]


@pytest.mark.parametrize(
    ("api", "schema", "calls"),
    [
        (CHAT, {"type": "string"}, [[0, 1]]),
        (CHAT, {"type": "string", "pattern": "a"}, [[0], [1]]),
        (CHAT_TOOL, {"type": "object"}, [[0], [1]]),
    ],
)
def test_a_refused_schema_that_the_answers_need_sends_them_alone(api, schema, calls):
    assert calls_for("ab", api, options={"minimal": True}, schema=schema) == calls


def test_a_schema_that_the_answers_need_stays_within_the_providers_limits():
    optional = {"properties": {name: {"format": "date"} for name in "abcde"}}
    calls = calls_for("abcdefgh", MESSAGES, PROFILES["anthropic"], schema=optional)
    assert list(map(len, calls)) == [4, 4]
