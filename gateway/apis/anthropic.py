"""Anthropic's Messages API."""

from dataclasses import replace

from gateway.apis.base import Api
from gateway.apis.error_shapes import anthropic_error
from gateway.apis.usage import UsageFormat
from gateway.batching.base import Json
from gateway.batching.composite.messages import Messages
from gateway.batching.tokens import DEFAULT_OUTPUT_TOKENS


def _example(text: str, system: str | None) -> Json:
    required = {
        "max_tokens": DEFAULT_OUTPUT_TOKENS,
        "messages": [{"role": "user", "content": text}],
    }
    return required | ({"system": system} if system else {})


MESSAGES = Api(
    "/messages",
    operation="chat",
    output_limits=(("max_tokens",),),
    generates=True,
    usage=UsageFormat(
        (("usage",), ("message", "usage")), text_fields=("text", "thinking", "partial_json")
    ),
    error_shape=anthropic_error,
    example=_example,
    required_headers=(("anthropic-version", "2023-06-01"),),
    composite=Messages(),
)
_COUNT_TOKENS = Api("/messages/count_tokens", runs_model=False, error_shape=anthropic_error)

# Vertex AI and Bedrock name the model in the path, and have errors of their own.
_HOSTED = Api("", output_limits=MESSAGES.output_limits, generates=True, usage=MESSAGES.usage)

APIS = (
    MESSAGES,
    replace(_HOSTED, path="/models/{model}:rawPredict"),
    replace(_HOSTED, path="/models/{model}:streamRawPredict"),
    replace(_HOSTED, path="/model/{model}/invoke"),
    # Its events are binary, so the estimate stands.
    replace(_HOSTED, path="/model/{model}/invoke-with-response-stream", usage=UsageFormat()),
    Api("/model/{model}/count-tokens", runs_model=False),
    _COUNT_TOKENS,
    # vLLM's, which only applies the chat template.
    replace(_COUNT_TOKENS, path="/messages/render"),
    replace(_COUNT_TOKENS, path="/messages/batches{rest}", stateful=True, open_to_tenants=False),
)
