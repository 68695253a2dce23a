"""Ollama's own API, whose counts stand at the top of a response or of a stream's last line."""

from dataclasses import replace

from gateway.apis import openai
from gateway.apis.base import READ, Api
from gateway.apis.error_shapes import flat_error
from gateway.apis.usage import UsageFormat
from gateway.batching.ollama import OllamaEmbed

_COUNTS = (("prompt_eval_count",), ("eval_count",))
_CHAT = Api(
    "/api/chat",
    operation="chat",
    output_limits=(("options", "num_predict"),),
    generates=True,
    usage=UsageFormat(_COUNTS, text_fields=("content", "response", "thinking")),
    error_shape=flat_error,
)

APIS = (
    _CHAT,
    replace(_CHAT, path="/api/generate", operation="text_completion"),
    Api(
        "/api/embed",
        operation="embeddings",
        usage=UsageFormat(_COUNTS),
        error_shape=flat_error,
        native=OllamaEmbed(),
    ),
    replace(openai.EMBEDDINGS, path="/api/embeddings", error_shape=flat_error),
    Api("/tags", READ, runs_model=False, lists_models=True),
    Api("/api/show", runs_model=False, open_to_tenants=False),
)
