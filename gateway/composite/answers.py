"""Deciding whose answer each part of the model's text is, and whether it can be trusted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.composite.prompt import ids_for
from gateway.composite.scanner import Key, Scanner, Text, Value
from gateway.composite.validation import conforms
from gateway.formats.base import Json, SplitError


class Expected(NamedTuple):
    texts: Sequence[str]
    # None: each answer is text.
    schema: Json | None
    max_chars: int | None


class Delta(NamedTuple):
    member: int
    text: str


class Done(NamedTuple):
    member: int
    # It ran far past its caller's limit and was cut there.
    cut: bool = False


class RepeatedId(SplitError):
    def __init__(self, member: int) -> None:
        super().__init__("the reply repeats an id")
        self.member = member


class AnswerReader:
    """Text answers flow as they are written. Structured ones wait until they have been checked."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._members = {name: member for member, name in enumerate(ids_for(len(expected.texts)))}
        self._scanner = Scanner()
        self._seen: set[int] = set()
        self._member = 0
        self._blank_start = ""
        self._given_chars = 0
        self._cut = False

    @property
    def closed(self) -> bool:
        return self._scanner.closed

    def feed(self, text: str) -> Iterator[Delta | Done]:
        """An answer that gets no Done is doubtful. After SplitError, so is all that follows."""
        for token in self._scanner.feed(text):
            if isinstance(token, Key):
                self._begin(token.name)
            elif self._expected.schema is not None:
                if isinstance(token, Value) and self._is_valid(token, self._expected.schema):
                    yield Delta(self._member, token.source)
                    yield Done(self._member)
            elif self._cut:
                continue
            elif isinstance(token, Text):
                yield from self._pass_on(token.text)
            elif self._given_chars:
                yield Done(self._member)

    def _begin(self, name: str) -> None:
        member = self._members.get(name)
        if member is None:
            raise SplitError("the reply has an id that was not asked for")
        if member in self._seen:
            raise RepeatedId(member)
        self._seen.add(member)
        self._member, self._blank_start, self._given_chars, self._cut = member, "", 0, False

    def _pass_on(self, text: str) -> Iterator[Delta | Done]:
        limit = self._expected.max_chars
        if not self._given_chars:
            # A blank answer is no answer, and it can be resent only while nothing has gone out.
            if text.isspace():
                self._blank_start += text
                return
            text = self._blank_start + text
        if limit is not None and self._given_chars + len(text) > limit:
            text, self._cut = text[: limit - self._given_chars], True
        self._given_chars += len(text)
        if text:
            yield Delta(self._member, text)
        if self._cut:
            yield Done(self._member, cut=True)

    def _is_valid(self, answer: Value, schema: Json) -> bool:
        limit = self._expected.max_chars
        too_long = limit is not None and len(" ".join(answer.source.split())) > limit
        return not too_long and conforms(answer.value, schema)


def read_answers(content: str, expected: Expected) -> dict[int, str]:
    """The answers that can be trusted in a whole reply, by member.

    An invented id spoils them all, since the model may have numbered the items its own way. A
    repeated id spoils its own answer and those after it, which may have slipped by one.
    """
    written: dict[int, str] = {}
    answers: dict[int, str] = {}
    try:
        for step in AnswerReader(expected).feed(content):
            if isinstance(step, Delta):
                written[step.member] = written.get(step.member, "") + step.text
            elif not step.cut:
                answers[step.member] = written[step.member]
    except RepeatedId as repeat:
        answers.pop(repeat.member, None)
    if not answers:
        raise SplitError("the reply has no usable answer")
    if len(answers) > 1 and all(expected.texts[member] == answers[member] for member in answers):
        raise SplitError("the reply only copies the items")
    return answers
