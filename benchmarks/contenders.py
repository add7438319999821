"""The training loops that speed.py compares. Each gives its steady examples a second.

Compiling is left out for all. Each shuffles, and tracks loss and accuracy. The hand-written
loops get their best case: all the data on the device, as bytes.
"""

import os
import time
from functools import cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax import nnx

import tpukit as tk
from tpukit.training.run import Run
from tpukit.training.watching import Watching

BATCH = 128
EPOCH = 60_000 // BATCH
STEPS = {"mlp": 6 * EPOCH, "cnn": EPOCH}
SLOW_STEPS = 36  # For loops that put a convolution inside a compiled loop, a tenth as fast.

runtime = tk.connect(framework=keras.config.backend())
DATA = tk.data.load("fashion_mnist")
X, Y = next(DATA.batches(len(DATA))).values()


def describe():
    return str(runtime)


def flax_model(name):
    rngs = nnx.Rngs(0)

    def flatten(x):
        return x.reshape(len(x), -1)

    if name == "mlp":
        layers, sizes = [], (784, 128)
    else:
        first, second = (nnx.Conv(*pair, (3, 3), 2, rngs=rngs) for pair in ((1, 16), (16, 32)))
        layers, sizes = [first, nnx.relu, second, nnx.relu], (7 * 7 * 32, 64)
    dense = nnx.Linear(*sizes, rngs=rngs), nnx.relu, nnx.Linear(sizes[1], 10, rngs=rngs)
    return nnx.Sequential(*layers, flatten, *dense)


def keras_model(name, **options):
    layers = keras.layers
    filters = (16, 32) if name == "cnn" else ()
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            *(layers.Conv2D(count, 3, 2, "same", activation="relu") for count in filters),
            layers.Flatten(),
            layers.Dense(64 if filters else 128, "relu"),
            layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], **options)
    return model


def timed_fit(model, name):
    """By our own clock, from the first steps that are done to the last, with every redraw."""
    marks, add_steps = [], Run._add_steps

    def marking(run, *given):
        add_steps(run, *given)
        marks.append((run.step, time.perf_counter()))

    Run._add_steps = marking
    try:
        tk.fit(model, DATA, steps=STEPS[name], batch_size=BATCH)
    finally:
        Run._add_steps = add_steps
    (first, started), (last, ended) = marks[2], marks[-1]  # The first three may arrive at once.
    return (last - first) * BATCH / (ended - started)


def tpukit_flax(name):
    return timed_fit(flax_model(name), name)


def tpukit_keras(name):
    return timed_fit(keras_model(name), name)


def keras_fit(name, steps_per_execution=1):
    """With no progress bar, and timed inside each epoch, which leaves out Keras's set-up."""
    fused_cnn = name == "cnn" and steps_per_execution > 1
    rows, seconds = BATCH * (SLOW_STEPS if fused_cnn else EPOCH), []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seconds.append(-time.perf_counter()),
        on_epoch_end=lambda *_: seconds.append(seconds.pop() + time.perf_counter()),
    )
    model = compiled_keras_model(name, steps_per_execution)
    epochs = 3 if name == "mlp" else 1
    model.fit(X[:rows], Y[:rows], BATCH, epochs, verbose=0, callbacks=[timer])
    return rows * epochs / sum(seconds)


@cache
def compiled_keras_model(name, steps_per_execution):
    model = keras_model(name, steps_per_execution=steps_per_execution)
    model.fit(X[: 24 * BATCH], Y[: 24 * BATCH], BATCH, verbose=0)
    return model


keras_fit_fused = partial(keras_fit, steps_per_execution=12)


def order(steps):
    epochs = [np.random.default_rng().permutation(len(X)) for _ in range(steps // EPOCH + 1)]
    return np.concatenate(epochs)[: steps * BATCH].reshape(steps, BATCH).astype(np.int32)


def loss_and_logits(model, x, y):
    logits = model(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


def steady(advance, steps):
    """`advance(rows)` trains on steps x batch rows, and gives something to wait for."""
    started = time.perf_counter()
    jax.block_until_ready(advance(order(steps)))
    return steps * BATCH / (time.perf_counter() - started)


@cache
def flax_guide_loop(name):
    model = flax_model(name)
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def step(model, optimizer, metrics, x, y):
        (loss, logits), grads = nnx.value_and_grad(loss_and_logits, has_aux=True)(model, x, y)
        metrics.update(loss=loss, logits=logits, labels=y)
        optimizer.update(model, grads)

    def advance(rows):
        for each in rows:
            step(model, optimizer, metrics, X[each], Y[each])
        return nnx.state(model)

    advance(order(3))
    return advance


def flax_guide(name):
    return steady(flax_guide_loop(name), EPOCH)


@cache
def pure_loop(name, scanned_steps):
    graph, params = nnx.split(flax_model(name))
    optimizer = optax.adam(1e-3)
    leaves, structure = jax.tree.flatten((params, optimizer.init(params)))
    data = jnp.asarray((X * 255).round().astype(np.uint8)), jnp.asarray(Y)

    def step(leaves, data, rows):
        params, slots = structure.unflatten(leaves)
        x, y = data[0][rows] / 255, data[1][rows]
        (loss, logits), grads = jax.value_and_grad(
            lambda params: loss_and_logits(nnx.merge(graph, params), x, y), has_aux=True
        )(params)
        updates, slots = optimizer.update(grads, slots)
        state = optax.apply_updates(params, updates), slots
        return jax.tree.leaves(state), (loss, (logits.argmax(-1) == y).mean())

    def epoch(leaves, data, rows):
        return jax.lax.scan(lambda leaves, each: step(leaves, data, each), leaves, rows)

    call = jax.jit(epoch if scanned_steps else step, donate_argnums=0)

    def advance(rows):
        nonlocal leaves
        for each in rows.reshape(-1, scanned_steps, BATCH) if scanned_steps else rows:
            leaves, _ = call(leaves, data, each)
        return leaves

    jax.block_until_ready(advance(order(scanned_steps or 3)))
    return advance


def by_hand(name):
    return steady(pure_loop(name, 0), STEPS[name])


def one_scan(name):
    if name == "cnn":
        return steady(pure_loop(name, SLOW_STEPS), SLOW_STEPS)
    return steady(pure_loop(name, EPOCH), STEPS[name])


def with_display(mode):
    """The MLP's rate, and the share of its training time that went on being watched."""
    spent, tick = [], Watching.tick

    def timed_tick(*given):
        started = time.perf_counter()
        tick(*given)
        spent.append(time.perf_counter() - started)

    with (
        mock.patch.dict(os.environ, TPUKIT_DISPLAY=mode),
        mock.patch.object(Watching, "tick", timed_tick),
    ):
        rate = tpukit_flax("mlp")
    return rate, sum(spent) / (STEPS["mlp"] * BATCH / rate)


def late_update(steps):
    """The seconds and the bytes of one update of the dashboard, this far into a run."""
    with tk.Run() as run:
        noise = np.random.default_rng(0).random((steps, 2))
        run._add_steps(("loss", "accuracy"), noise)
        dashboard, times = run._watching._watcher, []
        for _ in range(21):
            run._add_steps(("loss", "accuracy"), noise[:500])
            started = time.perf_counter()
            dashboard.update(run.progress())
            times.append(time.perf_counter() - started)
        size = len(dashboard._summary.value) + len(dashboard._curves._charts.value)
    return float(np.median(times)), size
