import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.batching.base import SplitError
from gateway.batching.composite.scanner import MAX_REPLY_CHARS, Key, Scanner, Text
from tests.batching.composite.wire import cut_up

AWKWARD = st.text('"\\{}[],: \n`au\U0001f600é\x00') | st.text()
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
VALUES = st.recursive(
    SCALARS | AWKWARD, lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner), max_leaves=6
)
DOCUMENTS = st.builds(
    json.dumps,
    st.dictionaries(AWKWARD, VALUES, max_size=4),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 0, 2]),
)
CUTS = st.lists(st.integers(0, 400), max_size=12)


def scan(pieces):
    """The complete members, and whether the object closed."""
    scanner, members = Scanner(), []
    for piece in pieces:
        for token in scanner.feed(piece):
            if isinstance(token, Key):
                name, flowed = token.name, ""
            elif isinstance(token, Text):
                flowed += token.text
            else:
                assert flowed == (token.value if isinstance(token.value, str) else "")
                assert json.loads(token.source) == token.value
                members.append((name, token.value))
    return members, scanner.closed


def accepted(pieces):
    try:
        members, closed = scan(pieces)
    except SplitError:
        return None
    return dict(members) if closed else None


def standard(text):
    """What `json` makes of it, less what it lets through that is not safe to pass on."""
    objects = []

    def note(pairs):
        objects.append(pairs)
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=note, parse_constant=int)
        json.dumps(objects, ensure_ascii=False).encode()
    except ValueError:
        return None
    repeats = any(len(dict(pairs)) < len(pairs) for pairs in objects[:-1])
    return value if isinstance(value, dict) and not repeats else None


@given(DOCUMENTS, CUTS)
def test_reads_what_json_reads_wherever_the_text_is_cut(document, cuts):
    expected = (list(json.loads(document).items()), True)
    assert scan(cut_up(document, cuts)) == expected
    assert scan(document) == expected


@given(DOCUMENTS, st.integers(0, 400))
def test_a_cut_off_text_gives_only_whole_members(document, length):
    members, closed = scan([document[: length % len(document)]])
    assert not closed
    assert members == list(json.loads(document).items())[: len(members)]


@settings(max_examples=500)
@given(
    DOCUMENTS,
    st.integers(0, 400),
    st.integers(0, 3),
    st.text('"\\{}[],: \n1-eud8', max_size=3),
    CUTS,
)
def test_accepts_damaged_text_exactly_when_json_does(document, place, lost, added, cuts):
    place %= len(document)
    text = document[:place] + added + document[place + lost :]
    assert accepted(cut_up(text, cuts)) == standard(text)


@given(AWKWARD, CUTS)
def test_arbitrary_text_in_a_value_is_judged_as_json_judges_it(noise, cuts):
    for text in (f'{{"1":{noise}}}', f'{{"1":"{noise}"}}'):
        assert accepted(cut_up(text, cuts)) == standard(text)


@pytest.mark.parametrize("wrapping", ["```json\n%s\n```", "\n```\n%s```\n", " %s\n"])
def test_a_code_fence_is_ignored(wrapping):
    assert accepted(wrapping % '{"1": "```"}') == {"1": "```"}


@pytest.mark.parametrize(
    "text",
    [
        'I cannot answer {"1": "a"}',
        '{"1": "a"} or rather {"1": "b"}',
        '{"1": "he said "no" twice"}',
        '{"1": NaN}',
        '{"1": "\\ud83d alone"}',
        '{"1": {"a": 1, "a": 2}}',
        '{"1": ' + "[" * 5000 + "]" * 5000 + "}",
        " " * 1000,
    ],
    ids=range(8),
)
def test_refuses(text):
    with pytest.raises(SplitError):
        scan([text])


def test_an_endless_reply_is_refused():
    with pytest.raises(SplitError, match="too long"):
        scan(['{"1": "', "a" * MAX_REPLY_CHARS])


def test_text_before_a_bad_character_goes_out_before_the_fault():
    tokens = []
    with pytest.raises(SplitError):
        tokens.extend(Scanner().feed('{"1":"fine\x01'))
    assert tokens == [Key("1"), Text("fine")]
