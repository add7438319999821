"""JAX losses: the default ones, and exact sums of any."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpukit.data.batch import Batch, rows_of, take
from tpukit.tasks import loss_rules
from tpukit.tasks.task import Loss

Sums = dict[str, tuple[Any, Any]]
"""Each metric's weighted total and its total weight, in float32."""


def sums(result: Any, batch: Batch, real: Any = None) -> Sums:
    """Sum what a loss returned. `real` marks the rows that are not filler."""
    rows, totals = rows_of(batch), {}
    for name, given, weights in loss_rules.weighed(result, rows):
        values = jnp.asarray(given, jnp.float32)
        weight = jnp.ones(rows) if weights is None else jnp.asarray(weights, jnp.float32)
        weight = _spread(weight, values) * (1 if real is None else _spread(real, values))
        # `where`, since a value that is left out may be NaN.
        totals[name] = jnp.sum(jnp.where(weight != 0, values, 0) * weight), jnp.sum(weight)
    return totals


def check_rows_stay_apart(test_step: Callable[..., Any], state: Any, sample: Batch) -> None:
    def values(state: Any, batch: Batch) -> Any:
        result = test_step(state, batch)
        return result.values if isinstance(result, Loss) else result

    loss_rules.check_rows_stay_apart(
        lambda rows: jax.eval_shape(values, state, take(sample, np.zeros(rows, int))),
        rows_of(sample),
    )


def mean(total: Any, weight: Any) -> Any:
    return total / jnp.where(weight == 0, 1, weight)


def _spread(leading: Any, values: Any) -> Any:
    padded = leading.reshape(leading.shape + (1,) * (values.ndim - leading.ndim))
    return jnp.broadcast_to(padded, values.shape)


def default_loss(
    outputs: Any, labels: Any, inputs: Any
) -> tuple[Callable[[Any, Batch], Loss], dict[str, Any]]:
    """The loss for these outputs and NumPy data, and the task's fields that describe them."""
    kind = loss_rules.default_kind(outputs, labels)
    scores = {
        "one-hot": lambda logits, batch: _cross_entropy(
            logits, batch | {"y": batch["y"].argmax(-1)}
        ),
        "classes": _cross_entropy,
        "binary": _binary_cross_entropy,
        "numbers": _squared_error,
    }
    return scores[kind], loss_rules.describe(kind, outputs, labels, inputs)


def _cross_entropy(logits: Any, batch: Batch) -> Loss:
    labels = batch["y"].astype(jnp.int32)
    values = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    correct = logits.argmax(-1) == labels
    return Loss(values, metrics={"accuracy": correct}, weights=batch.get("sample_weight"))


def _binary_cross_entropy(logits: Any, batch: Batch) -> Loss:
    labels = batch["y"].astype(jnp.float32)
    logits = logits.astype(jnp.float32).reshape(labels.shape)
    values = optax.sigmoid_binary_cross_entropy(logits, labels)
    correct = (logits > 0) == labels
    return Loss(values, metrics={"accuracy": correct}, weights=batch.get("sample_weight"))


def _squared_error(outputs: Any, batch: Batch) -> Loss:
    errors = outputs.astype(jnp.float32).reshape(batch["y"].shape) - batch["y"]
    return Loss(errors**2, metrics={"mae": abs(errors)}, weights=batch.get("sample_weight"))
