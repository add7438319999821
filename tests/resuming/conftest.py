import pytest

from tests.resuming.programs import PROGRAMS, Unbroken, outcome

_unbroken = {}


@pytest.fixture(
    params=["flax", "loop", pytest.param("keras", marks=pytest.mark.keras("jax", "tensorflow"))]
)
def program(request):
    return PROGRAMS[request.param]


@pytest.fixture
def unbroken(program, devices, tmp_path_factory):
    if (program, devices) not in _unbroken:
        run = program(tmp_path_factory.mktemp("unbroken"))
        _unbroken[program, devices] = Unbroken(run.directory, outcome(program, run))
    return _unbroken[program, devices]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my run [1]"
