import asyncio

import pytest

from tests.scheduling.peers import Site
from tests.scheduling.redis.deployments import Cluster, Sentinel, Single


def _running(deployment):
    try:
        asyncio.run(deployment.start())
        yield deployment
    finally:
        deployment.kill()


@pytest.fixture(scope="package")
def single(tmp_path_factory):
    yield from _running(Single(tmp_path_factory.mktemp("single")))


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    yield from _running(Cluster(tmp_path_factory.mktemp("cluster")))


@pytest.fixture(scope="package")
def sentinel(tmp_path_factory):
    yield from _running(Sentinel(tmp_path_factory.mktemp("sentinel")))


@pytest.fixture(scope="package")
def promoted(sentinel):
    """The same Sentinel deployment, once its standby has taken over."""
    asyncio.run(sentinel.fail_over())
    return sentinel


@pytest.fixture(scope="package", params=["local", "single", "cluster", "sentinel", "promoted"])
def any_deployment(request):
    return None if request.param == "local" else request.getfixturevalue(request.param)


@pytest.fixture
async def open_site():
    sites = []

    def open_one(deployment=None):
        sites.append(Site(deployment))
        return sites[-1]

    yield open_one
    for opened in sites:
        await opened.close()
    # A scheduler that has stopped leaves no task behind.
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.fixture
def site(any_deployment, open_site):
    """The contract's fixture. With no fault, nothing may be lost either."""
    opened = open_site(any_deployment)
    yield opened
    assert not any(peer.losses for peer in opened.peers)


@pytest.fixture
def fleet(single, open_site):
    return open_site(single)


@pytest.fixture
async def deploy(tmp_path):
    """Starts servers that this test alone uses, and may break."""
    deployments = []

    async def start(kind=Single, tls=None, **details):
        deployments.append(kind(tmp_path, tls))
        await deployments[-1].start(**details)
        return deployments[-1]

    yield start
    for deployment in deployments:
        deployment.kill()


@pytest.fixture
async def fragile(deploy, open_site):
    return open_site(await deploy())
