import pytest


@pytest.fixture(params=["auto", "interpret"])
def implementation(request):
    """Plain JAX, which is what "auto" means on a CPU, and the TPU's kernel."""
    return request.param
