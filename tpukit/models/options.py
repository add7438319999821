"""The options that every model takes."""

import numbers

from flax import nnx

from tpukit.errors import Error, check_count
from tpukit.runtime import live_runtime


def seeded_rngs(seed: int) -> nnx.Rngs:
    # The first array starts JAX wherever it lands, so check the accelerator before making one.
    live_runtime("jax")
    return nnx.Rngs(check_count("seed", seed, minimum=0))


def check_dropout(dropout: float) -> float:
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) < 1):
        raise Error(f"dropout={dropout!r} must be at least 0 and less than 1.")
    return float(dropout)
