"""Which tenant a key belongs to, and where a key that the gateway holds may be used."""

import hmac
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from gateway.config.file import Config, key_digest

_NAME = r"[\w-][\w.:@-]*"
# Only known prefixes count: by its ending alone, /v1/threads/x/messages would pass.
_PREFIX = rf"(/openai/deployments/{_NAME}|(/(?!v\d)[a-z]+)?/v\d[a-z0-9]*(/openai)?|/openai|/api)?"
_INFERENCE = re.compile(
    _PREFIX + r"/(embeddings|embed|embed_sparse|moderations|completions|chat/completions(/batch)?"
    r"|chat|generate|responses|messages(/count_tokens)?|rerank|score|classify|predict|tokenize"
    r"|audio/(speech|transcriptions|translations)|images/(generations|edits|variations)"
    rf"|models/{_NAME}:(generateContent|streamGenerateContent|embedContent|batchEmbedContents))",
    re.ASCII,
)
_MODEL_LIST = re.compile(_PREFIX + rf"/(models(/{_NAME}){{0,2}}|tags)", re.ASCII)
_LIVE_INFERENCE = re.compile(_PREFIX + r"/(realtime|responses)", re.ASCII)
# Servers differ on what these mean, so a path with one may not go where it seems to.
_AMBIGUOUS = re.compile(r"/\.\.?(/|$)|//|[\\;%?#\x00-\x20]")
_SELECTOR = 8


class Keyring:
    def __init__(self, config: Config) -> None:
        # The start of a digest finds the candidates, and says nothing about any key.
        self._keys: dict[str, list[tuple[str, str]]] = {}
        for name, tenant in config.tenants.items():
            for digest in tenant.key_sha256:
                self._keys.setdefault(digest[:_SELECTOR], []).append((digest, name))

    def owner(self, header_value: str) -> str | None:
        digest = key_digest(bare_key(header_value))
        candidates = self._keys.get(digest[:_SELECTOR], ())
        return next(
            (name for known, name in candidates if hmac.compare_digest(known, digest)), None
        )


def bare_key(header_value: str) -> str:
    scheme, _, key = header_value.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else header_value.strip()


def may_use_held_key(
    method: str, raw_path: str, allowed: Sequence[str], *, websocket: bool
) -> bool:
    path = unquote(raw_path)
    if _AMBIGUOUS.search(path):
        return False
    path = path.removesuffix("/")
    if any(
        fnmatchcase(path, pattern) or path.startswith(pattern.rstrip("/") + "/")
        for pattern in allowed
    ):
        return True
    if websocket:
        return bool(_LIVE_INFERENCE.fullmatch(path))
    # The same paths that generate on POST list stored results on GET.
    pattern = {"POST": _INFERENCE, "GET": _MODEL_LIST, "HEAD": _MODEL_LIST}.get(method)
    return bool(pattern and pattern.fullmatch(path))
