"""Ollama's /api/embed."""

from gateway.batching.base import Json
from gateway.batching.embeddings import vector_bytes
from gateway.batching.positional import PositionalList
from gateway.batching.usage import Usage, read_usage


class OllamaEmbed(PositionalList):
    name = "ollama_embed"
    field = "input"
    results, opening = "embeddings", b"["
    # The durations are not shared out: every member waited for the whole call.
    counted = "prompt_eval_count"

    def row_bytes(self, shared: Json) -> int:
        return vector_bytes(shared.get("dimensions"))

    def usage_in(self, counts: Json) -> Usage | None:
        return read_usage(counts)
