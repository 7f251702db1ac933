import pytest

from treadle.runtime import open_device


@pytest.fixture(params=["sm_80", "sm_90"])
def simulator(request):
    return open_device(f"sim:{request.param}")


@pytest.fixture
def hopper():
    return open_device("sim:sm_90")
