"""Which format a path gets, and which profile a host gets."""

import pytest

from gateway.apis.registry import find_route
from gateway.config.profiles import profile_for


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
