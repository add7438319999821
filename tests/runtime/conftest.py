import pytest

from tests.runtime.machines import Machine
from tpukit.runtime import connection, gpu, host


@pytest.fixture
def machine(tmp_path, monkeypatch, devices):
    """An empty machine, which `detect` and `connect` see in place of this one."""
    fake = Machine(tmp_path)
    monkeypatch.setattr(host, "this_host", fake.host)
    monkeypatch.setattr(connection, "_live", {})
    fake.ask_nvml = gpu._ask_nvml
    monkeypatch.setattr(gpu, "_ask_nvml", lambda: None)  # This machine's own GPUs stay out of it.
    return fake
