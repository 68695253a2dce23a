"""Starts the real servers and the gateway as child processes on loopback, and stops them."""

import contextlib
import http.client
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


def llama_server(gguf, *options):
    # One thread: llama.cpp's threads spin, and slow to a crawl when they share busy cores.
    common = ["--threads", 1, "--parallel", SLOTS, "--offline", "--no-webui"]
    return model_server([install.LLAMA / "bin/llama-server", "--model", gguf, *common, *options])


def llama_generator():
    return llama_server(install.SMOL_GGUF, "--alias", "smol", "--ctx-size", SLOTS * SLOT_TOKENS)


def llama_embedder():
    sizes = ["--ctx-size", 2048, "--batch-size", 2048, "--ubatch-size", 2048]
    return llama_server(install.MINILM_GGUF, "--alias", "minilm", "--embeddings", *sizes)


def infinity_embedder():
    program = [install.TORCH / "bin/infinity_emb", "v2", "--url-prefix", "/v1"]
    model = ["--model-id", install.MINILM, "--served-model-name", "minilm"]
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
