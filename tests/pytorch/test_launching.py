import numpy as np
import pytest

import tpukit as tk
from tests.cloud.conftest import cell, surroundings  # noqa: F401
from tests.contract.adapters import Torch
from tpukit.cloud.requirements import for_own_environment

pytestmark = pytest.mark.torch


def test_a_host_gets_the_libtpu_of_pytorch_xla_if_that_is_asked_for():
    assert "jax[tpu]" in for_own_environment(["torch"], "tpu", tensorflow=False)
    assert "jax[tpu]" not in for_own_environment(["torch_xla[tpu]"], "tpu", tensorflow=False)


@pytest.mark.slow
def test_launched_on_one_host_it_is_chosen_without_being_named():
    source = """
        def work(model):
            import torch, tpukit as tk

            with tk.Run() as run:
                for batch in run.batches((torch.eye(4), torch.arange(4)), steps=2):
                    run.record({"loss": model(batch["x"]).sum()})
            return tk.connect().framework, run.step, model.bias
    """
    model, _ = Torch().linear(np.eye(4))
    ((framework, step, bias),) = tk.launch(cell(source), on=1, args=[model]).result()
    assert (framework, step, bias.tolist()) == ("torch", 2, [0] * 4)
