"""The models of the published runs that `estimates.py` compares with, in Flax NNX."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

HALF = jnp.bfloat16


class ConvNorm(nnx.Module):
    def __init__(self, inputs, outputs, size, stride, rngs):
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, use_bias=False, dtype=HALF, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, dtype=HALF, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.conv(x))


class Bottleneck(nnx.Module):
    def __init__(self, inputs, width, stride, rngs):
        self.narrow = ConvNorm(inputs, width, 1, 1, rngs)
        self.middle = ConvNorm(width, width, 3, stride, rngs)
        self.widen = ConvNorm(width, 4 * width, 1, 1, rngs)
        self.skip = ConvNorm(inputs, 4 * width, 1, stride, rngs) if inputs != 4 * width else None

    def __call__(self, x):
        y = self.widen(nnx.relu(self.middle(nnx.relu(self.narrow(x)))))
        return nnx.relu(y + (x if self.skip is None else self.skip(x)))


class ResNet50(nnx.Module):
    def __init__(self):
        rngs, blocks, inputs = nnx.Rngs(0), [], 64
        for stage, count in enumerate((3, 4, 6, 3)):
            for index in range(count):
                blocks.append(
                    Bottleneck(inputs, 64 << stage, 2 if stage and not index else 1, rngs)
                )
                inputs = 256 << stage
        self.stem = ConvNorm(3, 64, 7, 2, rngs)
        self.blocks = nnx.Sequential(*blocks)
        self.head = nnx.Linear(inputs, 1000, dtype=HALF, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), "SAME")
        return self.head(self.blocks(x).mean((1, 2)))


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    gated: bool = False
    tied: bool = True
    attention: str = "plain"
    scanned: bool = True
    """If so, the backward pass computes each layer again; if not, only its attention."""


GPT2_XL = Shape(48, 1600, 25, 25, 6400, 50257)
MPT_1B = Shape(24, 2048, 16, 16, 8192, 50368, scanned=False)
LLAMA_8B = Shape(32, 4096, 32, 8, 14336, 128256, gated=True, tied=False, attention="splash")


def _by_row(x):
    return jax.lax.with_sharding_constraint(x, PartitionSpec("data"))


def _splash(query, key, value):
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = query.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")
    sizes = splash.BlockSizes(
        **{f"block_{name}": 1024 for name in names}, use_fused_bwd_kernel=True
    )

    def local(*arrays):
        mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
        kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes)
        return jax.vmap(kernel)(*(each.swapaxes(1, 2) for each in arrays)).swapaxes(1, 2)

    rows = PartitionSpec("data")
    return jax.shard_map(local, in_specs=(rows,) * 3, out_specs=rows, check_vma=False)(
        query, key, value
    )


class Layer(nnx.Module):
    def __init__(self, shape, rngs):
        self.shape = shape
        linear = partial(nnx.Linear, use_bias=False, dtype=HALF, rngs=rngs)
        keys = shape.width // shape.heads * shape.key_heads
        self.before = nnx.LayerNorm(shape.width, dtype=HALF, rngs=rngs)
        self.query, self.out = linear(shape.width, shape.width), linear(shape.width, shape.width)
        self.key, self.value = linear(shape.width, keys), linear(shape.width, keys)
        self.between = nnx.LayerNorm(shape.width, dtype=HALF, rngs=rngs)
        self.up, self.down = linear(shape.width, shape.hidden), linear(shape.hidden, shape.width)
        self.gate = linear(shape.width, shape.hidden) if shape.gated else None

    def __call__(self, x):
        shape, normed = self.shape, self.before(x)
        split = (*x.shape[:2], -1, shape.width // shape.heads)
        parts = [
            _by_row(each(normed)).reshape(split) for each in (self.query, self.key, self.value)
        ]
        attend = partial(jax.nn.dot_product_attention, is_causal=True)
        attend = _splash if shape.attention == "splash" else attend
        attend = attend if shape.scanned else jax.checkpoint(attend)
        x = _by_row(x + self.out(attend(*parts).reshape(x.shape)))
        normed = self.between(x)
        hidden = _by_row(self.up(normed))
        hidden = nnx.gelu(hidden) if self.gate is None else hidden * nnx.silu(self.gate(normed))
        return _by_row(x + self.down(hidden))


class Transformer(nnx.Module):
    """Positions are left out: every way of encoding them costs under 1% of a step."""

    def __init__(self, shape):
        rngs, self.shape = nnx.Rngs(0), shape
        self.embed = nnx.Embed(shape.vocabulary, shape.width, dtype=HALF, rngs=rngs)
        if shape.scanned:
            keys = jax.random.split(rngs.params(), shape.layers)
            self.layers = nnx.vmap(lambda key: Layer(shape, nnx.Rngs(key)))(keys)
        else:
            self.layers = nnx.Sequential(*(Layer(shape, rngs) for _ in range(shape.layers)))
        self.norm = nnx.LayerNorm(shape.width, dtype=HALF, rngs=rngs)
        head = partial(nnx.Linear, shape.width, shape.vocabulary, use_bias=False, dtype=HALF)
        self.head = None if shape.tied else head(rngs=rngs)

    def __call__(self, tokens):
        x = _by_row(self.embed(tokens))
        if self.shape.scanned:
            graph, weights = nnx.split(self.layers)
            layer = jax.checkpoint(lambda x, own: (nnx.merge(graph, own)(x), None))
            x = jax.lax.scan(layer, x, weights)[0]
        else:
            x = self.layers(x)
        x = self.norm(x)
        return _by_row(self.embed.attend(x) if self.head is None else self.head(x))
