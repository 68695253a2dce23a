"""Key files that change, and what a reload keeps."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from structlog.testing import capture_logs

from tests.support.pools import KEYS, key_of, keyed_pool
from tests.support.replica import chat_all, embed_all, inputs
from tests.support.upstream import always
from tests.support.valkey import free_port
from tests.support.waiting import spawn, until

TEAM = '[tenants.team]\nkey_env = "TEAM"\n'


@pytest.fixture
def secret(tmp_path):
    def write(name, text):
        """As Kubernetes does: the file is a link, and its target is swapped."""
        target, link = tmp_path / f"{name}-{os.urandom(4).hex()}", tmp_path / "link"
        target.write_text(text + "\n")
        link.symlink_to(target)
        return str(link.replace(tmp_path / name))

    return write


async def sends(replica, upstream, key, caller="sk-a"):
    async def is_sent():
        reply = await replica.chat("a", key=caller)
        return reply.status == 200 and key_of(upstream.calls[-1]) == key

    await until(is_sent)


async def test_the_held_key_is_followed_without_a_config_file(launch, upstream, secret):
    replica = await launch(upstream_api_key_file=secret("held", "sk-old"))
    await sends(replica, upstream, "sk-old")
    secret("held", "sk-new")
    await sends(replica, upstream, "sk-new")


@pytest.mark.parametrize("broken", ["config", "empty key", "bad key"])
async def test_a_mistake_in_one_file_holds_up_no_other(launch, upstream, secret, tmp_path, broken):
    files = {"TEAM_FILE": secret("team", "team-old")}
    replica = await launch(TEAM, files, upstream_api_key_file=secret("held", "sk-old"))
    with capture_logs() as logs:
        if broken == "config":
            (tmp_path / "config-0.toml").write_text("[tenants")
        else:
            secret("held", "" if broken == "empty key" else "sk-two words")
        secret("team", "team-new")
        await sends(replica, upstream, "sk-old", caller="team-new")
    assert (await replica.chat("a", key="team-old")).status == 401
    assert "config_rejected" in [line["event"] for line in logs]
    assert "sk-" not in str(logs)


async def test_a_key_from_a_pipe_is_read_once(launch, upstream, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["sk-piped"]).start()
    replica = await launch("", upstream_api_key_file=pipe)
    await replica.rewrite("[tenants.a]")
    await sends(replica, upstream, "sk-piped")


async def test_a_key_file_may_come_after_the_config_that_names_it(launch, secret, tmp_path):
    replica = await launch("", {"TEAM_FILE": str(tmp_path / "team")})
    with capture_logs() as logs:
        (tmp_path / "config-0.toml").write_text(TEAM)
        await until(lambda: sum(line["event"] == "config_rejected" for line in logs))
    secret("team", "team-key")
    await until(lambda: replica.gateway.config.has_keys)


async def test_a_new_key_ends_its_endpoints_ejection(launch, upstream, second, secret):
    environ = {"KEY_1": "sk-one", "KEY_2_FILE": secret("two", "sk-revoked")}
    replica = await launch(keyed_pool(upstream, second), environ)
    second.behave = always(401)
    for text in inputs(8):
        await embed_all(replica, [text])
    [_, ejected] = replica.dispatcher.sender.pool.endpoints
    assert replica.endpoints_up() == [1, 0]
    secret("two", "sk-new")
    await until(lambda: ejected.api_key == "sk-new")
    assert replica.endpoints_up() == [1, 1]
    assert not ejected.health.is_on_trial


async def test_a_changed_pool_keeps_its_queue_and_its_pauses(launch, upstream, second, queue):
    def config(*servers):
        head = '[upstreams.p]\nmodels = ["m"]\nendpoint_max_in_flight = 1\n'
        return head + keyed_pool(*servers, name="p")

    async def limits_the_first_key(call):
        if key_of(call) == "sk-one":
            return await always(429, headers={"Retry-After": "25"})(call)
        return None

    replica = await launch(config(upstream, second), KEYS, **queue)
    upstream.behave = limits_the_first_key
    await embed_all(replica, ["paused"])
    second.hold()
    [calls] = spawn(chat_all(replica, inputs(5)))
    await until(lambda: replica.waiting == 3)
    await replica.rewrite(config(upstream, second, upstream))
    await until(lambda: len(upstream.calls) == 5)
    second.release()
    await calls
    await embed_all(replica, ["after"])
    assert list(map(key_of, upstream.calls)).count("sk-one") == 1


async def test_sighup_reloads_a_key_file_that_a_flag_names(upstream, http, secret, tmp_path):
    port, log = free_port(), tmp_path / "log"
    flags = [
        f"--upstream-url={upstream.url}",
        f"--upstream-api-key-file={secret('held', 'sk-old')}",
    ]
    flags += [f"--listen=127.0.0.1:{port}", "--admin-listen=127.0.0.1:0"]
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "gateway", *flags], stderr=output)
    try:
        await until(lambda: "started" in log.read_text(), 60)
        process.send_signal(signal.SIGHUP)
        await until(lambda: "config_unchanged" in log.read_text())
        secret("held", "sk-new")
        process.send_signal(signal.SIGHUP)
        await until(lambda: "config_reloaded" in log.read_text())
        await http.get(f"http://127.0.0.1:{port}/v1/models")
        assert key_of(upstream.calls[-1]) == "sk-new"
    finally:
        process.kill()
        process.wait()
