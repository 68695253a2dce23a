"""Google's own Gemini API, also served by Vertex AI. Most routes name the model in the path."""

from dataclasses import replace

from gateway.apis.base import GEMINI_KEY, Api, Native
from gateway.apis.usage import UsageFormat
from gateway.batching.base import Json
from gateway.batching.gemini import GeminiBatchEmbed, GeminiEmbed

_EMBED = Api(
    "/models/{model}:embedContent",
    usage=UsageFormat((("usageMetadata",),), text_fields=("text",)),
    key_headers=GEMINI_KEY,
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
_COUNT = replace(_EMBED, path="/models/{model}:countTokens", runs_model=False)
GEMINI_TOTALS = {f"total_{part}_tokens": f"{part}_tokens" for part in ("input", "output", "cached")}
_INTERACTION_USAGE = UsageFormat(
    (("usage",), ("interaction", "usage")), text_fields=("text",), renamed=GEMINI_TOTALS
)


def _embed_example(text: str, system: str | None) -> Json:
    return {"content": {"parts": [{"text": text}]}}


def _batch_example(text: str, system: str | None) -> Json:
    return {"requests": [_embed_example(text, system)]}


APIS = (
    *(
        replace(_GENERATE, path=f"/{collection}/{{model}}:{verb}")
        for collection in ("models", "tunedModels", "endpoints")
        for verb in ("generateContent", "streamGenerateContent")
    ),
    replace(_EMBED, native_on={"gemini": Native(GeminiEmbed(), _embed_example)}),
    replace(
        _EMBED,
        path="/models/{model}:batchEmbedContents",
        native_on={"gemini": Native(GeminiBatchEmbed(), _batch_example)},
    ),
    replace(_EMBED, path="/models/{model}:predict", usage=UsageFormat()),
    _COUNT,
    replace(_COUNT, path="/models/{model}:computeTokens"),
    replace(_GENERATE, path="/interactions", stateful=True, usage=_INTERACTION_USAGE),
)
