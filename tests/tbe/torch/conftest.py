import pytest


@pytest.fixture
def device(device, request):
    if device == "cuda" and request.config.getoption("--cuda") == "gpu":
        pytest.skip("the twin models here are on the CPU")
    return device
