"""JAX losses: the default ones, and exact sums of any."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpukit.data.batch import Batch, rows_of, take
from tpukit.errors import Error
from tpukit.tasks.labels import check_numbers_match, is_one_hot
from tpukit.tasks.task import Loss

Sums = dict[str, tuple[Any, Any]]
"""Each metric's weighted total and its total weight, in float32."""


def sums(result: Any, batch: Batch, real: Any = None) -> Sums:
    """Sum what a loss returned. `real` marks the rows that are not filler."""
    loss = result if isinstance(result, Loss) else Loss(result)
    if reserved := {"loss", "finite"} & set(loss.metrics):
        raise Error(f"The metric name {reserved.pop()!r} is taken. Choose another.")
    rows = rows_of(batch)
    weights = None if loss.weights is None else _per_example("weights", loss.weights, rows)
    totals = {}
    for name, given in {"loss": loss.values, **loss.metrics}.items():
        values = _per_example(name, given, rows)
        weight = jnp.ones(rows)
        if weights is not None and values.shape[: weights.ndim] == weights.shape:
            weight = weights
        elif weights is not None and name == "loss":
            raise Error(
                f"The loss has the shape {values.shape} and its weights {weights.shape}. Give "
                "one weight a value, or one an example."
            )
        weight = _spread(weight, values) * (1 if real is None else _spread(real, values))
        # `where`, since a value that is left out may be NaN.
        totals[name] = jnp.sum(jnp.where(weight != 0, values, 0) * weight), jnp.sum(weight)
    return totals


def check_rows_stay_apart(test_step: Callable[..., Any], state: Any, sample: Batch) -> None:
    """Refuse a loss that broadcasts (B, 1) against (B,), and so pairs all examples with all."""

    def shape(rows: int) -> tuple[int, ...]:
        def values(state: Any, batch: Batch) -> Any:
            result = test_step(state, batch)
            return result.values if isinstance(result, Loss) else result

        batch = take(sample, np.zeros(rows, int))
        return tuple(getattr(jax.eval_shape(values, state, batch), "shape", ()))

    rows = rows_of(sample)
    if rows in (first := shape(rows))[1:] and shape(2 * rows)[1:] != first[1:]:
        raise Error(
            f"The loss has the shape {first} for {rows} examples, so it compares each with every "
            "other. Outputs of shape (B, 1) and labels of shape (B,) do that: use outputs[:, 0]."
        )


def mean(total: Any, weight: Any) -> Any:
    return total / jnp.where(weight == 0, 1, weight)


def _spread(leading: Any, values: Any) -> Any:
    padded = leading.reshape(leading.shape + (1,) * (values.ndim - leading.ndim))
    return jnp.broadcast_to(padded, values.shape)


def _per_example(name: str, values: Any, rows: int) -> Any:
    shape = getattr(values, "shape", None)
    if not shape or shape[0] != rows:
        got = f"a {type(values).__name__}" if shape is None else f"the shape {shape}"
        raise Error(
            f"The loss function gave {got} for {name!r}, but it must give one value for each of "
            f"the {rows} examples, so that means over uneven batches are exact. Leave out the "
            "final .mean(); to add metrics, return tk.Loss(values, metrics={...})."
        )
    return jnp.asarray(values, jnp.float32)


def default_loss(outputs: Any, labels: Any) -> Callable[[Any, Batch], Loss]:
    """The loss for outputs and labels of these shapes and types."""
    if not hasattr(outputs, "shape"):
        raise Error(f"The model gives a {type(outputs).__name__}, not one array. Pass loss=.")
    shapes = f"The model gives outputs of shape {outputs.shape} for labels of shape {labels.shape}"
    if is_one_hot(labels) and outputs.shape == labels.shape:
        return lambda logits, batch: _cross_entropy(logits, batch | {"y": batch["y"].argmax(-1)})
    if labels.dtype.kind == "f":
        check_numbers_match(outputs.shape, labels.shape)
        return _squared_error
    if outputs.shape in (labels.shape, (*labels.shape, 1)):
        if labels.ndim > 1 and outputs.shape == labels.shape:
            raise Error(
                f"{shapes}, which could be several tags or amounts. For amounts, make them "
                "floats; for tags, pass loss=."
            )
        return _binary_cross_entropy
    if outputs.shape[:-1] != labels.shape:
        raise Error(f"{shapes}. Give one logit for each class of each label, or pass loss=.")
    return _cross_entropy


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
