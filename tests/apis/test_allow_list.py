"""The routes that the providers' SDKs call, and that the servers serve."""

import json

import pytest

from gateway.apis.registry import find_route
from gateway.apis.usage import UsageReader

VERTEX = "/v1beta1/projects/p/locations/l"
INFERENCE = f"""
    /v1/responses/compact /v1/decisions /v1/systemone /v1beta/interactions
    /v1beta/models/m:predict /v1beta/tunedModels/m:generateContent
    {VERTEX}/publishers/google/models/m:streamGenerateContent {VERTEX}/endpoints/1:generateContent
    {VERTEX}/publishers/anthropic/models/m@1:rawPredict {VERTEX}/endpoints/openapi/chat/completions
    /v1/publishers/google/models/m:predict
    /v1/fim/completions /v1/agents/completions /v1/chat/moderations /v1/chat/classifications
    /v1/classifications /v1/ocr /models/chat/completions /providers/mistral/azure/ocr
    /v1/summarize /v2/parse /v2/audio/transcriptions /v1/multimodalembeddings
    /v1/contextualizedembeddings /pooling /invocations /inference/v1/generate /encode
    /embed_all /similarity /completion /infill /embedding /v1/reranking
"""
COUNTING = f"""
    /v1/responses/input_tokens /v1/chat/completions/input_tokens /v1beta/models/m:countTokens
    {VERTEX}/publishers/google/models/m:computeTokens /v1/detokenize /decode /apply-template
    /v1/chat/completions/render /v1/messages/render /cohere/v2/chat/render
"""
CLOSED = f"""
    /v1/conversations /v1/agents /v1/agents/automations/a/invocations /v1/videos /v1/audio/voices
    /v1/realtime/client_secrets /v1beta/cachedContents /v1beta/interactions/i/cancel
    /v1beta/models/m:predictLongRunning /v1beta/models/m:batchGenerateContent /v1/embed-jobs
    {VERTEX}/endpoints/1:deployModel {VERTEX}/publishers/google/chat/completions
    {VERTEX}/datasets/d/models/m:predict /api/show /api/create /v1/load_lora_adapter /slots/0
    /models/load /update_weights /pause
"""


@pytest.mark.parametrize("path", (INFERENCE + COUNTING).split())
def test_inference_and_counting_are_open_and_only_inference_is_limited(path):
    route = find_route("POST", path)
    assert (route.open_to_tenants, route.api.runs_model) == (True, path in INFERENCE.split())


@pytest.mark.parametrize("path", CLOSED.split())
def test_stored_and_administrative_state_is_closed(path):
    assert not any(find_route(method, path).open_to_tenants for method in ("POST", "DELETE"))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/infill", {"n_predict": 7}),
        ("/inference/v1/generate", {"sampling_params": {"max_tokens": 7}}),
        ("/v1beta/interactions", {"generation_config": {"max_output_tokens": 7}}),
    ],
)
def test_the_output_limit_is_found(path, fields):
    assert find_route("POST", path).api.estimate(b"", fields).output_tokens == 7


@pytest.mark.parametrize(
    ("path", "document", "expected"),
    [
        ("/completion", {"tokens_evaluated": 5, "tokens_predicted": 3}, (5, 3)),
        ("/completion", [{"tokens_evaluated": 5, "tokens_predicted": 3}] * 2, (10, 6)),
        ("/encode", [{"meta_info": {"prompt_tokens": count}} for count in (2, 3)], (5, 0)),
        (
            "/v1beta/interactions",
            {"usage": {"total_input_tokens": 5, "total_output_tokens": 3, "total_tokens": 10}},
            (5, 5),
        ),
        ("/v1/summarize", {"meta": {"billed_units": {"input_tokens": 5}}}, (5, 0)),
        ("/encode", [{"embedding": [0.5] * 9999, "meta_info": {"prompt_tokens": 2}}] * 9, None),
    ],
)
def test_usage_is_read_in_the_routes_own_words(path, document, expected):
    reader = UsageReader(find_route("POST", path).api.usage, {})
    reader.feed(json.dumps(document).encode())
    usage = reader.finish()
    assert (usage and usage[:2]) == expected
