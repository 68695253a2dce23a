"""The scanner and the answer reader, on whatever a model may write."""

import json
from collections import defaultdict
from contextlib import suppress

from gateway.batching.base import SplitError
from gateway.batching.composite.answers import AnswerReader, Delta, Expected, read_answers
from gateway.batching.composite.scanner import Key, Scanner, Text
from tests.fuzz.target import Target, pieces, split_option, with_options

_ITEMS = ["one", "two", "three"]
_SCHEMA = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "number", "minimum": 0}}]
}
_EXPECTED = [
    Expected(_ITEMS, None, None, None),
    Expected(_ITEMS, None, 1, 100),
    Expected(_ITEMS, None, 1, 20),
    Expected(_ITEMS, _SCHEMA, None, None),
]


def _members(chunks):
    """The complete members, and whether the text was a whole object and no more."""
    scanner, members, name, text = Scanner(), [], None, []
    try:
        for token in (token for chunk in chunks for token in scanner.feed(chunk)):
            if isinstance(token, Key):
                name, text = token.name, []
            elif isinstance(token, Text):
                text.append(token.text)
            else:
                assert "".join(text) == (token.value if type(token.value) is str else "")
                members.append((name, token.value))
    except SplitError:
        return members, None
    return members, scanner.closed


def check_scanner(data):
    text = data.decode(errors="replace")
    members, closed = _members([text])
    assert (members, closed) == _members(pieces(text, 5))
    if closed:
        assert dict(members) == json.loads(text[text.index("{") : text.rindex("}") + 1])
    return closed


def _answers(chunks, expected):
    reader, written, done = AnswerReader(expected), defaultdict(list), {}
    with suppress(SplitError):
        for step in (step for chunk in chunks for step in reader.feed(chunk)):
            assert step.member not in done
            if isinstance(step, Delta):
                written[step.member].append(step.text)
            else:
                done[step.member] = "".join(written[step.member]), step.truncated
    return done


def check_answers(data):
    expected, data = split_option(data, _EXPECTED)
    text = data.decode(errors="replace")
    streamed = _answers(pieces(text, 5), expected)
    assert streamed == _answers([text], expected)
    try:
        answers = read_answers(text, expected)
    except SplitError:
        return None
    members = _members([text])[0]
    for member, answer in answers.items():
        assert streamed[member] == (answer, False)
        assert (str(member + 1), json.loads(answer) if expected.schema else answer) in members
        assert answer.strip() not in ("", _ITEMS[member])
    return answers


_REPLIES = [
    b'{"1":"yes","2":"two","3":"a \\"b\\" \\ud83d\\ude42\\n and more words"}',
    b'```json\n{ "3" : "on", "2" : [1, 2.5e3], "1" : {"a": ["}", null]} }\n```',
]

TARGETS = {
    "scanner": Target(check_scanner, _REPLIES),
    "answers": Target(check_answers, with_options(*_REPLIES, count=len(_EXPECTED))),
}
