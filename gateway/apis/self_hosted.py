"""The routes that vLLM, SGLang, llama.cpp and Infinity add to OpenAI's."""

from dataclasses import replace

from gateway.apis import openai
from gateway.apis.base import Api, Native
from gateway.apis.usage import UsageFormat
from gateway.batching.base import Json
from gateway.batching.classify import InfinityClassify, SglangClassify, VllmClassify
from gateway.batching.lists import TOKENS_HEADER
from gateway.batching.scoring import Score

# SGLang's, then Cohere's for the routes that have the same name there.
_META = UsageFormat((("usage",), ("meta_info",), ("meta", "billed_units")), sums_lists=True)
_LLAMACPP_COMPLETION = Api(
    "/completion",
    operation="text_completion",
    output_limits=(("n_predict",), ("max_tokens",)),
    generates=True,
    usage=UsageFormat(
        (("tokens_evaluated",), ("tokens_predicted",)),
        text_fields=("content",),
        renamed={"tokens_evaluated": "input_tokens", "tokens_predicted": "output_tokens"},
        sums_lists=True,
    ),
)
# These only tokenize, or apply a chat template.
_NO_MODEL = (
    *("/tokenize", "/detokenize", "/apply-template", "/chat/completions/input_tokens"),
    *("/chat/completions/render", "/completions/render", "/responses/render"),
    *("/chat/render", "/chat/completions/derender", "/completions/derender"),
)


def _texts_example(text: str, system: str | None) -> Json:
    return {"input": [text]}


_CLASSIFIERS = {
    "vllm": Native(VllmClassify(), _texts_example),
    "infinity": Native(InfinityClassify(), _texts_example),
}
_SCORE = Native(Score(), lambda text, _: {"text_1": text, "text_2": text})

APIS = (
    replace(openai.CHAT, path="/chat/completions/batch", operation="", native=None, composite=None),
    Api(
        "/generate",
        output_limits=(
            ("sampling_params", "max_new_tokens"),
            ("sampling_params", "max_tokens"),
            ("max_tokens",),
        ),
        generates=True,
        usage=_META,
    ),
    Api("/vertex_generate", generates=True),
    Api("/encode", operation="embeddings", usage=_META),
    Api("/classify", usage=_META, native_on=_CLASSIFIERS),
    # SGLang's /classify, without the version, is another API.
    Api(
        "/v1/classify",
        usage=_META,
        native_on=_CLASSIFIERS | {"sglang": Native(SglangClassify(), _texts_example)},
    ),
    Api("/score", native_on={"vllm": _SCORE}),
    *map(Api, ("/generative_scoring", "/pooling", "/systemone")),
    # SageMaker's one route, which serves whatever the model does.
    Api(
        "/invocations",
        output_limits=openai.OUTPUT_LIMITS,
        usage=UsageFormat(header=TOKENS_HEADER),
    ),
    _LLAMACPP_COMPLETION,
    replace(_LLAMACPP_COMPLETION, path="/infill"),
    Api("/embedding", operation="embeddings"),
    Api("/reranking", operation="rerank"),
    *(Api(path, runs_model=False) for path in _NO_MODEL),
)
