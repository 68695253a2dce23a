"""The batcher interface, and the values that cross it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from gateway.batching.details import Unbatchable
from gateway.batching.tokens import safely_under
from gateway.batching.usage import Usage
from gateway.config.profiles import Profile

Json = dict[str, Any]

# An answer is short when its explicit output limit is at most this.
SHORT_TOKENS = 32

_decode = msgspec.json.Decoder().decode


class SplitError(Exception):
    """The reply cannot be divided with certainty. The message never quotes the reply."""


class BrokenResult(SplitError):
    """The reply holds an error or an empty result, which says nothing about the call's size."""


def parse_body(raw: bytes) -> Json | None:
    """A request's JSON object, or None if it is anything else. Large integers stay exact."""
    try:
        body = _decode(raw)
    except (ValueError, RecursionError):
        return None
    return body if type(body) is dict else None


class BatchInput(msgspec.Struct):
    """The batchable part of one request: its items, and what others must match to join it."""

    items: list[Any]
    # The body without its items. Inputs merge only if this and `variant` are equal.
    shared: Json
    # What else must match, such as the items' type.
    variant: str
    # Estimated input tokens of each item.
    sizes: list[int]
    # Estimated tokens that this input adds to a call, input and output.
    tokens: int
    # Estimated bytes that it adds to the reply.
    reply_bytes: int
    # Estimated tokens that a call costs once, however many inputs it holds: a shared prompt.
    base_tokens: int = 0
    stream: bool = False
    # False: merging would slow it down, so it merges only while a request limit holds it up.
    short: bool = True
    # What the batcher wants to remember of this one caller.
    extra: Any = None
    # The fields that IGNORE_FIELDS took out of its body, if there were any.
    ignored: Json | None = None

    def estimate(self, batch_size: int) -> Usage:
        """Its part of a call that holds this many inputs."""
        own = sum(self.sizes)
        return Usage(own + self.base_tokens // batch_size, self.tokens - own, estimated=True)


class Part(msgspec.Struct):
    """One member's share of a merged response."""

    body: bytes
    # Its share of the upstream's token counts; None if the upstream gave none.
    usage: Usage | None = None
    # Replacements for reply headers that count the whole call.
    headers: tuple[tuple[str, str], ...] = ()


class StreamChunk(NamedTuple):
    """Bytes for one member's stream. After `last`, that member gets no more."""

    member: int
    data: bytes
    last: bool = False


class Demux(Protocol):
    """Turns one upstream stream into one stream per member.

    A member whose stream has not ended when the upstream's does, or when SplitError is raised, is
    resent alone if it has had no chunk yet. Otherwise its stream is broken off.
    """

    def feed(self, chunk: bytes) -> list[StreamChunk]: ...

    def end(self) -> list[StreamChunk]:
        """The upstream's stream ended in good order."""


class MergedCall(ABC):
    """One upstream call that carries several inputs."""

    body: bytes
    # For a call that goes to another route than its members would: from their path to its own.
    reroute: Callable[[str], str] | None = None
    # From that other route, these mean that the upstream does not serve it.
    no_route_statuses: tuple[int, ...] = (404, 405, 501)
    # False until the upstream has shown that it numbers the choices of a stream by their prompts.
    numbers_choices: bool = True

    @abstractmethod
    def split(self, raw: bytes, headers: Mapping[str, str]) -> Sequence[Part | None]:
        """One part per input, in order, from a 200 reply. None: resend that input alone.

        Raises SplitError if nothing in the reply can be trusted.
        """

    def demux(self) -> Demux:
        """For streamed inputs, in place of `split`."""
        raise SplitError("this batcher does not stream")

    def refuses_optional_fields(self, status: int, error: bytes) -> bool:
        """Whether this error refuses something optional that `merge(minimal=True)` leaves out."""
        return False


class Batcher(ABC):
    """One way to merge the requests of an API."""

    name: ClassVar[str]
    # The value of X-Batchgate-Mode on a merged reply.
    mode: ClassVar[Literal["native", "composite"]] = "native"
    # The same item always gives the same result and nothing is generated, so results may be
    # shared between equal items or cached, and a lost call may be sent again.
    idempotent: ClassVar[bool] = False
    # Lower-case request headers that a merged call would ignore, so their requests go alone.
    lone_headers: ClassVar[frozenset[str]] = frozenset()

    def works_on(self, profile: Profile) -> bool:
        """False if it recognises nothing for this kind of upstream, so nothing need be parsed."""
        return True

    def for_model(self, model: str) -> "Batcher":
        """The batcher for a path that names this model."""
        return self

    def read_request(self, body: Json, profile: Profile) -> BatchInput:
        """The input in this request, without the fields that are ignored. Raises Unbatchable."""
        if not profile.ignored_fields:
            return self.to_input(body, profile)
        batch_input = self.to_input(self.without_ignored(body, profile.ignored_fields), profile)
        ignored = {name: body[name] for name in sorted(profile.ignored_fields) if name in body}
        batch_input.ignored = ignored or None
        return batch_input

    def recognise(self, body: Json, profile: Profile) -> BatchInput | None:
        """As `read_request`, for a caller that need not know why a request must go alone."""
        try:
            return self.read_request(body, profile)
        except Unbatchable:
            return None

    def without_ignored(self, body: Json, ignored: frozenset[str]) -> Json:
        """A new body, as `to_input` is to see it."""
        return {name: value for name, value in body.items() if name not in ignored}

    @abstractmethod
    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        """Leaves `body` as it is. Raises Unbatchable, with the cause, if it must go alone."""

    @abstractmethod
    def merge(
        self,
        inputs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        minimal: bool = False,
    ) -> MergedCall:
        """One call for these inputs. `tenants` names each input's tenant.

        With `minimal`, the call leaves out the optional fields that the gateway would add.
        """

    def token_budget(self, batch_input: BatchInput, profile: Profile) -> int | None:
        """The most that `BatchInput.tokens` may add up to in a call that holds this input."""
        cap = profile.max_tokens
        return safely_under(cap) if cap and batch_input.variant != "tokens" else cap
