"""Which native format a path belongs to."""

from gateway.formats.base import Format
from gateway.formats.chat_batch import ChatBatch
from gateway.formats.cohere import CohereEmbed
from gateway.formats.completions import Completions
from gateway.formats.embeddings import Embeddings
from gateway.formats.moderations import Moderations
from gateway.formats.ollama import OllamaEmbed
from gateway.formats.tei import TeiEmbed

# By how the path ends, so that Azure's deployment paths count. The first match wins.
NATIVE: tuple[tuple[str, Format], ...] = (
    ("/embeddings", Embeddings()),
    ("/chat/completions", ChatBatch()),
    ("/completions", Completions()),
    ("/moderations", Moderations()),
    ("/api/embed", OllamaEmbed()),
    ("/v2/embed", CohereEmbed()),
    ("/embed", TeiEmbed()),
)


def native_format(path: str) -> Format | None:
    return next((form for ending, form in NATIVE if path.endswith(ending)), None)
