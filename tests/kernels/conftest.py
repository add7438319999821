import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """Each program here runs for microseconds, so optimising it is most of a test's time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["auto", "interpret"])
def implementation(request):
    """Plain JAX, which is what "auto" means on a CPU, and the TPU's kernel."""
    return request.param
