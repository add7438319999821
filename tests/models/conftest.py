import pytest

import tpukit as tk
from tests.models import reference


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A very small pretrained model."""
    return reference.write_model(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def model(folder):
    return tk.models.gpt2(pretrained=folder)
