"""Which composite format a path belongs to."""

from gateway.batching.base import Batcher
from gateway.batching.composite.chat import Chat
from gateway.batching.composite.messages import Messages

_CHAT = Chat()
_MESSAGES = Messages()


def composite_format(path: str) -> Batcher | None:
    if path.endswith("/chat/completions"):
        return _CHAT
    # OpenAI keeps the messages of a thread, or of a stored completion, under the same last word.
    *parents, last = path.split("/")
    if last == "messages" and parents[-2:-1] not in (["threads"], ["completions"]):
        return _MESSAGES
    return None
