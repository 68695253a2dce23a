import pytest

from gateway.jobs.store.database import Store
from tests.jobs.store.steps import MAX_BYTES, Clock


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def store(location, clock):
    opened = Store(location, MAX_BYTES, clock)
    yield opened
    await opened.close()
