"""Every test in this folder runs for every adapter, on one device and on eight."""

import pytest

from tests.contract.adapters import Flax, Keras, Torch


@pytest.fixture(
    params=[
        pytest.param(Flax(), id="flax"),
        pytest.param(Keras(), id="keras", marks=pytest.mark.keras("jax", "tensorflow")),
        pytest.param(Torch(), id="torch", marks=pytest.mark.torch),
    ]
)
def adapter(request):
    return request.param


def pytest_generate_tests(metafunc):
    counts = [pytest.param(1, marks=pytest.mark.slow), 8]
    metafunc.parametrize("devices", counts, indirect=True)
