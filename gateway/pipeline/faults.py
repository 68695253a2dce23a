"""What to tell callers when a call fails."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from gateway.errors import GatewayError
from gateway.pipeline.request import Response
from gateway.upstream.faults import Fault

MAX_SHARED_ERROR_BYTES = 2**16
# What a failed request is charged at most. Were it free, a flood of them would keep its turn.
FAILED_TOKENS = 64

_NOT_WORD = re.compile(r"\\[nrt]|[\W_]+")
_SHORTEST_QUOTE, _QUOTE_LENGTH = 5, 16


class Failure(NamedTuple):
    """A merged call failed, and its members have not been told."""

    # None: it got a reply, but not one that answers these members.
    fault: Fault | None
    # It would do without what is optional in it.
    try_plain: bool = False
    # What to tell members who are given no call of their own, because it is an outage.
    outage: GatewayError | None = None


def tell_sdks_not_to_retry(reply: Response, fault: Fault) -> None:
    """SDKs retry every 429, but these would only be refused again."""
    if reply.status == 429 and fault is not Fault.RATE and not reply.header("x-should-retry"):
        reply.headers = [*reply.headers, ("X-Should-Retry", "false")]


def quotes_any(error: bytes, items: Iterable[Any]) -> bool:
    """Whether an error that should be about the key or the quota repeats an input all the same."""
    if len(error) > MAX_SHARED_ERROR_BYTES:
        return True
    try:
        text = json.dumps(json.loads(error), ensure_ascii=False)
    except (ValueError, RecursionError):
        text = error.decode(errors="replace")
    words = _NOT_WORD.sub("", text)
    openings = (_NOT_WORD.sub("", _text_of(item)[:256])[:_QUOTE_LENGTH] for item in items)
    return any(len(opening) >= _SHORTEST_QUOTE and opening in words for opening in openings)


def _text_of(item: Any) -> str:
    """A text or token list as it is; of a conversation, what its last message says."""
    while isinstance(item, dict | list) and item:
        if isinstance(item, dict):
            item = item.get("content") or item.get("text")
        elif isinstance(item[0], int):
            return str(item[:_QUOTE_LENGTH])
        else:
            item = item[-1]
    return item if isinstance(item, str) else ""
