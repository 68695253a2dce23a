"""Deciding whose answer each part of the model's text is, and whether it can be trusted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.batching.base import Json, SplitError
from gateway.batching.composite import budget
from gateway.batching.composite.prompt import ids_for
from gateway.batching.composite.scanner import Key, Scanner, Value
from gateway.batching.composite.validation import conforms
from gateway.batching.tokens import estimate_tokens, upper_bound

_ID_TOKENS = 3


class Expected(NamedTuple):
    texts: Sequence[str]
    # None: each answer is text.
    schema: Json | None
    # The output limit of each caller, and of the call.
    limit: int | None
    call_limit: int | None


class Delta(NamedTuple):
    member: int
    text: str


class Done(NamedTuple):
    member: int
    # It ran past its caller's limit and was truncated there.
    truncated: bool = False


class RepeatedId(SplitError):
    def __init__(self, member: int) -> None:
        super().__init__("the reply repeats an id")
        self.member = member


class AnswerReader:
    """Text answers flow as they are written. Structured ones wait until they have been checked."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._max_chars = budget.allowed_chars(expected.limit)
        self._spent_tokens = 0
        self._members = {name: member for member, name in enumerate(ids_for(len(expected.texts)))}
        self._scanner = Scanner()
        self._seen: set[int] = set()
        self._member = 0
        # The current answer so far, and how much of it has gone out.
        self._written = ""
        self._sent_chars = 0
        self._ended = False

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
            elif isinstance(token, Value):
                self._spent_tokens += upper_bound(estimate_tokens(token.source)) + _ID_TOKENS
                yield from self._complete()
            elif not self._ended:
                yield from self._pass_on(token.text)

    def hit_limit(self) -> Iterator[Done]:
        """The call met its output limit. An answer that has had its own ends as it would alone."""
        limit = self._expected.limit
        flowing = self._sent_chars and not self._ended
        if flowing and limit is not None and upper_bound(estimate_tokens(self._written)) >= limit:
            self._ended = True
            yield Done(self._member, truncated=True)

    def _begin(self, name: str) -> None:
        member = self._members.get(name)
        if member is None:
            raise SplitError("the reply has an id that was not asked for")
        if member in self._seen:
            raise RepeatedId(member)
        self._seen.add(member)
        self._member, self._written, self._sent_chars, self._ended = member, "", 0, False

    @property
    def _item(self) -> str:
        return self._expected.texts[self._member].strip()

    def _pass_on(self, text: str) -> Iterator[Delta | Done]:
        self._written += text
        allowed = self._written[: self._max_chars]
        # It may yet turn out blank, a copy or cut short, and can be resent only while nothing has
        # gone out.
        if not self._sent_chars and (self._item.startswith(allowed.strip()) or self._lacks_room()):
            return
        if fresh := allowed[self._sent_chars :]:
            self._sent_chars = len(allowed)
            yield Delta(self._member, fresh)
        if len(allowed) < len(self._written):
            self._ended = True
            yield Done(self._member, truncated=True)

    def _lacks_room(self) -> bool:
        """Whether earlier answers may have used up output that was set aside for this one."""
        limit, call_limit = self._expected.limit, self._expected.call_limit
        needed = self._spent_tokens + budget.reserved_tokens(limit)
        return call_limit is not None and needed > call_limit

    def _complete(self) -> Iterator[Delta | Done]:
        if self._ended:
            return
        self._ended = True
        if not self._sent_chars:
            if self._written.strip() in ("", self._item) or self._is_too_long(self._written):
                return
            yield Delta(self._member, self._written)
        yield Done(self._member)

    def _is_too_long(self, text: str) -> bool:
        return self._max_chars is not None and len(text) > self._max_chars

    def _is_valid(self, answer: Value, schema: Json) -> bool:
        copied = type(answer.value) is str and answer.value.strip() == self._item
        too_long = self._is_too_long(" ".join(answer.source.split()))
        return not (copied or too_long) and conforms(answer.value, schema)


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
            elif not step.truncated:
                answers[step.member] = written[step.member]
    except RepeatedId as repeat:
        answers.pop(repeat.member, None)
    if not answers:
        raise SplitError("the reply has no usable answer")
    return answers
