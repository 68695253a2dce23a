"""Which native format a path belongs to."""

from gateway.formats.base import Format
from gateway.formats.embeddings import Embeddings

# By how the path ends, so that Azure's deployment paths count. The first match wins.
NATIVE: tuple[tuple[str, Format], ...] = (("/embeddings", Embeddings()),)


def native_format(path: str) -> Format | None:
    return next((form for ending, form in NATIVE if path.endswith(ending)), None)
