"""OpenAI's API, which Azure, most providers and most servers also speak."""

from dataclasses import replace

from gateway.apis.base import GEMINI_KEY, READ, WEBSOCKET, Api, SocketEvents
from gateway.apis.gemini import GEMINI_TOTALS
from gateway.apis.usage import UsageFormat
from gateway.batching.base import Json
from gateway.batching.chat_batch import ChatBatch
from gateway.batching.completions import Completions
from gateway.batching.composite.chat import Chat
from gateway.batching.composite.responses import Responses
from gateway.batching.embeddings import Embeddings
from gateway.batching.moderations import Moderations

OUTPUT_LIMITS = (("max_completion_tokens",), ("max_tokens",), ("max_output_tokens",))
# Groq puts a stream's usage under a name of its own.
_CHOICES_USAGE = UsageFormat(
    (("usage",), ("x_groq", "usage")),
    text_fields=("content", "text", "arguments", "reasoning", "reasoning_content"),
)


def _chat_example(text: str, system: str | None) -> Json:
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": [*first, {"role": "user", "content": text}]}


def _responses_example(text: str, system: str | None) -> Json:
    return {"input": text, "store": False} | ({"instructions": system} if system else {})


CHAT = Api(
    "/chat/completions",
    operation="chat",
    output_limits=OUTPUT_LIMITS,
    generates=True,
    usage=_CHOICES_USAGE,
    example=_chat_example,
    native=ChatBatch(),
    composite=Chat(),
)
COMPLETIONS = Api(
    "/completions",
    operation="text_completion",
    output_limits=(("max_tokens",), ("n_predict",)),
    generates=True,
    usage=_CHOICES_USAGE,
    example=lambda text, _: {"prompt": text},
    native=Completions(),
)
EMBEDDINGS = Api("/embeddings", operation="embeddings", native=Embeddings())
RESPONSES = Api(
    "/responses",
    operation="chat",
    stateful=True,
    output_limits=(("max_output_tokens",), ("response", "max_output_tokens")),
    generates=True,
    usage=UsageFormat((("usage",), ("response", "usage")), text_fields=("delta",)),
    example=_responses_example,
    composite=Responses(),
)

_SOCKET = replace(RESPONSES, methods=frozenset({WEBSOCKET}), composite=None)
_REALTIME_EVENTS = SocketEvents("response.create", "response.created", frozenset({"response.done"}))
_RESPONSES_EVENTS = _REALTIME_EVENTS._replace(
    ended=frozenset({"response.completed", "response.incomplete", "response.failed"}),
    error_ends_response=True,
)
# The last is Mistral's.
_REALTIME = ("/realtime", "/realtime/translations", "/audio/transcriptions/realtime")
_MODELS = Api("/models", READ, runs_model=False, key_headers=GEMINI_KEY)
_STORED = Api("", runs_model=False, stateful=True, open_to_tenants=False, key_headers=GEMINI_KEY)
_STORAGE = (
    *("/files{rest}", "/uploads{rest}", "/batches{rest}", "/conversations/{id}/items"),
    *("/responses/{id}/cancel", "/fine_tuning{rest}"),
    *("/threads/{id}/messages", "/chat/completions/{id}/messages"),
)

APIS = (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RESPONSES,
    replace(RESPONSES, path="/responses/compact", composite=None),
    Api("/decisions", usage=UsageFormat(renamed=GEMINI_TOTALS), key_headers=GEMINI_KEY),
    Api("/content_provenance_checks"),
    Api("/moderations", operation="moderations", native=Moderations()),
    *(Api(f"/audio/{name}") for name in ("speech", "transcriptions", "translations")),
    *(Api(f"/images/{name}") for name in ("generations", "edits", "variations")),
    replace(_SOCKET, socket_events=_RESPONSES_EVENTS),
    *(replace(_SOCKET, path=path, socket_events=_REALTIME_EVENTS) for path in _REALTIME),
    Api("/responses/input_tokens", runs_model=False),
    # Gemini's native API has routes by these names too.
    replace(_MODELS, lists_models=True),
    replace(_MODELS, path="/models/{model}"),
    *(replace(_STORED, path=path) for path in _STORAGE),
)
