"""Steady tokens a second for the tiny GPT-2 on a CPU: `tk.fit`, a jitted loop and PyTorch.

    python benchmarks/gpt.py [--repeats 3] [--steps 8]

All start from the same weights, and train with Adam in float32 on 16 x 128 bytes a step of Python's
language reference. Each takes the batch whole, and in eight parts whose gradients are added up,
which suits a CPU's caches. They take turns, and each figure is the median of its turns.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch.nn import functional

import tpukit as tk

BATCH, LENGTH, RATE = 16, 128, 1e-3
PARTS = (1, 8)


def with_fit(model, data, parts):
    def train(steps):
        """Timed by the run's own clock, which leaves out compiling and includes the first step."""
        options = {"batch_size": BATCH, "learning_rate": RATE, "accumulate": parts}
        run = tk.fit(nnx.clone(model), data, steps=steps, **options)
        return steps * BATCH / run.progress().examples_per_second

    return train


def by_hand(model, batches, parts):
    optimizer = optax.adam(RATE)

    def loss(model, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean() / parts

    def step(model, slots, x, y):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(model, *part)), None

        if parts == 1:
            value, gradient = jax.value_and_grad(loss)(model, x, y)
        else:
            zero = jax.tree.map(jnp.zeros_like, (0.0, model))
            divided = [each.reshape(parts, -1, LENGTH) for each in (x, y)]
            (value, gradient), _ = jax.lax.scan(add, zero, divided)
        updates, slots = optimizer.update(gradient, slots)
        return optax.apply_updates(model, updates), slots, value

    state = jax.tree.map(jnp.copy, (model, optimizer.init(model)))
    step = jax.jit(step, donate_argnums=(0, 1)).lower(*state, *batches[0]).compile()

    def train(steps):
        nonlocal state
        started = time.perf_counter()
        for x, y in batches[:steps]:
            *state, value = step(*state, x, y)
        jax.block_until_ready((state, value))
        return time.perf_counter() - started

    return train


def in_pytorch(model, batches, parts):
    """Eager, with PyTorch's fused attention and fused Adam."""
    weights = []

    def weight(array):
        weights.append(torch.tensor(np.asarray(array).copy(), requires_grad=True))
        return weights[-1]

    def linear(layer):
        kernel, bias = weight(layer.kernel[...].T), weight(layer.bias[...])
        return lambda x: functional.linear(x, kernel, bias)

    def norm(layer):
        scale, bias = weight(layer.scale[...]), weight(layer.bias[...])
        return lambda x: functional.layer_norm(x, scale.shape, scale, bias)

    def block(ours):
        first, second = norm(ours.attention_norm), norm(ours.mlp_norm)
        layers = (ours.attention_in, ours.attention_out, ours.mlp_in, ours.mlp_out)
        attention_in, attention_out, mlp_in, mlp_out = map(linear, layers)

        def call(x):
            heads = attention_in(first(x)).unflatten(2, (3 * ours.heads, -1)).transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
            x = x + attention_out(mixed.transpose(1, 2).flatten(2))
            return x + mlp_out(functional.gelu(mlp_in(second(x)), approximate="tanh"))

        return call

    tokens, positions = weight(model.tokens.embedding[...]), weight(model.positions.embedding[...])
    layers = [*map(block, model.blocks.layers), norm(model.norm)]
    optimizer = torch.optim.Adam(weights, RATE, fused=True)
    tensors = [[torch.tensor(each, dtype=torch.long) for each in batch] for batch in batches]

    def logits(ids):
        x = functional.embedding(ids, tokens) + positions
        for layer in layers:
            x = layer(x)
        return x @ tokens.T

    ours = jax.jit(lambda model: model(batches[0][0][:1]))(model)
    np.testing.assert_allclose(logits(tensors[0][0][:1]).detach(), ours, atol=1e-4)

    def train(steps):
        started = time.perf_counter()
        for x, y in tensors[:steps]:
            optimizer.zero_grad()
            for ids, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
                loss = functional.cross_entropy(logits(ids).flatten(0, 1), labels.flatten())
                (loss / parts).backward()
            optimizer.step()
        return time.perf_counter() - started

    train(1)  # Its first step makes the optimizer's state.
    return train


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    os.environ["TPUKIT_DISPLAY"] = "off"
    runtime = tk.connect("cpu")
    print(f"{runtime.device_name}, jax {jax.__version__}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "python.txt")).write_text("".join(topics.values()), encoding="utf-8")
        data = tk.data.text(path, length=LENGTH)
    batches = [(batch["x"], batch["y"]) for batch in data.batches(BATCH, shuffle=True)][:-1]
    model, steps = tk.models.gpt2(context=LENGTH), min(options.steps, len(batches))

    contenders = {}
    for parts in PARTS:
        contenders["tk.fit", parts] = with_fit(model, data, parts)
        contenders["Jitted loop by hand", parts] = by_hand(model, batches, parts)
        contenders["PyTorch", parts] = in_pytorch(model, batches, parts)
    rates = {key: [] for key in contenders}
    for _ in range(options.repeats):
        for key, train in contenders.items():
            rates[key].append(steps * BATCH * LENGTH / train(steps))
    median = {key: statistics.median(each) for key, each in rates.items()}

    print("\n| | parts | tokens/s | range |\n|---|--:|--:|--:|")
    for (name, parts), each in rates.items():
        spread = f"{min(each):,.0f} to {max(each):,.0f}"
        print(f"| {name} | {parts} | {median[name, parts]:,.0f} | {spread} |")
    for peer, target in (("Jitted loop by hand", 0.95), ("PyTorch", 1.0)):
        for case, among in (("whole batch", PARTS[:1]), ("each at its best", PARTS)):
            ours, theirs = (max(median[name, n] for n in among) for name in ("tk.fit", peer))
            verdict = "met" if ours / theirs >= target else "MISSED"
            print(f"tk.fit / {peer}, {case}: {ours / theirs:.2f} (target {target}: {verdict})")


if __name__ == "__main__":
    main()
