import socket

import aiohttp
import pytest
import structlog
import uvloop
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.replica import Replica  # noqa: E402
from tests.support.upstream import SimulatedUpstream  # noqa: E402
from tests.support.valkey import RedisServer  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def upstream():
    async with SimulatedUpstream() as server:
        yield server


@pytest.fixture
async def second():
    async with SimulatedUpstream() as server:
        yield server


@pytest.fixture
def refusing():
    """The URL of a port that is held, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
async def http():
    connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(connector=connector, cookie_jar=jar) as session:
        yield session


@pytest.fixture
async def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    yield await server.start()
    server.kill()


@pytest.fixture(params=["local", "redis"])
async def queue(request, tmp_path):
    """The settings for each scheduler in turn."""
    server = RedisServer(tmp_path)
    yield {"redis_url": (await server.start()).url} if request.param == "redis" else {}
    server.kill()


@pytest.fixture
def surprises():
    """Events logged with a traceback. The gateway recovers from its own bugs, which hides them.

    A test that causes one on purpose clears the list.
    """
    events, before = [], structlog.get_config()["processors"]

    def note(logger, level, event):
        if event.get("exc_info"):
            events.append(event["event"])
        return event

    structlog.configure(processors=[note, *before])
    yield events
    structlog.configure(processors=before)
    assert not events


@pytest.fixture
async def launch(upstream, http, tmp_path, surprises):
    """Starts a replica in front of `upstream`. `config` is the text of its TOML file."""
    replicas = []

    async def start(config=None, environ=None, **chosen):
        given = {
            "upstream_url": upstream.url,
            "listen": "127.0.0.1:0",
            "admin_listen": "127.0.0.1:0",
        }
        if config is not None:
            given["config"] = tmp_path / f"config-{len(replicas)}.toml"
            given["config"].write_text(config)
        replicas.append(Replica(http, given | chosen, environ or {}))
        await replicas[-1].start()
        return replicas[-1]

    yield start
    for replica in replicas:
        await replica.gateway.stop()
