"""Which record a route gets, and which profile a host gets."""

import pytest

from gateway.apis.registry import APIS, find_route
from gateway.config.profiles import profile_for
from gateway.errors import Code


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/embeddings", "embeddings"),
        ("/openai/deployments/d/embeddings", "embeddings"),
        ("/openai/deployments/d/completions", "completions"),
        ("/openai/deployments/d/chat/completions", "chat_batch"),
        ("/v1/moderations", "moderations"),
        ("/api/embed", "ollama_embed"),
        ("/v2/embed", "cohere_embed"),
        ("/embed", "tei_embed"),
        ("/embed_sparse", None),
        ("/v1/chat/completions/batch", None),
        ("/v1/responses", None),
    ],
)
def test_a_path_is_matched_by_its_ending(path, name):
    assert getattr(find_route("POST", path).api.native, "name", None) == name


@pytest.mark.parametrize(
    ("setting", "host", "kind"),
    [
        ("auto", "API.OpenAI.com", "openai"),
        ("auto", "team.openai.azure.com", "azure"),
        ("auto", "api.openai.com.example.org", "generic"),
        ("vllm", "api.openai.com", "vllm"),
    ],
)
def test_the_host_decides_the_profile_unless_the_setting_does(setting, host, kind):
    assert profile_for(setting, host).kind == kind


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.path)
def test_a_record_is_found_by_its_own_path_and_no_other_shadows_it(api):
    path = api.path.format(model="m", id="x", rest="/x")
    assert all(find_route(method, path).api is api for method in api.methods)


@pytest.mark.parametrize(
    ("method", "path", "runs_model", "open_to_tenants"),
    [
        ("POST", "/v1/chat/completions/", True, True),
        ("POST", "/v1beta/openai/chat/completions", True, True),
        ("WEBSOCKET", "/v1/responses", True, True),
        ("GET", "/v1/models", False, True),
        ("GET", "/api/tags", False, True),
        ("POST", "/v1/messages/count_tokens", False, True),
        ("POST", "/tokenize", False, True),
        ("POST", "/v1beta/models/g:countTokens", False, True),
        ("OPTIONS", "/v1/chat/completions", False, False),
        ("GET", "/v1/chat/completions", False, False),
        ("GET", "/v1/responses/resp_1", False, False),
        ("GET", "/v1/batches/batch_1", False, False),
        ("POST", "/v1/messages/batches", False, False),
        ("POST", "/v1/files", False, False),
        ("DELETE", "/v1/models/m", False, False),
        ("POST", "/v1/threads/t/messages", False, False),
        ("POST", "/v1/something/new", True, False),
        # These only look like routes that run no model, or like ones that tenants may call.
        ("POST", "/v1/models", True, False),
        ("POST", "/v1/agents/x/tokenize", True, False),
        ("POST", "/v1/files/../chat/completions", True, False),
        ("POST", "/v1/files/%2e%2e/responses", True, False),
        ("POST", "/v1/chat/completions;/tokenize", True, False),
        ("POST", "/v1/threads/x/embeddings", True, False),
        ("POST", "/v1/myembeddings", True, False),
    ],
)
def test_only_a_certain_match_escapes_the_limits_or_gets_a_held_key(
    method, path, runs_model, open_to_tenants
):
    route = find_route(method, path)
    assert (route.api.runs_model, route.open_to_tenants) == (runs_model, open_to_tenants)


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/v1beta/models/gemini-2.5-pro:generateContent", "gemini-2.5-pro"),
        ("/v1beta/models/gemini-2.5-pro%3AstreamGenerateContent", "gemini-2.5-pro"),
        ("/v1/projects/p/locations/l/publishers/google/models/g:embedContent", "g"),
        ("/openai/deployments/my-gpt/chat/completions", "my-gpt"),
        ("/openai/deployments/my-gpt/something/new", "my-gpt"),
        ("/v1/chat/completions", ""),
    ],
)
def test_a_model_is_read_from_the_path(path, model):
    assert find_route("POST", path).model == model


OPENAI = {"message": "full", "type": "rate_limit_error", "param": None, "code": "queue_full"}
ANTHROPIC = {"type": "rate_limit_error", "message": "full", "code": "queue_full"}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/embeddings", {"error": OPENAI}),
        ("POST", "/unknown", {"error": OPENAI}),
        ("POST", "/v1/messages", {"type": "error", "error": ANTHROPIC}),
        ("GET", "/v1/messages/batches/b", {"type": "error", "error": ANTHROPIC}),
        ("POST", "/v2/embed", {"message": "full", "code": "queue_full"}),
        ("POST", "/embed", {"error": "full", "error_type": "queue_full"}),
        ("POST", "/api/chat", {"error": "full", "error_type": "queue_full"}),
    ],
)
def test_an_error_has_the_shape_of_its_api(method, path, body):
    assert find_route(method, path).api.error_shape(Code.queue_full, "full") == body


@pytest.mark.parametrize(
    ("kind", "path", "header"),
    [
        ("openai", "/v1/embeddings", ("Authorization", "Bearer k")),
        ("azure", "/openai/deployments/d/embeddings", ("api-key", "k")),
        ("anthropic", "/v1/messages", ("x-api-key", "k")),
        ("gemini", "/v1beta/models/g:generateContent", ("x-goog-api-key", "k")),
        ("gemini", "/v1beta/openai/chat/completions", ("Authorization", "Bearer k")),
    ],
)
def test_a_held_key_goes_in_the_header_that_the_route_reads(kind, path, header):
    assert find_route("POST", path).api.key_header(profile_for(kind, ""), "k") == header


@pytest.mark.parametrize("path", ["/files/v1/embeddings", "/batches/v1/chat/completions"])
def test_a_prefix_that_is_also_a_storage_route_exempts_nothing(path):
    assert find_route("POST", path).api.runs_model
