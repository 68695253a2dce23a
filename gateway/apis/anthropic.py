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

APIS = (
    MESSAGES,
    _COUNT_TOKENS,
    replace(_COUNT_TOKENS, path="/messages/batches{rest}", stateful=True, open_to_tenants=False),
)
