import base64
import io
import os
import random
import signal
import threading
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import tpukit as tk
from tests.support import blobs, on_eight, python, steps_of, values
from tpukit.data.order import EndlessOrder


@partial(jax.jit, donate_argnums=0)
def step(state, batch):
    return state + 1, {"loss": batch["x"].sum() * 1.0}


@on_eight
def test_a_loop_of_your_own_gets_fits_batches_on_every_device():
    state = jnp.zeros(4)
    with tk.Run(seed=2) as run:
        for total in (5, 9):  # The second call goes on from the first.
            for batch in run.batches(np.arange(20), batch_size=8, steps=total):
                assert len(batch["x"].sharding.device_set) == 8
                state, metrics = step(state, batch)
                run.record(metrics, state=state)
    assert (run.status, run.step, run.model.tolist()) == ("finished", 9, [9] * 4)
    assert values(run) == EndlessOrder(20, 2).between(0, 72).reshape(9, 8).sum(1).tolist()

    profile = run.profile(step, state, batch)
    assert (state.tolist(), profile.compile_seconds > 0, profile.steps) == ([9] * 4, True, 9)


def test_recording_less_or_more_than_once_a_step():
    with tk.Run() as run:
        for number, _ in enumerate(run.batches(blobs(), steps=6), 1):
            if number % 3 == 0:
                run.record({"loss": 1.0})
                run.record({"val_loss": np.float32(2)})
        run.record({"loss": 3})
    assert (steps_of(run), steps_of(run, "val_loss")) == ([3, 6, 7], [3, 6])


def test_a_loop_over_epochs_gets_every_epoch_and_its_validations_are_not_steps():
    with tk.Run() as run:
        for _ in range(3):
            assert len(list(run.batches(blobs(), epochs=1))) == 8
            run.record({"val_loss": 1.0})
        with pytest.warns(tk.Notice, match="No batch is left"):
            run.batches(blobs(), steps=8)
    assert steps_of(run, "val_loss") == [8, 16, 24]


def test_profiling_undoes_what_a_step_changes_in_place():
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with tk.Run() as run:
        run.record({"loss": 1.0}, state=model)
    run.profile(lambda x: model(x), jnp.ones((2, 4)))
    assert not model.mean[...].any()


def test_nan_stops_the_loop_and_names_the_step():
    def loop():
        with tk.Run() as run:
            for number in range(1, 1000):
                run.record({"d_loss": jnp.float32(np.nan if number >= 5 else 1)})

    with pytest.raises(tk.Error, match="d_loss became NaN at step 5"):
        loop()
    assert (tk.Run.unfinished.status, steps_of(tk.Run.unfinished, "d_loss")) == (
        "failed",
        [1, 2, 3, 4],
    )


def test_forty_interrupts_never_lose_a_donated_state(interruptible):
    def loop(timer):
        nonlocal state
        with tk.Run() as run:
            for batch in run.batches(np.arange(64), steps=100_000):
                if run.step == 1:
                    timer.start()
                new, metrics = step(state, batch)
                time.sleep(0.001)  # The old state is gone, and the new one is not yet in hand.
                state = new
                run.record(metrics, state=state)

    delays = random.Random(0)
    for _ in range(40):
        state = jnp.zeros(4)
        with pytest.raises(KeyboardInterrupt):
            loop(threading.Timer(delays.uniform(0, 0.01), os.kill, (os.getpid(), signal.SIGINT)))
        assert state.tolist() == [tk.Run.unfinished.step] * 4


def test_a_second_interrupt_does_not_wait(interruptible):
    reached = []

    def loop():
        with tk.Run() as run:
            for _ in run.batches(blobs()):
                for count in range(3):
                    signal.raise_signal(signal.SIGINT)
                    reached.append(count)

    with pytest.raises(KeyboardInterrupt):
        loop()
    assert reached == [0]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_misuse_is_explained():
    with pytest.raises(tk.Error, match="inside `with"):
        tk.Run().record({"loss": 1})
    with tk.Run() as run:
        for metrics, message in (1.0, "takes a dict"), ({"loss": np.ones(3)}, r"shape \(3,\)"):
            with pytest.raises(tk.Error, match=message):
                run.record(metrics)
        assert run.step == 0
        run.record({"loss": 1})
    with pytest.raises(tk.Error, match="Only a run from tk.fit"):
        run.evaluate(blobs())
    with pytest.raises(tk.Error, match=r"run.profile\(step"):
        run.profile()
    with pytest.raises(tk.Error, match="Make a new"), run:
        pass


def test_a_slow_loader_is_named_by_the_profile():
    def slowly(example):
        time.sleep(0.004)
        return example

    data = tk.data.arrays(*blobs())
    profile = tk.fit(tk.models.mlp(data), data.map(slowly), steps=40, batch_size=8).profile()
    assert profile.bottleneck == "input"
    assert "waits for data" in str(profile)


def test_images_become_one_bounded_picture_that_a_stored_run_keeps(tmp_path):
    def shown(run):
        step, png = run.progress().samples
        return step, np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))

    with tk.Run(tmp_path) as run:
        run.record({"loss": 1.0}, state=0, images=np.zeros((100, 512, 512, 3), np.uint8))
        assert max(shown(run)[1].shape) < 740
        run.record({}, images=jnp.array([[[-1.0, 1.0]], [[0.0, 1.0]]]))
        with pytest.raises(tk.Error, match=r"shape \(2, 3, 8, 8\)"):
            run.record({}, images=np.zeros((2, 3, 8, 8)))
    step, pixels = shown(tk.Run.open(tmp_path))
    assert (step, pixels[0, [0, 1, 3, 4], 0].tolist()) == (1, [0, 255, 128, 255])
    assert "image/png" in run._repr_mimebundle_()[0]


@pytest.mark.slow
def test_a_loop_far_ahead_of_simulated_devices_does_not_starve_their_collectives():
    printed = python("""
        import os, jax, jax.numpy as jnp, numpy as np, tpukit as tk

        tk.connect("cpu", devices=8)

        @jax.jit
        def step(weights, x):
            for _ in range(2):
                loss = lambda w: jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]).mean()
                weights = [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights))]
            return weights

        weights = [jnp.ones((64, 256)), jnp.ones((256, 256))]
        with tk.Run() as run:
            for batch in run.batches(np.ones((64, 64), np.float32), batch_size=64, steps=150):
                weights = step(weights, batch["x"])
        jax.block_until_ready(weights)
        print(run.step, os.environ.get("PJRT_NPROC"))
    """)
    assert printed.split() == ["150", "None"]
