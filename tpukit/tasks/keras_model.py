"""What Keras models need on either backend. Every private Keras name is in the keras_* files."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras

from tpukit.data.batch import Batch, model_inputs
from tpukit.errors import Error, warn
from tpukit.tasks.labels import check_range
from tpukit.tasks.task import DEFAULT_RATE, Recipe

_ABSENT = object()


@contextmanager
def patched(target: Any, name: str, value: Any) -> Iterator[None]:
    """Change one instance's attribute while a step is traced, unseen by Keras's tracking."""
    previous = vars(target).get(name, _ABSENT)
    vars(target)[name] = value
    try:
        yield
    finally:
        if previous is _ABSENT:
            del vars(target)[name]
        else:
            vars(target)[name] = previous


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras seeds each new layer from Python's generator. The user's own state is put back."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def as_keras_data(batch: Batch) -> tuple[Any, ...]:
    rest = (
        [batch.get("y"), batch["sample_weight"]] if "sample_weight" in batch else [batch.get("y")]
    )
    return (model_inputs(batch), *rest) if "y" in batch or len(rest) > 1 else (model_inputs(batch),)


def overrides(model: Any, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def flat_logs(logs: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Logs as float32 scalars. A vector, such as a per-class F1, becomes `name_0`, `name_1`..."""
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat |= flat_logs(value, f"{prefix}{name}_")
            continue
        values = keras.ops.reshape(
            keras.ops.cast(keras.ops.convert_to_tensor(value), "float32"), -1
        )
        for index in range(count := values.shape[0]):
            flat[f"{prefix}{name}" if count == 1 else f"{prefix}{name}_{index}"] = values[index]
    return flat


def compile_if_needed(model: Any, sample: Batch, recipe: Recipe) -> None:
    """Leave a compiled model as it is; give any other `fit`'s defaults."""
    given = [
        name for name in ("optimizer", "loss", "learning_rate") if getattr(recipe, name) is not None
    ]
    if model.compiled:
        if given:
            raise Error(
                f"This Keras model is compiled, and keeps its own {given[0]}. Leave out "
                f"{given[0]}=, or change it in model.compile(...)."
            )
        if model.optimizer is None:
            raise Error("This Keras model was compiled with optimizer=None. Compile it with one.")
        if model.run_eagerly:
            warn("tk.fit always compiles the step, so run_eagerly=True has no effect here.")
        return
    if "y" not in sample:
        raise Error('The data has no labels ("y") for the default loss. Add them, or compile it.')
    if not isinstance(recipe.optimizer, keras.Optimizer | str | None):
        raise Error("A Keras model needs a Keras optimizer, such as keras.optimizers.AdamW(1e-3).")
    if sample["y"].dtype.kind == "f":
        loss, metrics = keras.losses.MeanSquaredError(), [keras.metrics.MeanAbsoluteError("mae")]
    else:
        logits = not _ends_in_probabilities(model)
        if _output_shape(model, sample)[-1] > 1:
            loss, metrics = keras.losses.SparseCategoricalCrossentropy(logits), ["accuracy"]
        else:
            loss = keras.losses.BinaryCrossentropy(logits)
            metrics = [keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if logits else 0.5)]
    rate = DEFAULT_RATE if recipe.learning_rate is None else recipe.learning_rate
    optimizer = recipe.optimizer or keras.optimizers.Adam(rate)
    model.compile(optimizer=optimizer, loss=recipe.loss or loss, metrics=metrics)


def build(model: Any, sample: Batch) -> None:
    """Create the variables of the model, its metrics and its optimizer."""
    model._symbolic_build(data_batch=as_keras_data(sample))


def _output_shape(model: Any, sample: Batch) -> tuple[int, ...]:
    inputs = keras.tree.map_structure(
        lambda value: keras.KerasTensor(value.shape, value.dtype.name), model_inputs(sample)
    )
    outputs = model(inputs)
    if not hasattr(outputs, "shape"):
        raise Error("This Keras model has several outputs. Compile it with a loss for each.")
    return tuple(outputs.shape)


def _leaf_layers(model: Any) -> list[Any]:
    return [layer for layer in _layers(model) if not hasattr(layer, "layers")]


def _layers(model: Any) -> list[Any]:
    return list(model._flatten_layers(include_self=False))


def _output_layers(model: Any) -> list[Any]:
    """The layers that give the outputs; for a subclass, the one that it declares last."""
    if not getattr(model, "layers", None):
        return [model]
    if isinstance(model, keras.Sequential) or not getattr(model, "outputs", None):
        return _output_layers(model.layers[-1])
    makers = [output._keras_history.operation for output in model.outputs]
    return [layer for maker in makers for layer in _output_layers(maker)]


def _ends_in_probabilities(model: Any) -> bool:
    last = _output_layers(model)[-1]
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__)
    return name.lower() in ("softmax", "sigmoid")


def _describe_outputs(model: Any, sample: Batch) -> dict[str, Any]:
    """The task's fields that follow from the compiled loss."""
    loss = model.loss[0] if isinstance(model.loss, list) and len(model.loss) == 1 else model.loss
    if loss is None or isinstance(loss, list | tuple | dict) or "y" not in sample:
        return {}
    loss = keras.losses.get(loss)
    name = getattr(getattr(loss, "fn", loss), "__name__", "")
    options = getattr(loss, "_fn_kwargs", {})
    if "crossentropy" not in name:
        return {"outputs": "numbers"} if sample["y"].dtype.kind == "f" else {}
    described: dict[str, Any] = {
        "outputs": "logits" if options.get("from_logits") else "probabilities"
    }
    if name == "binary_crossentropy":
        described["check_labels"] = partial(check_range, outputs=1)
    elif name == "sparse_categorical_crossentropy" and not overrides(model, "train_step"):
        count = _output_shape(model, sample)[options.get("axis", -1)]
        described["check_labels"] = partial(
            check_range, outputs=count, ignored=options.get("ignore_class")
        )
    return described


def warn_if_rescaled_twice(model: Any) -> None:
    """For images that tpukit has already scaled to 0..1."""
    for layer in _leaf_layers(model):
        scale = getattr(layer, "scale", None) if isinstance(layer, keras.layers.Rescaling) else None
        if isinstance(scale, float) and scale < 0.01:
            warn(
                f"Images reach the model in 0..1, and its layer {layer.name!r} scales them by "
                f"{scale:.3g} again. Remove it, or use tk.data.arrays(x, y, images=False)."
            )


@dataclass(frozen=True)
class Trainee:
    """A built model, with what `fit` adds to it only while its step is traced."""

    model: Any
    optimizer: Any
    """The model's own, or that one inside a loss scaler."""
    precision: str
    half_layers: list[Any]

    @classmethod
    def of(cls, model: Any, asked: str, chips: str) -> "Trainee":
        layers = _layers(model)
        own = {layer.compute_dtype for layer in layers} & {"float16", "bfloat16"}
        precision = max(own) if own else chips if asked == "auto" else asked
        optimizer = model.optimizer
        unscaled = precision == "float16" and not hasattr(optimizer, "inner_optimizer")
        if unscaled and overrides(model, "train_step"):
            why = (
                "float16 needs loss scaling, and this model's own train_step may not do it. To "
                "use float16, compile it with a keras.optimizers.LossScaleOptimizer and call "
                "self.optimizer.scale_loss(loss)."
            )
            if asked != "auto":
                raise Error(why)
            warn(f"This model keeps the precision that it was built with: {why}")
            return cls(model, optimizer, max(own, default="float32"), [])
        if unscaled:
            scaler = keras.optimizers.LossScaleOptimizer(optimizer)
            with patched(optimizer, "build", lambda variables: None):  # It is built already.
                scaler.build(model.trainable_variables)
            optimizer = scaler
        if own or precision == "float32":
            return cls(model, optimizer, precision, [])
        # The outputs stay float32, since the loss is computed from them. Layers without weights
        # follow their neighbours, as under Keras's own mixed policies.
        last = {id(layer) for layer in _output_layers(model)}
        half = [layer for layer in _leaf_layers(model) if id(layer) not in last]
        return cls(model, optimizer, precision, [each for each in half if _may_halve(each)])

    @property
    def variables(self) -> list[Any]:
        """What the state holds the values of, in order."""
        others = [
            value
            for value in vars(self.model).values()
            if isinstance(value, keras.Optimizer) and value is not self.model.optimizer
        ]
        slots = [variable for each in (self.optimizer, *others) for variable in each.variables]
        return [*self.model.trainable_variables, *self.model.non_trainable_variables, *slots]

    def task_fields(self, sample: Batch) -> dict[str, Any]:
        """Those of the task's fields that are the same on every backend."""
        return {
            "finalize": self.finalize,
            "parameters": sum(math.prod(weight.shape) for weight in self.model.trainable_weights),
            "precision": self.precision,
            **_describe_outputs(self.model, sample),
        }

    @contextmanager
    def training(self, learning_rate_scale: Any) -> Iterator[None]:
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        rate = inner._get_current_learning_rate
        with ExitStack() as stack:
            stack.enter_context(patched(self.model, "optimizer", self.optimizer))
            stack.enter_context(
                patched(inner, "_get_current_learning_rate", lambda: learning_rate_scale * rate())
            )
            for layer in self.half_layers:
                policy = keras.DTypePolicy(f"mixed_{self.precision}")
                stack.enter_context(patched(layer, "_dtype_policy", policy))
            yield

    def finalize(self, state: list[Any]) -> list[Any]:
        """An optimizer with `use_ema` ends by putting its averages in the weights."""
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        if not inner.use_ema:
            return state
        values = dict(zip(map(id, self.variables), state, strict=True))
        averages = inner._model_variables_moving_average
        for weight, average in zip(inner._trainable_variables, averages, strict=True):
            if average is not None:
                values[id(weight)] = keras.ops.copy(values[id(average)])
        return [values[id(variable)] for variable in self.variables]


def _may_halve(layer: Any) -> bool:
    # Layers that prepare raw inputs need their range: 70,000 is infinite in float16.
    prepares = ".preprocessing." in type(layer).__module__
    return layer.dtype_policy.name == "float32" and not prepares


def refuse_accumulation() -> Error:
    return Error(
        "accumulate= needs a train_step that applies self.optimizer exactly once, and this one "
        "does not. Leave it out, or use gradient_accumulation_steps on each Keras optimizer."
    )
