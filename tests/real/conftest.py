import contextlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.real import install, servers

pytest.register_assert_rewrite("tests.real.clients")

# A fixed, generous wait, so that calls made together share a batch on a busy machine too.
WAIT_FOR_A_BATCH = {"adaptive": "false", "max_wait_ms": 1000}


@dataclass(frozen=True)
class Upstream:
    url: str
    kind: str


@pytest.fixture(scope="session", autouse=True)
def installed():
    if missing := install.missing_steps():
        pytest.exit(f"Not installed: {missing[0].what}. Run `make test-real`.", returncode=2)


@pytest.fixture(scope="session")
def smol():
    with servers.llama_generator() as url:
        yield Upstream(url, "llamacpp")


@pytest.fixture(scope="session")
def smol_with_tools():
    template = Path(__file__).with_name("tools.jinja")
    with servers.llama_generator("--chat-template-file", template) as url:
        yield Upstream(url, "llamacpp")


@pytest.fixture(scope="session")
def llama_minilm():
    with servers.llama_embedder() as url:
        yield Upstream(url, "llamacpp")


@pytest.fixture(scope="session")
def infinity():
    with servers.infinity_embedder() as url:
        yield Upstream(url, "generic")


@pytest.fixture(scope="session")
def infinity_classifier():
    with servers.infinity_server(install.SENTIMENT) as url:
        yield Upstream(url, "infinity")


@pytest.fixture(scope="session")
def ollama():
    with servers.ollama_embedder() as url:
        yield Upstream(url, "ollama")


@pytest.fixture(params=["llama_minilm", "infinity", "ollama"])
def embedder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start_gateway():
    """Starts a new gateway, so that nothing it learns about an upstream outlives the test."""
    with contextlib.ExitStack() as stack:

        def start(upstream, through=None, **settings):
            target = {"upstream_url": (through or upstream).url, "upstream_kind": upstream.kind}
            process = servers.gateway_process(**target | WAIT_FOR_A_BATCH | settings)
            return stack.enter_context(process)

        yield start
