"""The forms that hand-written loops take."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tpukit as tk
from tests.support import blobs, on_eight


def test_epochs_in_several_calls_with_validation_between(tmp_path):
    def train(directory, fail_at=None, epochs=3):
        with tk.Run(directory, resume=True, checkpoint_every=1) as run:
            total = run.restore(0.0)
            run.record({"val_total": total})
            for _ in range(epochs):
                for batch in run.batches(blobs(16), batch_size=8, epochs=1):
                    assert run.step != fail_at
                    total += float(batch["x"].sum())
                    run.record({"total": total}, state=total)
                run.record({"val_total": total})
        return run.history

    for fail_at in (1, 2, 3, 5):
        with pytest.raises(AssertionError):
            train(tmp_path / "broken", fail_at)
    assert train(tmp_path / "broken") == train(tmp_path / "broken") == train(tmp_path / "unbroken")

    with pytest.warns(tk.Notice, match="call 3 of run.batches, and this program made 1"):
        train(tmp_path / "broken", epochs=1)


@on_eight
def test_nnx_objects_are_restored_in_place(tmp_path):
    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda model: (model(batch["x"]) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def train(directory, steps):
        model = tk.models.mlp(blobs(), hidden=8, dropout=0.5)
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        with tk.Run(directory, resume=True) as run:
            run.restore((model, optimizer))
            for batch in run.batches(blobs(), steps=steps):
                run.record({"loss": step(model, optimizer, batch)}, state=(model, optimizer))
        return run.history

    train(tmp_path / "broken", 3)
    assert train(tmp_path / "broken", 6) == train(tmp_path / "unbroken", 6)


@pytest.mark.keras("jax", "tensorflow")
def test_keras_objects_are_restored_in_place(tmp_path):
    from tests.contract.adapters import Keras

    def train(directory, steps):
        model = Keras().deep(noisy=True)[0]
        model.optimizer.build(model.trainable_variables)
        with tk.Run(directory, resume=True) as run:
            run.restore({"model": model})
            for batch in run.batches(blobs(), steps=steps):
                model.reset_metrics()
                loss, _ = model.train_on_batch(np.array(batch["x"]), np.array(batch["y"]))
                run.record({"loss": float(loss)}, state={"model": model})
        return run.history

    train(tmp_path / "broken", 3)
    assert train(tmp_path / "broken", 6) == train(tmp_path / "unbroken", 6)


def test_every_kind_of_leaf_comes_back_as_it_was(folder):
    def state(value):
        half = jnp.full((2, 2), value, jnp.bfloat16)
        odd = {"": jax.random.key(value), "a/b": np.full(2, value), "a_b": np.full(1, -value)}
        return [half, value, bool(value), None, np.zeros((0, 3)), odd]

    with tk.Run(folder) as run:
        run.record({}, state=state(1))
    assert repr(tk.Run.open(folder, model=state(0)).model) == repr(state(1))


def test_mistakes_are_named(folder):
    with tk.Run(folder) as run:
        with pytest.raises(tk.Error, match="has a Generator at 'rng'"):
            run.restore({"rng": np.random.default_rng()})
        run.record({}, state=np.ones(2))
    with pytest.raises(tk.Error, match=r"run.restore\(state\)"), tk.Run(folder, resume=True) as run:
        run.batches(blobs())
    with pytest.raises(tk.Error, match="from a loop of your own, and this is tk.fit"):
        tk.fit(tk.models.mlp(blobs()), blobs(), directory=folder, resume=True)
    with pytest.raises(tk.Error, match="model=state"):
        tk.Run.open(folder).model  # noqa: B018
    with pytest.warns(tk.Notice, match="Step 1 could not be saved"), tk.Run(folder / "b") as run:
        run.record({"loss": 1.0})


def test_stop_in_one_of_several_calls_loses_no_epoch_and_repeats_no_rate_change(tmp_path):
    def train(directory, stop_at=None):
        with tk.Run(directory, resume=True) as run:
            total = run.restore(0.0)
            for _ in range(4):
                for _ in run.batches(blobs(16), batch_size=8, epochs=1):
                    total += run.learning_rate_scale
                    run.record({"total": total}, state=total)
                    if run.step == stop_at:
                        run.stop()
                run.record({"val_total": total})
                run.learning_rate_scale *= 0.5
        return run.history

    for stop_at in (3, 4, 5):
        train(tmp_path / "broken", stop_at)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")


def test_a_step_that_changed_the_state_but_was_not_recorded_is_not_saved(folder):
    def train(state):
        with tk.Run(folder) as run:
            for _ in run.batches(blobs()):
                state += 1
                if run.step == 2:
                    break
                run.record({}, state=state)

    with pytest.warns(tk.Notice, match="Step 2 could not be saved"):
        train(np.zeros(1))


def test_a_due_save_without_state_says_so_at_once(folder):
    with (
        pytest.raises(tk.Notice, match="no state to save"),
        tk.Run(folder, checkpoint_every=1) as run,
    ):
        run.record({"loss": 1.0})
