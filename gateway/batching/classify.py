"""Text classification on vLLM, SGLang and Infinity, which share a request but not a reply."""

from gateway.batching.base import BatchInput, Json
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.indexed import IndexedList
from gateway.batching.items import require_list
from gateway.batching.positional import PositionalList
from gateway.config.profiles import Profile

# A few dozen classes. The gateway learns the real size from the first reply.
LABELS_BYTES = 1024


class SglangClassify(IndexedList):
    """SGLang takes one list of tokens, but no list of those."""

    name = "classify"
    field = "input"
    result = "probs"

    def row_bytes(self, shared: Json) -> int:
        return LABELS_BYTES


class VllmClassify(SglangClassify):
    takes_tokens = True

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        if "messages" in body:
            raise Unbatchable(Obstacle.FIELD, "messages")
        return super().to_input(body, profile)


class InfinityClassify(PositionalList):
    name = "infinity_classify"
    field = "input"
    results, opening = "data", b"["

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        require_list(body, self.field)
        return super().to_input(body, profile)

    def row_bytes(self, shared: Json) -> int:
        return LABELS_BYTES
