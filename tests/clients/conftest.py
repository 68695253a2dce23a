import ipaddress
import os
import sys

import pytest

from tests.clients.model import SimulatedModel

# Before any client is imported.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}

_outside = []


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    try:
        is_local = host is None or ipaddress.ip_address(os.fsdecode(host)).is_loopback
    except ValueError:
        is_local = host == "localhost"
    if not is_local:
        _outside.append(host)
        raise OSError(f"the clients' tests use only loopback, not {host}")


sys.addaudithook(_refuse_other_hosts)


@pytest.fixture(autouse=True)
def stays_local(tmp_path, monkeypatch):
    """A client may swallow the refusal, so its attempt fails the test here."""
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    yield
    tried, _outside[:] = list(_outside), []
    assert not tried


@pytest.fixture(autouse=True)
def model(upstream):
    upstream.behave = SimulatedModel()
