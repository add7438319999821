"""What a peak is, for plain JAX and the TPU's kernel alike.

A peak ends where the signal falls, if its latest change before that was a rise. One integer holds
a change's position and direction, so a running maximum finds the latest, over any plateau.
"""

from typing import Any

import jax.numpy as jnp


def changes(previous: Any, sample: Any, position: Any) -> Any:
    """Twice the position, plus one for a rise. Zero where nothing changes."""
    return jnp.where(
        sample > previous, 2 * position + 1, jnp.where(sample == previous, 0, 2 * position)
    )


def ended(previous: Any, sample: Any, position: Any, latest: Any) -> tuple[Any, Any]:
    """Whether a peak ended just before each sample, and its middle. `latest` is before it too."""
    return (sample < previous) & (latest & 1 == 1), ((latest >> 1) + position - 1) >> 1
