"""OpenAI's /embeddings, which most providers and servers also speak."""

from typing import Any

from gateway.batching.base import BatchInput, Json
from gateway.batching.details import Obstacle, Unbatchable
from gateway.batching.indexed import IndexedList
from gateway.batching.items import refuse_fields
from gateway.batching.lists import TOKENS_HEADER
from gateway.config.profiles import Profile

TEI_HEADERS = (TOKENS_HEADER, "x-compute-characters")

_USUAL_DIMENSIONS = 1536


def vector_bytes(dimensions: Any, *, packed: bool = False) -> int:
    """The expected size of one vector as JSON numbers, or packed as base64."""
    valid = type(dimensions) is int and 0 < dimensions <= 2**16
    numbers: int = dimensions if valid else _USUAL_DIMENSIONS
    return 64 + numbers * (6 if packed else 20)


class Embeddings(IndexedList):
    name = "embeddings"
    field = "input"
    result = "embedding"
    takes_tokens = True
    counted_headers = TEI_HEADERS

    def to_input(self, body: Json, profile: Profile) -> BatchInput:
        # Late chunking (Jina) embeds each item in the context of the others in its list.
        refuse_fields(body, "late_chunking")
        if "messages" in body:
            raise Unbatchable(Obstacle.FIELD, "messages")
        return super().to_input(body, profile)

    def row_bytes(self, shared: Json) -> int:
        packed = shared.get("encoding_format") == "base64"
        return vector_bytes(shared.get("dimensions"), packed=packed)
