"""Models and shapes that several of these files check."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def examples(*shape, dtype=np.float32, labels=()):
    return np.zeros((64, *shape), dtype), np.zeros((64, *labels), np.int32)


def perceptron(*sizes):
    def make():
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(a, b, rngs=rngs) for a, b in pairwise(sizes)]
        return nnx.Sequential(*[each for layer in layers for each in (layer, nnx.relu)][:-1])

    return make


class Transformer(nnx.Module):
    def __init__(self, layers=24, width=2048, words=32000):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(words, width, dtype=jnp.bfloat16, rngs=rngs)
        self.entry = nnx.Linear(width, width, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)
        sizes = {"mix": (width, 3 * width), "up": (width, 4 * width), "down": (4 * width, width)}
        for name, size in sizes.items():
            setattr(self, name, nnx.Param(jax.random.normal(rngs.params(), (layers, *size))))

    def __call__(self, tokens):
        @jax.checkpoint
        def layer(x, weights):
            mix, up, down = (each.astype(x.dtype) for each in weights)
            heads = jnp.split((x @ mix).reshape(*x.shape[:2], -1, 128), 3, axis=2)
            x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
            return x + nnx.gelu(x @ up) @ down, None

        weights = self.mix[...], self.up[...], self.down[...]
        return self.embed.attend(jax.lax.scan(layer, self.entry(self.embed(tokens)), weights)[0])


class Recommender(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table = nnx.Embed(2_000_000, 64, rngs=rngs)
        self.top = perceptron(26 * 64, 256, 2)()

    def __call__(self, ids):
        return self.top(self.table(ids).reshape(len(ids), -1))


def codes(findings):
    return [finding.code for finding in findings]
