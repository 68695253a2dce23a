"""Google's own Gemini API, which names the model in the path."""

from dataclasses import replace

from gateway.apis.base import Api
from gateway.apis.usage import UsageFormat

_EMBED = Api(
    "/models/{model}:embedContent",
    usage=UsageFormat((("usageMetadata",),), text_fields=("text",)),
    # These routes take a bearer token for an OAuth one.
    key_headers={"gemini": "x-goog-api-key"},
)
_GENERATE = replace(
    _EMBED,
    path="/models/{model}:generateContent",
    operation="generate_content",
    output_limits=(
        ("generationConfig", "maxOutputTokens"),
        ("generation_config", "max_output_tokens"),
    ),
    generates=True,
)

APIS = (
    _GENERATE,
    replace(_GENERATE, path="/models/{model}:streamGenerateContent"),
    _EMBED,
    replace(_EMBED, path="/models/{model}:batchEmbedContents"),
    replace(_EMBED, path="/models/{model}:countTokens", runs_model=False, open_to_tenants=False),
)
