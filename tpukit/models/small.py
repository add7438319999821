"""A multilayer perceptron and a convolutional network."""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpukit.data.adapt import as_data, first_batch
from tpukit.data.dataset import Dataset
from tpukit.errors import Error, check_count
from tpukit.models.options import check_dropout, seeded_rngs


class MLP(nnx.Module):
    """Dense layers with ReLU between them, on the flattened input."""

    def __init__(self, sizes: Sequence[int], *, dropout: float = 0.0, rngs: nnx.Rngs) -> None:
        self._arguments = json.dumps({"sizes": list(map(int, sizes)), "dropout": float(dropout)})
        layers: list[Any] = []
        for inputs, outputs in pairwise(sizes[:-1]):
            layers += [nnx.Linear(inputs, outputs, rngs=rngs), nnx.relu]
            layers += [nnx.Dropout(dropout, rngs=rngs)] if dropout else []
        self.hidden = nnx.Sequential(*layers) if layers else None
        # The outputs stay float32 at any precision, since the loss is computed from them.
        self.head = nnx.Linear(sizes[-2], sizes[-1], dtype=jnp.float32, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        return self.head(x if self.hidden is None else self.hidden(x))


class CNN(nnx.Module):
    """Blocks of 3 x 3 convolution, BatchNorm, ReLU and 2 x 2 max pooling, then an `MLP`."""

    def __init__(
        self,
        image_shape: Sequence[int],
        outputs: int,
        *,
        filters: Sequence[int],
        hidden: Sequence[int],
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        shapes = {"image_shape": image_shape, "filters": filters, "hidden": hidden}
        self._arguments = json.dumps(
            {name: list(map(int, sizes)) for name, sizes in shapes.items()}
            | {"outputs": int(outputs), "dropout": float(dropout)}
        )
        height, width, channels = image_shape
        layers: list[Any] = []
        for inputs, count in pairwise([channels, *filters]):
            layers += [
                nnx.Conv(inputs, count, (3, 3), use_bias=False, rngs=rngs),
                # With the usual 0.99, the running averages lag behind a short run.
                nnx.BatchNorm(count, momentum=0.9, rngs=rngs),
                nnx.relu,
                _halve,
            ]
            height, width = math.ceil(height / 2), math.ceil(width / 2)
        self.blocks = nnx.Sequential(*layers)
        sizes = [height * width * filters[-1], *hidden, outputs]
        self.dense = MLP(sizes, dropout=dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.dense(self.blocks(x if x.ndim == 4 else x[..., None]))


def _halve(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (2, 2), strides=(2, 2), padding="SAME")


def mlp(data: Any, *, hidden: Sequence[int] = (128,), dropout: float = 0.0, seed: int = 0) -> MLP:
    """A perceptron for this data, with one output a class, or one a number to predict."""
    shape, outputs = _sizes(data)
    sizes = [math.prod(shape), *_widths("hidden", hidden), outputs]
    return MLP(sizes, dropout=check_dropout(dropout), rngs=seeded_rngs(seed))


def cnn(
    data: Any,
    *,
    filters: Sequence[int] | None = None,
    hidden: Sequence[int] = (128,),
    dropout: float = 0.3,
    seed: int = 0,
) -> CNN:
    """A convolutional network for these images.

    `filters` has one entry a block. By default there are two blocks, and more for images
    larger than 32 pixels, so that the dense layers stay small.
    """
    shape, outputs = _sizes(data)
    if len(shape) not in (2, 3):
        raise Error(
            f"A CNN takes images of height x width x channels, and each x has the shape {shape}. "
            "Reshape the data, or use tk.models.mlp."
        )
    if filters is None:
        blocks = max(2, math.ceil(math.log2(max(shape[:2]) / 8)))
        filters = [min(32 * 2**block, 128) for block in range(blocks)]
    if not (filters := _widths("filters", filters)):
        raise Error("filters needs at least one block, as in filters=(32, 64).")
    return CNN(
        (*shape, 1)[:3],
        outputs,
        filters=filters,
        hidden=_widths("hidden", hidden),
        dropout=check_dropout(dropout),
        rngs=seeded_rngs(seed),
    )


def _widths(name: str, widths: Sequence[int] | int) -> list[int]:
    return [check_count(name, width) for width in np.atleast_1d(widths).tolist()]


def _sizes(data: Any) -> tuple[tuple[int, ...], int]:
    """The shape of one input, and the number of outputs."""
    data = as_data(data)
    if not isinstance(data, Dataset) and data._one_shot:
        raise Error("Sizing a model would use up this generator's first batch. Give it a Dataset.")
    batch = first_batch(data, 1)
    if not {"x", "y"} <= batch.keys():
        raise Error(
            f'These models need the fields "x" and "y", and the data has {list(batch)}. '
            "Give labels, as in tk.data.arrays(x, y)."
        )
    shape, label = batch["x"].shape[1:], batch["y"][0]
    if label.dtype.kind == "f" or label.ndim:
        return shape, int(label.size)
    if data.classes is None:
        raise Error(
            "The labels are whole numbers, but how many classes there are is not known. Give "
            "a stream classes=, or use tk.data.arrays(x, y), with y as floats for amounts."
        )
    labels = data._labels() if isinstance(data, Dataset) else None
    if labels is not None and len(data.classes) > max(100, 2 * len(labels)):
        raise Error(
            f"The labels run up to {len(data.classes) - 1:,} in {len(labels):,} examples, so they "
            "look like amounts, not classes. Make them floats to predict them, or text for classes."
        )
    return shape, len(data.classes)
