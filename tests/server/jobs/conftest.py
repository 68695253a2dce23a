import pytest

from tests.support.jobs import start, upstream  # noqa: F401


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "jobs.db")
