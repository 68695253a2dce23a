"""Cohere's own API. Other servers have adopted its /rerank, each with its own usage."""

from dataclasses import replace

from gateway.apis import tei
from gateway.apis.base import Api, Native
from gateway.apis.error_shapes import cohere_error
from gateway.apis.usage import UsageFormat
from gateway.batching.cohere import CohereEmbed
from gateway.batching.lists import TOKENS_HEADER
from gateway.batching.scoring import Rerank

_BILLED = ("meta", "billed_units")
_EMBED = Api(
    "/v2/embed",
    operation="embeddings",
    usage=UsageFormat((_BILLED,), header=TOKENS_HEADER),
    error_shape=cohere_error,
    example=lambda text, _: {"texts": [text], "input_type": "search_document"},
    native=CohereEmbed(),
)

APIS = (
    _EMBED,
    # TEI's /embed also ends up here, when a proxy in front of it adds the version.
    replace(
        _EMBED,
        path="/v1/embed",
        example=tei.EMBED.example,
        native=tei.EMBED.native,
        native_on={"cohere": Native(CohereEmbed(), _EMBED.example)},
    ),
    Api(
        "/chat",
        output_limits=(("max_tokens",),),
        generates=True,
        # Version 1 whole and streamed, then version 2 whole and streamed.
        usage=UsageFormat(
            (
                *(_BILLED, ("response", *_BILLED)),
                *(("usage",), ("usage", "billed_units"), ("delta", "usage", "billed_units")),
            ),
            text_fields=("text", "arguments"),
        ),
    ),
    Api("/summarize", generates=True, usage=UsageFormat((_BILLED,))),
    Api("/v2/parse", usage=UsageFormat((_BILLED,))),
    Api(
        "/rerank",
        operation="rerank",
        usage=UsageFormat((("usage",), _BILLED, ("meta", "tokens")), header=TOKENS_HEADER),
        native_on={"vllm": Native(Rerank(), lambda text, _: {"query": text, "documents": [text]})},
    ),
)
