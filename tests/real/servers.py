"""Starts the real servers and the gateway as child processes on loopback, and stops them."""

import contextlib
import hashlib
import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from tests.real import install
from tests.support.valkey import free_port

START_TIMEOUT_S = 180
SLOTS = 4
SLOT_TOKENS = 1024


def answers(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
        try:
            link.request("GET", path)
            return link.getresponse().status == 200
        except OSError:
            return False


@contextlib.contextmanager
def running(command, ready, env, log=None):
    """Runs `command` for the length of the block, which is entered once `ready()` is true."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(
            [str(part) for part in command], env=env, stdout=log or output, stderr=log or output
        )
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not ready():
                if child.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    pytest.fail(f"{command[0]} did not start\n{output.read()[-3000:]}")
                time.sleep(0.05)
            yield child
        finally:
            child.terminate()
            try:
                child.wait(10)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


class ServerUrl(str):
    """The URL of a running server, with the means to make that fail."""

    process: subprocess.Popen

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def model_server(command, **env):
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", port]
    with running(command, lambda: answers(port, "/health"), os.environ | env) as process:
        url = ServerUrl(f"http://127.0.0.1:{port}")
        url.process = process
        yield url


def from_conda(program):
    if not program.exists():
        pytest.skip(f"{program.name} is not installed: that needs micromamba on the PATH")
    return program


def llama_server(gguf, *options):
    # One thread: llama.cpp's threads spin, and slow to a crawl when they share busy cores.
    common = ["--threads", 1, "--parallel", SLOTS, "--offline", "--no-webui"]
    return model_server([from_conda(install.LLAMA_SERVER), "--model", gguf, *common, *options])


def llama_generator(*options):
    context = ["--ctx-size", SLOTS * SLOT_TOKENS]
    return llama_server(install.SMOL_GGUF, "--alias", "smol", *context, *options)


def llama_embedder():
    sizes = ["--ctx-size", 2048, "--batch-size", 2048, "--ubatch-size", 2048]
    return llama_server(install.MINILM_GGUF, "--alias", "minilm", "--embeddings", *sizes)


@contextlib.contextmanager
def ollama_embedder():
    program, port = from_conda(install.OLLAMA), free_port()
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
        env |= {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with running([program, "serve"], lambda: answers(port, "/"), env):
            import_minilm(port)
            yield f"http://127.0.0.1:{port}"


def import_minilm(port):
    """Through the API, since `ollama create` does not know this folder's architecture."""

    def post(path, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
            link.request("POST", path, body)
            response = link.getresponse()
            assert response.status < 300, response.read()

    files = {}
    names = f"{install.MODEL_FILES} special_tokens_map.json modules.json 1_Pooling/config.json"
    for name in names.split():
        content = (install.MINILM / name).read_bytes()
        files[name] = f"sha256:{hashlib.sha256(content).hexdigest()}"
        post(f"/api/blobs/{files[name]}", content)
    model = {"model": "minilm", "files": files, "parameters": {"num_thread": 1}, "stream": False}
    post("/api/create", json.dumps(model))


def infinity_embedder():
    return infinity_server(install.MINILM)


def infinity_server(folder):
    program = [install.TORCH / "bin/infinity_emb", "v2", "--url-prefix", "/v1"]
    model = ["--model-id", folder, "--served-model-name", folder.name]
    engine = ["--engine", "torch", "--device", "cpu", "--no-bettertransformer", "--no-model-warmup"]
    return model_server(
        [*program, *model, *engine],
        INFINITY_HOME=str(install.HOME / "infinity"),
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        # PyTorch is installed uncompiled, to save disk; this keeps the part that is used compiled.
        PYTHONDONTWRITEBYTECODE="",
        **install.NO_TELEMETRY,
    )


@contextlib.contextmanager
def gateway_process(**settings):
    port, admin_port = free_port(), free_port()
    settings |= {"listen": f"127.0.0.1:{port}", "admin_listen": f"127.0.0.1:{admin_port}"}
    env = {name: value for name, value in os.environ.items() if not name.startswith("BATCHGATE_")}
    env |= {f"BATCHGATE_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "gateway"]
    # Its log goes to stderr, where pytest shows it next to a failure.
    with running(command, lambda: answers(admin_port, "/readyz"), env, log=sys.stderr):
        yield f"http://127.0.0.1:{port}"
