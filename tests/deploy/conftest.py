import pytest

pytest.register_assert_rewrite("tests.deploy.programs", "tests.deploy.cluster")

from tests.deploy.cluster import Cluster  # noqa: E402
from tests.deploy.programs import install  # noqa: E402


def pytest_sessionstart():
    # Here and not in a fixture, where a download would count against a test's time limit.
    install()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")).running() as running:
        yield running
