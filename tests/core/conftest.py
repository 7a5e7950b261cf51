import pytest

from anyquant.registry.entries import registry
from anyquant.registry.run_time import RUN_TIME


@pytest.fixture(autouse=True)
def forget_run_time_entries():
    yield
    registry().remove(RUN_TIME)
