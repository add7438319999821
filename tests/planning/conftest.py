import pytest

from tpukit.planning import libtpu


@pytest.fixture
def compiler():
    if libtpu.find() is None:
        pytest.skip("needs libtpu: tpukit preflight --install")
