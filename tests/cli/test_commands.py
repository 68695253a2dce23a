"""The command, as a process."""

import asyncio
import contextlib
import json
import os
import re
import ssl
import sys
import tomllib
from datetime import UTC, datetime

import pytest
import trustme

from gateway import __version__
from gateway.config.file import key_digest
from gateway.config.settings import DEFINITIONS
from tests.support.certificates import Certificates
from tests.support.pools import KEYS, key_of, keyed_pool
from tests.support.upstream import SimulatedUpstream, always, refusal
from tests.support.valkey import free_port

ANY_PORTS = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0")


async def begin(*words, **environ):
    inherited = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME")}
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    command = (sys.executable, "-m", "gateway", *words)
    return await asyncio.create_subprocess_exec(*command, env=inherited | environ, **pipes)


async def run(*words, **environ):
    process = await begin(*words, **environ)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


@contextlib.asynccontextmanager
async def serving(url, **environ):
    """Yields the start-up line. The process must then end cleanly on SIGTERM."""
    process = await begin("--upstream-url", url, *ANY_PORTS, **environ)
    try:
        yield json.loads(await process.stderr.readline())
    finally:
        process.terminate()
        await process.communicate()
    assert process.returncode == 0


async def test_version_and_help():
    assert await run("--version") == (0, f"batchgate {__version__}\n", "")
    _, text, _ = await run("--help")
    assert all(setting.flag in text for setting in DEFINITIONS)


async def test_refusal_to_start_is_one_line_and_status_2(upstream):
    status, _, err = await run(BATCHGATE_UPSTREAM_UR=upstream.url)
    assert (status, "did you mean BATCHGATE_UPSTREAM_URL?" in err) == (2, True)
    status, _, err = await run(
        "--upstream-url", upstream.url, "--listen", f"127.0.0.1:{upstream.port}"
    )
    assert (status, err.count("\n"), "BATCHGATE_LISTEN" in err) == (2, 1, True)


async def test_a_mistyped_flag_is_named_without_its_value():
    status, _, err = await run("--upstream-key", "sk-secret")
    assert (status, "--upstream-api-key?" in err, "sk-secret" in err) == (2, True, False)


async def test_keygen_prints_a_key_and_its_entry():
    _, out, _ = await run("keygen", "team one")
    key, entry = re.search(r"^bg-\S+", out, re.M).group(), out[out.index("[tenants") :]
    assert tomllib.loads(entry) == {"tenants": {"team one": {"key_sha256": [key_digest(key)]}}}


async def test_check_shows_no_secret_and_tries_each_connection(upstream, redis_server):
    environ = {
        "BATCHGATE_UPSTREAM_URL": upstream.url,
        "BATCHGATE_UPSTREAM_API_KEY": "hunter2",
        "BATCHGATE_FLEET_SECRET": "hunter2",
        "BATCHGATE_REDIS_URL": redis_server.url,
    }
    status, out, err = await run("check", **environ)
    assert (status, len(re.findall("^ok ", out, re.M)), "hunter2" in out + err) == (0, 2, False)

    async def wrong_key(call):
        return refusal(401)

    upstream.behave = wrong_key
    environ["BATCHGATE_REDIS_URL"] = f"redis://:hunter2@127.0.0.1:{free_port()}"
    status, out, err = await run("check", **environ)
    assert (status, len(re.findall("^FAILED ", out, re.M)), "hunter2" in out + err) == (1, 2, False)
    assert (await run("check", "--offline", **environ))[0] == 0


@pytest.mark.parametrize(
    ("answer", "named"), [(404, "path is wrong (/api/v1/models)"), (308, "no redirect")]
)
async def test_check_warns_of_a_missing_model_list(upstream, answer, named):
    upstream.behave = always(answer)
    status, out, _ = await run("check", BATCHGATE_UPSTREAM_URL=f"{upstream.url}/api")
    last = out.splitlines()[-1]
    assert (status, last.startswith("warning: Upstream"), named in last) == (0, True, True)


async def test_check_warns_of_upstreams_that_overlap_or_lack_a_key(upstream, tmp_path):
    table = f'url = "{upstream.url}"\nmodels = ["gpt-*"]\nrpm = 60\n'
    (config := tmp_path / "config.toml").write_text(f"[upstreams.a]\n{table}[upstreams.b]\n{table}")
    upstream.behave = always(401)
    status, out, err = await run("check", "--upstream-url", upstream.url, "--config", str(config))
    shadowed, unshared = re.findall("^warning: (.*)", err, re.M)
    assert (status, "never selects" in shadowed, "its own rpm" in unshared) == (0, True, True)
    assert re.findall(r"^(\S+) +Upstream", out, re.M) == ["warning:", "warning:", "ok"]


async def test_an_ignored_credential_header_is_accepted_with_a_warning(upstream):
    ignored = {"BATCHGATE_IGNORE_HEADERS": "Ocp-Apim-Subscription-Key,x-job-*,helicone-*,api-key"}
    status, _, err = await run("check", "--offline", "--upstream-url", upstream.url, **ignored)
    named, matched, kept = re.findall("^warning: (.*)", err, re.M)
    assert status == 0 and "'Ocp-Apim-Subscription-Key', which looks like a credential" in named
    assert "matches helicone-auth" in matched and "never ignored" in kept
    process = await begin("--upstream-url", upstream.url, *ANY_PORTS, **ignored)
    try:
        logged = [json.loads(await process.stderr.readline()) for _ in range(4)]
    finally:
        process.terminate()
        await process.communicate()
    assert [each.get("problem") for each in logged[:3]] == [named, matched, kept]
    assert logged[3]["event"] == "started"


async def test_the_certificate_is_checked_before_it_is_served(upstream, http, tmp_path):
    files, url = Certificates(tmp_path), ("--upstream-url", upstream.url)
    async with (
        serving(upstream.url, **files.environ) as started,
        http.get(f"{started['listen']}/v1/models", ssl=files.trust()) as reply,
    ):
        assert (reply.status, reply.url.scheme) == (200, "https")
    files.write(not_after=datetime(2020, 1, 1, tzinfo=UTC))
    status, out, err = await run("check", *url, "--admin-token", "hunter2", **files.environ)
    assert (status, "for 127.0.0.1, until 2020" in out, "expired" in err) == (0, True, True)
    assert "hunter2" not in out
    files.key.write_bytes(files.issue()[1])
    for command in (("check", "--offline"), ANY_PORTS):
        status, _, err = await run(*command, *url, **files.environ)
        assert (status, err.count("\n"), "is not the key" in err) == (2, 1, True)


async def test_check_tests_each_endpoint(upstream, refusing, tmp_path):
    async def refuses_one_key(call):
        return refusal(401) if key_of(call) == "sk-two" else None

    upstream.behave, config = refuses_one_key, tmp_path / "config.toml"
    config.write_text(keyed_pool(upstream, upstream, f"dns+{refusing}"))
    environ = KEYS | {"BATCHGATE_UPSTREAM_URL": upstream.url, "BATCHGATE_CONFIG": str(config)}
    status, out, err = await run("check", **environ)
    results = re.findall(r"^(ok|FAILED) .* with (KEY_\d)", out, re.M)
    assert results == [("ok", "KEY_1"), ("FAILED", "KEY_2"), ("FAILED", "KEY_3")]
    assert (status, "at 127.0.0.1 with" in out, "sk-" in out + err) == (1, True, False)


@pytest.mark.parametrize(("trusted", "status"), [(True, 200), (False, 502)])
async def test_tls_upstream_is_verified(http, tmp_path, trusted, status):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    async with (
        SimulatedUpstream(context) as secure,
        serving(f"{secure.url}/v1", SSL_CERT_FILE=str(tmp_path / "ca.pem")) as started,
        http.get(f"{started['listen']}/v1/models") as reply,
    ):
        assert reply.status == status
    assert (started["upstream"], started["queue"]) == (f"{secure.url}/v1/...", "in process")


@pytest.mark.parametrize("exempt", [False, True])
async def test_proxy_variables_are_obeyed(upstream, http, exempt):
    async with SimulatedUpstream() as proxy:
        environ = {"HTTP_PROXY": proxy.url, "NO_PROXY": "127.0.0.1" if exempt else ""}
        async with (
            serving(upstream.url, **environ) as started,
            http.get(started["listen"]) as reply,
        ):
            assert reply.status == 200
        assert (len(proxy.calls), len(upstream.calls)) == ((0, 1) if exempt else (1, 0))
