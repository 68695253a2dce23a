"""What the rest of the gateway knows about a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from gateway.config.profiles import Profile

Json = dict[str, Any]

# An answer is short when its explicit output limit is at most this.
SHORT_TOKENS = 32

_decode = msgspec.json.Decoder().decode


class SplitError(Exception):
    """The reply cannot be divided with certainty. The message never quotes the reply."""


def parse_body(raw: bytes) -> Json | None:
    """A request's JSON object, or None if it is anything else. Large integers stay exact."""
    try:
        body = _decode(raw)
    except (ValueError, RecursionError):
        return None
    return body if type(body) is dict else None


@dataclass(slots=True)
class BatchInput:
    """One request, as its format sees it."""

    items: list[Any]
    # The body without its items. Jobs merge only if this and `variant` are equal.
    shared: Json
    # What else must match, such as the items' type.
    variant: str
    # Estimated input tokens of each item.
    sizes: list[int]
    # Estimated tokens that this job adds to a call, input and output.
    tokens: int
    # Estimated bytes that it adds to the reply.
    reply_bytes: int
    # Estimated tokens that a call costs once, however many jobs it holds: a shared prompt.
    base_tokens: int = 0
    stream: bool = False
    # False: merging would slow it down, so it merges only while a request limit holds it up.
    short: bool = True
    # What the format wants to remember of this one caller.
    extra: Any = None


class Part(NamedTuple):
    """One member's piece of a merged reply."""

    body: bytes
    # Its share of the upstream's token counts; None if the upstream gave none.
    input_tokens: int | None = None
    output_tokens: int = 0
    # Replacements for reply headers that count the whole call.
    headers: tuple[tuple[str, str], ...] = ()


class Piece(NamedTuple):
    """Bytes for one member's stream. After `last`, that member gets no more."""

    member: int
    data: bytes
    last: bool = False


class Demux(Protocol):
    """Turns one upstream stream into one stream per member.

    A member whose stream has not ended when the upstream's does, or when SplitError is raised, is
    resent alone if it has had no piece yet. Otherwise its stream is broken off.
    """

    def feed(self, chunk: bytes) -> list[Piece]: ...

    def end(self) -> list[Piece]:
        """The upstream's stream ended in good order."""


class MergedCall(ABC):
    """One upstream call that carries several jobs."""

    body: bytes
    # Appended to the members' path.
    path_suffix: str = ""

    @abstractmethod
    def split(self, raw: bytes, headers: Mapping[str, str]) -> Sequence[Part | None]:
        """One part per job, in order, from a 200 reply. None: resend that job alone.

        Raises SplitError if nothing in the reply can be trusted.
        """

    def demux(self) -> Demux:
        """For streamed jobs, in place of `split`."""
        raise SplitError("this format does not stream")

    def plain(self, status: int, error: bytes) -> bool:
        """Whether this error refuses something optional that `merge(plain=True)` leaves out."""
        return False


class Batcher(ABC):
    name: ClassVar[str]
    # The value of X-Batchgate-Mode on a merged reply.
    mode: ClassVar[Literal["native", "composite"]] = "native"
    # The same item always gives the same result and nothing is generated, so results may be
    # shared between equal items or cached, and a lost call may be sent again.
    repeatable: ClassVar[bool] = False

    @abstractmethod
    def recognise(self, body: Json, profile: Profile) -> BatchInput | None:
        """The job in this request, or None if it must go alone. Leaves `body` as it is."""

    @abstractmethod
    def merge(
        self,
        jobs: Sequence[BatchInput],
        tenants: Sequence[str],
        profile: Profile,
        *,
        plain: bool = False,
    ) -> MergedCall:
        """One call for these jobs. `tenants` names each job's tenant."""

    def token_budget(self, job: BatchInput, profile: Profile) -> int | None:
        """The most that `BatchInput.tokens` may add up to in a call that holds this input."""
        return profile.max_tokens
