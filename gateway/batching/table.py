"""Which native format a path belongs to."""

from gateway.batching.base import Batcher
from gateway.batching.chat_batch import ChatBatch
from gateway.batching.cohere import CohereEmbed
from gateway.batching.completions import Completions
from gateway.batching.embeddings import Embeddings
from gateway.batching.moderations import Moderations
from gateway.batching.ollama import OllamaEmbed
from gateway.batching.tei import TeiEmbed

# By how the path ends, so that Azure's deployment paths count. The first match wins.
NATIVE: tuple[tuple[str, Batcher], ...] = (
    ("/embeddings", Embeddings()),
    ("/chat/completions", ChatBatch()),
    ("/completions", Completions()),
    ("/moderations", Moderations()),
    ("/api/embed", OllamaEmbed()),
    ("/v2/embed", CohereEmbed()),
    ("/embed", TeiEmbed()),
)


def native_format(path: str) -> Batcher | None:
    return next((batcher for ending, batcher in NATIVE if path.endswith(ending)), None)
