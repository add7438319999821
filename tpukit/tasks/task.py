"""`Task` and `Loss`: what the loop needs from a model, whatever its framework."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from tpukit.data.batch import Batch

DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class Loss:
    """What a Flax or PyTorch loss returns when one value an example is not enough.

    Every array has one row an example and may have more axes, such as tokens. `weights` counts
    each value; 0 leaves it out. Metrics are weighted too, if they have the weights' axes.
    """

    values: Any
    _: KW_ONLY
    metrics: Mapping[str, Any] = field(default_factory=dict)
    weights: Any = None


class Step(NamedTuple):
    """What differs between training steps. All of it is traced, so none of it recompiles."""

    number: Any
    """Counted from 1."""
    key: Any
    """A JAX random key, new at each step and fixed by the seed."""
    learning_rate_scale: Any
    """What to multiply the optimizer's update by; 1 unless the user has changed it."""


def _unchanged(state: Any) -> Any:
    return state


@dataclass(frozen=True, kw_only=True)
class Task:
    """A model as a record of functions over a state that the loop never looks into.

    `fit` takes one in place of a model. The fields are provisional, and may change.
    """

    init: Callable[[], Any]
    """Gives the state: any pytree of arrays."""
    train_step: Callable[[Any, Batch, Step], tuple[Any, Mapping[str, Any]]]
    """Gives the next state and scalar metrics. It is traced, so it must be pure.

    The metric "finite", if present, says whether the update is sound. It is not recorded, and
    where steps are not fused, the loop relies on it in place of checking the whole state.
    """
    test_step: Callable[[Any, Batch], Any] | None = None
    """Gives a `Loss`, or one value an example. The loop pads, masks and averages."""
    evaluate: Callable[[Any, Iterable[Batch]], dict[str, float]] | None = None
    """In place of `test_step`, for metrics that are not means. Gets unpadded NumPy batches."""
    predict_step: Callable[[Any, Batch], Any] | None = None
    """Gives raw outputs, one row an example."""
    finalize: Callable[[Any], Any] = _unchanged
    """Changes the state once, when training has ended normally."""
    export: Callable[[Any], Any] = _unchanged
    """Gives what `run.model` holds."""
    check_labels: Callable[[Any], None] | None = None
    """Raises for NumPy labels that the loss cannot take."""
    outputs: str | None = None
    """What `predict_step` gives: "logits", "probabilities" or "numbers"."""
    per_token: bool = False
    """Whether the loss is the cross-entropy of each token, so that it gives a perplexity."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Facts for `run.settings`, by which runs are compared."""
    state_names: Sequence[str] | None = None
    """What checkpoints call each array of the state; by default, its path."""
    precision: str = "float32"
    framework: str = "jax"


def describe_rate(rate: Any) -> float | str:
    return float(f"{rate:.6g}") if isinstance(rate, numbers.Real) else "a schedule"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Those of `fit`'s options that shape the step."""

    optimizer: Any = None
    learning_rate: Any = None
    loss: Any = None
    precision: str = "auto"
    sharding: str = "data"
    accumulate: int = 1
    seed: int = 0
    from_factory: bool = False
    """Whether nobody else holds the model's first weights, so that they need no copy."""
