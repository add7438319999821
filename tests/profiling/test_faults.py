"""Each fault is planted with a wide margin, so that a busy machine gets the same verdict."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tpukit as tk
from tests.support import blobs
from tpukit.profiling import Profile
from tpukit.training.profiling import share_out


@jax.jit
def tiny(x):
    return (x * 2).sum()


def slowly(item):
    time.sleep(0.02)
    return item


def test_the_faults_of_a_function():
    healthy = jax.jit(lambda x: jnp.tanh(x @ x) @ x)
    assert tk.profile(healthy, jnp.ones((1024, 1024))).bottleneck == "compute"
    assert tk.profile(tiny, jnp.ones(8)).bottleneck == "host"

    loader = map(slowly, itertools.repeat(np.ones(8, np.float32)))
    starved = tk.profile(lambda batches: tiny(next(batches)), loader)
    assert (starved.bottleneck, starved.input_seconds > 0.01) == ("input", True)

    lengths = itertools.count(100)
    changing = tk.profile(lambda: tiny(np.ones(next(lengths), np.float32)))
    assert changing.bottleneck == "recompilation"
    assert "pad your batches" in changing.advice[0]


def linear():
    return nnx.Linear(4, 3, rngs=nnx.Rngs(0))


def test_a_slow_loader_in_fit():
    batches = map(slowly, itertools.repeat(blobs(8)))
    profile = tk.fit(linear(), batches, steps=96, optimizer=optax.sgd(0.1)).profile()
    assert profile.bottleneck == "input"


def test_changing_shapes_in_fit():
    x, y = blobs(8)
    batches = ((np.stack([x] * length, axis=1), y) for length in range(1, 5))
    model = nnx.Sequential(lambda x: x.mean(1), linear())
    with pytest.warns(tk.Notice, match="Each new shape"):
        profile = tk.fit(model, batches, steps=4, optimizer=optax.sgd(0.1)).profile()
    assert (profile.bottleneck, profile.compilations) == ("recompilation", 4)


def test_too_small_a_step_in_fit():
    run = tk.fit(linear(), blobs(), steps=4000, batch_size=2, optimizer=optax.sgd(0.1))
    assert run.profile().bottleneck == "host"


class Wide(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(512, 2048, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(self.first(x))[:, :3]


def test_a_healthy_fit_and_where_its_time_goes():
    data = blobs(512, features=512)
    profile = tk.fit(Wide(), data, steps=24, batch_size=512, optimizer=optax.sgd(0.1)).profile()
    assert profile.bottleneck == "compute"
    product = next(op for op in profile.ops if op.kind == "matrix")
    assert (product.layer, product.code) == ("Wide/Linear", "return jnp.tanh(self.first(x))[:, :3]")
    forward = 2 * 512 * 512 * 2048
    assert product.flops == pytest.approx(forward, rel=0.02)
    assert profile.flops_per_second * profile.step_seconds == pytest.approx(2 * forward)
    assert profile.memory.peak_bytes > 4 * 512 * 2048


def test_the_faults_of_a_hand_loop():
    def verdict(step, data=None, between=lambda: None, steps=20):
        with tk.Run() as run:
            for batch in run.batches(data or blobs(), batch_size=16, steps=steps):
                run.record({"loss": step(batch["x"])})
                between()
        return run.profile(step, batch["x"]).bottleneck

    assert verdict(tiny, map(slowly, itertools.repeat(blobs(16)))) == "input"
    assert verdict(tiny) == "host"  # Its wait for arrays in memory is no fault of a loader.
    assert verdict(tiny, between=lambda: time.sleep(0.02)) == "host"
    assert verdict(lambda x: jax.jit(lambda x: x.sum())(x), steps=6) == "recompilation"


def test_a_loop_with_its_own_batches_has_an_unknown_wait_and_can_be_profiled_inside():
    with tk.Run() as run:
        for length in range(200, 206):
            run.record({"loss": tiny(x := np.ones(length, np.float32))})
        profile = run.profile(tiny, x)
    assert (profile.bottleneck, profile.compilations) == ("recompilation", 6)
    assert profile.input_seconds is None
    with pytest.raises(tk.Error, match="Pass your loop's step"):
        run.profile(x)


@pytest.mark.parametrize(
    ("accelerator", "alone", "waited", "expected"),
    [
        ("tpu", 0.9, 0.8, (0.72, 0.18, 0.1, 0)),  # The device worked through most of the wait.
        ("tpu", 0.2, 0.7, (0.16, 0.04, 0.7, 0.1)),
        ("tpu", 0.5, 0.0, (0.4, 0.1, 0, 0.5)),
        ("cpu", 0.5, 0.0, (0.8, 0.2, 0, 0)),  # The machine was busier during the run.
        ("cpu", 3.0, 0.0, (0.8, 0.2, 0, 0)),
    ],
)
def test_a_runs_step_of_one_second_is_shared_out(accelerator, alone, waited, expected):
    shares = {"compute": 0.8, "collectives": 0.2, "input": None, "host": 0}
    step = Profile(device="", accelerator=accelerator, steps=1, step_seconds=alone, shares=shares)
    assert tuple(share_out(step, 1, waited, only_steps=True).values()) == pytest.approx(expected)
