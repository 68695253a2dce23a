"""The Dockerfile's steps, replayed in a clean folder. No image is built."""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.environments import PROJECT, dockerfile_steps, image_environment
from tests.deploy.programs import attempt, run
from tests.support.upstream import vector_of
from tests.support.valkey import free_port, is_listening
from tests.support.waiting import until

INSTALLED = "/opt/batchgate"


def replay_build_stage(work, installed):
    let_in = (PROJECT / ".dockerignore").read_text().splitlines()
    environ = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for word, rest in dockerfile_steps():
        if word == "COPY" and not rest.startswith("--from"):
            *sources, target = rest.split()
            for source in sources:
                assert f"!{source}" in let_in
                copy = shutil.copytree if (PROJECT / source).is_dir() else shutil.copy
                copy(PROJECT / source, work / target)
        elif word == "RUN":
            run(
                "sh",
                "-c",
                rest.replace(INSTALLED, str(installed)),
                cwd=work,
                env=environ,
                timeout=500,
            )
    # The last stage keeps nothing of the build folder.
    shutil.rmtree(work)


@pytest.mark.timeout(600)
async def test_what_the_dockerfile_installs_serves_and_writes_nothing(tmp_path, upstream, http):
    (tmp_path / "build").mkdir()
    replay_build_stage(tmp_path / "build", tmp_path / "installed")
    files, steps = set(tmp_path.rglob("*")), dict(dockerfile_steps())
    proxy, admin = free_port(), free_port()
    environ = image_environment() | {
        "PATH": str(tmp_path / "installed" / "bin"),
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "BATCHGATE_UPSTREAM_URL": upstream.url,
        "BATCHGATE_ADMIN_TOKEN": "token",
        "BATCHGATE_LISTEN": f"127.0.0.1:{proxy}",
        "BATCHGATE_ADMIN_LISTEN": f"127.0.0.1:{admin}",
    }
    run("python", "-c", "import psycopg", env=environ, cwd=tmp_path)
    health_check = json.loads(steps["HEALTHCHECK"].partition("CMD")[2])
    assert attempt(*health_check, env=environ).returncode == 1
    process = await asyncio.create_subprocess_exec(
        *json.loads(steps["ENTRYPOINT"]), env=environ, cwd=tmp_path
    )
    try:
        await until(lambda: is_listening(admin), timeout_s=60)
        run(*health_check, env=environ)
        body = {"model": "m", "input": "text"}
        async with http.post(f"http://127.0.0.1:{proxy}/v1/embeddings", json=body) as reply:
            assert (await reply.json())["data"][0]["embedding"] == vector_of("text")
        for path in ("/", "/stats", "/metrics"):
            url, headers = f"http://127.0.0.1:{admin}{path}", {"Authorization": "Bearer token"}
            async with http.get(url, headers=headers) as reply:
                assert reply.status == 200, path
    finally:
        process.terminate()
        status = await process.wait()
    assert status == 0
    assert set(tmp_path.rglob("*")) == files
