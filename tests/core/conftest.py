import pytest

from anyquant.registration import RUN_TIME
from anyquant.registry import registry


@pytest.fixture(autouse=True)
def forget_run_time_entries():
    yield
    registry().remove(RUN_TIME)
