"""Matrix products, arranged for the device that a step is traced for."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from tpukit.data.batch import Batch
from tpukit.hardware.cores import usable_cores

_PART_TOKENS = 256
_MOST_CORES = 4  # As on Colab and Kaggle. So small a part may not keep more of them busy.


def device_kind() -> str:
    """By the mesh, if there is one: in preflight it is not this machine's."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return device.device_kind


def parts_on_cpu(batch: Batch) -> int:
    """Into how many equal parts to cut a batch of tokens.

    A whole batch outgrows the caches, and the system maps so much memory afresh at every step.
    """
    rows, length = batch["x"].shape
    most = rows * length // _PART_TOKENS if usable_cores() <= _MOST_CORES else 1
    return max(parts for parts in range(1, max(most, 1) + 1) if rows % parts == 0)


def product_in_float32(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum for logits, which bfloat16 would round to the nearest half or so.

    float16 is fine enough to convert afterwards, which keeps its gradients on tensor cores.
    """
    wide = None if left.dtype == jnp.float16 else jnp.float32
    return jnp.einsum(subscripts, left, right, preferred_element_type=wide).astype(jnp.float32)


def dense_product(x: jax.Array, kernel: jax.Array, *dimensions: Any, **options: Any) -> jax.Array:
    """The `dot_general` of an `nnx.Linear`."""
    if device_kind() == "cpu":
        return _cpu_product(x, kernel)
    return jax.lax.dot_general(x, kernel, *dimensions, **options)


@jax.custom_vjp
def _cpu_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _gradients(saved: Any, slope: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA's fast CPU kernel takes no transposed left side, so transpose the narrower one first.

    The barriers keep XLA from folding the transpositions back into the product.
    """
    x, kernel = saved
    inputs, slopes = (each.reshape(-1, each.shape[-1]) for each in (x, slope))
    if inputs.shape[1] <= slopes.shape[1]:
        of_kernel = optimization_barrier(inputs.T) @ slopes
    else:
        of_kernel = optimization_barrier(optimization_barrier(slopes.T) @ inputs).T
    return (slopes @ kernel.T).reshape(x.shape), of_kernel


_cpu_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _gradients)
