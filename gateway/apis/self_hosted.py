"""The routes that vLLM, SGLang and llama.cpp add to OpenAI's."""

from dataclasses import replace

from gateway.apis import openai
from gateway.apis.base import Api
from gateway.apis.usage import UsageFormat

APIS = (
    replace(openai.CHAT, path="/chat/completions/batch", operation="", native=None, composite=None),
    Api(
        "/generate",
        output_limits=(("sampling_params", "max_new_tokens"), ("max_tokens",)),
        generates=True,
        # SGLang's, then Cohere's.
        usage=UsageFormat((("usage",), ("meta_info",), ("meta", "billed_units"))),
    ),
    Api("/score"),
    Api("/classify"),
    Api("/tokenize", runs_model=False),
    Api("/detokenize", runs_model=False, open_to_tenants=False),
)
