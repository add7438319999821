"""Reading a Keras model, and compiling and building it for the data."""

from functools import partial
from typing import Any

import keras
import numpy as np

from tpukit.data.batch import Batch, model_inputs, take
from tpukit.errors import Error, warn
from tpukit.tasks.labels import check_numbers_match, check_one_hot, check_range, is_one_hot
from tpukit.tasks.task import DEFAULT_RATE, Recipe

OURS = "_compiled_by_tpukit"


def as_keras_data(batch: Batch) -> tuple[Any, ...]:
    rest = (
        [batch.get("y"), batch["sample_weight"]] if "sample_weight" in batch else [batch.get("y")]
    )
    return (model_inputs(batch), *rest) if "y" in batch or len(rest) > 1 else (model_inputs(batch),)


def overrides(model: Any, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def compile_if_needed(model: Any, sample: Batch, recipe: Recipe) -> None:
    """Leave a model that its user compiled as it is; give any other `fit`'s defaults."""
    options = ("optimizer", "loss", "learning_rate")
    given = [name for name in options if getattr(recipe, name) is not None]
    if model.compiled:
        if model.optimizer is None:
            raise Error("This Keras model was compiled with optimizer=None. Compile it with one.")
        stale = _optimizer_is_stale(model)
        if not given and not stale:
            if model.run_eagerly:
                warn("tk.fit always compiles the step, so run_eagerly=True has no effect here.")
            return
        if vars(model).get(OURS) != id(model.optimizer):
            raise Error(
                f"This Keras model is compiled, and keeps its own {given[0]}. Leave out "
                f"{given[0]}=, or change it in model.compile(...)."
                if given
                else "This model's trainable layers have changed. Compile it with a new optimizer."
            )
    if "y" not in sample:
        raise Error('The data has no labels ("y") for the default loss. Add them, or compile it.')
    if not isinstance(recipe.optimizer, keras.Optimizer | str | None):
        raise Error("A Keras model needs a Keras optimizer, such as keras.optimizers.AdamW(1e-3).")
    loss, metrics = _default_loss(model, sample, checked=recipe.loss is None)
    rate = DEFAULT_RATE if recipe.learning_rate is None else recipe.learning_rate
    optimizer = recipe.optimizer or keras.optimizers.Adam(rate)
    model.compile(optimizer=optimizer, loss=recipe.loss or loss, metrics=metrics)
    vars(model)[OURS] = id(model.optimizer)


def _optimizer_is_stale(model: Any) -> bool:
    if not model.optimizer.built or overrides(model, "train_step"):
        return False
    known = model.optimizer._trainable_variables
    return set(map(id, known)) != set(map(id, model.trainable_variables))


def _default_loss(model: Any, sample: Batch, *, checked: bool) -> tuple[Any, list[Any]]:
    shape, labels = _output_shape(model, sample), sample["y"]
    if labels.dtype.kind == "f" and not is_one_hot(labels):
        if checked:
            check_numbers_match(shape, labels.shape)
        return keras.losses.MeanSquaredError(), [keras.metrics.MeanAbsoluteError("mae")]
    logits = not _ends_in_probabilities(model, sample, shape[-1])
    if is_one_hot(labels):
        return keras.losses.CategoricalCrossentropy(logits), ["accuracy"]
    if shape[-1] > 1:
        return keras.losses.SparseCategoricalCrossentropy(logits), ["accuracy"]
    accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if logits else 0.5)
    return keras.losses.BinaryCrossentropy(logits), [accuracy]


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


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers(include_self=False))


def is_matrix_layer(layer: Any) -> bool:
    kind = type(layer)
    return kind.__module__.startswith("keras.") and (
        kind.__name__ in ("Dense", "EinsumDense")
        or "Conv" in kind.__name__.removeprefix("ConvLSTM")
    )


def output_layers(model: Any) -> list[Any]:
    """The layers that give the outputs; for a subclass, the last matrix layer that it declares."""
    if not getattr(model, "layers", None):
        return [model]
    if isinstance(model, keras.Sequential):
        return output_layers(model.layers[-1])
    if not getattr(model, "outputs", None):
        return [layer for layer in all_layers(model) if is_matrix_layer(layer)][-1:] or [model]
    makers = [output._keras_history.operation for output in model.outputs]
    return [layer for maker in makers for layer in output_layers(maker)]


def _ends_in_probabilities(model: Any, sample: Batch, outputs: int) -> bool:
    if outputs > 1:  # A real row tells, wherever the softmax is.
        row = np.asarray(model(model_inputs(take(sample, slice(1)))), np.float32)
        return bool((row >= 0).all() and np.allclose(row.sum(axis=-1), 1, atol=1e-2))
    last = output_layers(model)[-1]
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__)
    return name.lower() == "sigmoid"


def describe_outputs(model: Any, sample: Batch) -> dict[str, Any]:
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
    elif name == "categorical_crossentropy" and OURS in vars(model) and is_one_hot(sample["y"]):
        described["check_labels"] = check_one_hot
    elif name == "sparse_categorical_crossentropy" and not overrides(model, "train_step"):
        count = _output_shape(model, sample)[options.get("axis", -1)]
        described["check_labels"] = partial(
            check_range, outputs=count, ignored=options.get("ignore_class")
        )
    return described


def warn_if_rescaled_twice(model: Any) -> None:
    """For images that tpukit has already scaled to 0..1."""
    for layer in all_layers(model):
        scale = getattr(layer, "scale", None) if isinstance(layer, keras.layers.Rescaling) else None
        if isinstance(scale, float) and scale < 0.01:
            warn(
                f"Images reach the model in 0..1, and its layer {layer.name!r} scales them by "
                f"{scale:.3g} again. Remove it, or use tk.data.arrays(x, y, images=False)."
            )
