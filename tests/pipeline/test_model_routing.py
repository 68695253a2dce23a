"""A request goes to its model's upstream, wherever it names the model."""

import brotli
import pytest

from gateway.upstream.encodings import zstd
from tests.support.upstream import SimulatedUpstream

AUDIO, CHAT = "/v1/audio/transcriptions", "/v1/chat/completions"
JSON = b'{"model": "code-7b", "messages": [{"role": "user", "content": "a"}]}'
MODEL = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\ncode-7b\r\n'
FILE = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n%s\r\n' % bytes(500_000)
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
REQUESTS = {
    "Gemini's path": ("/v1beta/models/code-7b:generateContent", b"{}", {}),
    "Azure's path": ("/openai/deployments/code-7b/embeddings", b'{"input": "a"}', {}),
    "before the file": (AUDIO, MODEL + FILE + b"--b--\r\n", MULTIPART),
    "after the file": (AUDIO, FILE + MODEL + b"--b--\r\n", MULTIPART),
    "urlencoded": (
        *(AUDIO, b"url=a&model=code%2D7b"),
        {"Content-Type": "application/x-www-form-urlencoded"},
    ),
    "zstd": (CHAT, zstd.compress(JSON), {"Content-Encoding": "zstd"}),
    "br": (CHAT, brotli.compress(JSON), {"Content-Encoding": "br"}),
}


@pytest.fixture
async def code():
    async with SimulatedUpstream() as server:
        yield server


@pytest.fixture
def config(code):
    restricted = '[tenants.restricted]\nupstreams = ["default"]'
    return f'[upstreams.code]\nurl = "{code.url}"\nmodels = ["code-*"]\n{restricted}'


@pytest.mark.parametrize("name", REQUESTS)
async def test_the_model_decides_the_upstream_and_who_may_call(
    launch, upstream, code, config, name
):
    (path, body, headers), replica = REQUESTS[name], await launch(config)
    refused = await replica.send(path, body, headers=headers, tenant="restricted")
    assert refused.error == (403, "not_allowed")
    assert (await replica.send(path, body, headers=headers)).status == 200
    # The simulated upstream removes the content encoding.
    assert [call.raw for call in code.calls] == [JSON if "Content-Encoding" in headers else body]
    assert not upstream.calls


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        (CHAT, JSON, {"Content-Encoding": "unknown"}),
        (AUDIO, FILE * 4 + MODEL + b"--b--", MULTIPART),
    ],
    ids=["unknown encoding", "after a file too large to hold"],
)
async def test_a_model_that_cannot_be_read_is_refused_only_to_a_restricted_tenant(
    launch, upstream, config, path, body, headers
):
    replica = await launch(config, max_body_mb=1)
    refused = await replica.send(path, body, headers=headers, tenant="restricted")
    assert refused.error == (403, "not_allowed")
    assert (await replica.send(path, body, headers=headers)).status == 200
    assert [call.raw for call in upstream.calls] == [body]
