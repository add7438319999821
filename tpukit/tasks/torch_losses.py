"""PyTorch losses: the default ones, those of `torch.nn`, and exact sums of any."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import functional

from tpukit.data.batch import Batch
from tpukit.errors import Error
from tpukit.tasks import loss_rules
from tpukit.tasks.task import Loss

IGNORED = -100
"""The label that PyTorch and Hugging Face give a token or a pixel that is to be left out."""
Score = Callable[[Any, Batch], Loss]
"""From a model's outputs and their batch."""
Sums = dict[str, tuple[Any, Any]]
"""Each metric's weighted total and its total weight. Without weights, that is a Python number."""


def sums(result: Any, rows: int) -> Sums:
    totals: Sums = {}
    for name, values, weights in loss_rules.weighed(result, rows):
        values = values.float()
        if weights is None:
            totals[name] = values.sum(), values.numel()
        else:
            weight = _spread(weights.detach().float(), values)
            # `where`, since a value that is left out may be NaN.
            totals[name] = (torch.where(weight != 0, values, 0) * weight).sum(), weight.sum()
    return totals


def nonzero(weight: Any) -> Any:
    """A total weight to divide by."""
    return torch.where(weight == 0, 1, weight) if torch.is_tensor(weight) else weight or 1


def _spread(leading: Any, values: Any) -> Any:
    return leading.reshape(*leading.shape, *[1] * (values.ndim - leading.ndim)).expand_as(values)


def default_loss(outputs: Any, labels: Any, inputs: Any = None) -> tuple[Score, dict[str, Any]]:
    """The loss for these outputs and NumPy data, and the task's fields that describe them."""
    shape = tuple(getattr(outputs, "shape", ()))
    # Convolutions put the classes of a segmentation second, and the rules want them last.
    second = len(shape) > 2 and labels.shape == (shape[0], *shape[2:]) != shape[:-1]
    second &= labels.dtype.kind != "f"
    last = outputs.movedim(1, -1) if second else outputs
    kind = loss_rules.default_kind(last, labels)
    scores: dict[str, Score] = {
        "one-hot": lambda logits, batch: _cross_entropy(
            logits, batch | {"y": batch["y"].float().argmax(-1)}
        ),
        "classes": lambda logits, batch: _cross_entropy(
            logits.movedim(1, -1) if second else logits, batch
        ),
        "binary": _binary_cross_entropy,
        "numbers": _squared_error,
    }
    ignored = IGNORED if labels.ndim > 1 else None
    return scores[kind], loss_rules.describe(kind, last, labels, inputs, ignored)


def _cross_entropy(logits: Any, batch: Batch) -> Loss:
    labels = batch["y"].long()
    flat = logits.float().flatten(0, -2)
    values = functional.cross_entropy(flat, labels.flatten(), reduction="none").view_as(labels)
    weights = batch.get("sample_weight")
    if labels.ndim > 1:
        weights = _with_sample_weight(labels != IGNORED, batch)
    return Loss(values, metrics={"accuracy": logits.argmax(-1) == labels}, weights=weights)


def _with_sample_weight(weights: Any, batch: Batch) -> Any:
    given = batch.get("sample_weight")
    return weights if given is None else weights * _spread(given, weights)


def _binary_cross_entropy(logits: Any, batch: Batch) -> Loss:
    labels = batch["y"].float()
    logits = logits.float().reshape(labels.shape)
    values = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    correct = (logits > 0) == labels
    return Loss(values, metrics={"accuracy": correct}, weights=batch.get("sample_weight"))


def _squared_error(outputs: Any, batch: Batch) -> Loss:
    errors = outputs.float().reshape(batch["y"].shape) - batch["y"]
    return Loss(errors**2, metrics={"mae": errors.abs()}, weights=batch.get("sample_weight"))


def module_loss(criterion: Any, outputs: Any, labels: Any) -> tuple[Score, dict[str, Any]]:
    """As `default_loss`, for one such as `nn.CrossEntropyLoss(label_smoothing=0.1)`."""
    if criterion.reduction not in ("mean", "none"):
        raise Error(
            f"The loss has reduction={criterion.reduction!r}, and fit takes the mean over "
            "examples. Leave the reduction out."
        )
    criterion = copy.deepcopy(criterion)
    criterion.reduction = "none"
    by_class = isinstance(criterion, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
    indices = by_class and labels.dtype.kind != "f" and outputs.ndim == labels.ndim + 1
    binary = isinstance(criterion, torch.nn.BCEWithLogitsLoss | torch.nn.BCELoss)

    def score(outputs: Any, batch: Batch) -> Loss:
        outputs, labels = outputs.float(), batch["y"]
        criterion.to(outputs.device)
        if indices:
            return _by_class(criterion, outputs, labels.long(), batch)
        if outputs.numel() == labels.numel():  # Or (B, 1) would broadcast against (B,).
            outputs, labels = outputs.reshape(labels.shape), labels.float()
        with torch.autocast("cuda", enabled=False) if outputs.is_cuda else nullcontext():
            values = criterion(outputs, labels)  # BCELoss refuses to run in CUDA's autocast.
        threshold = 0.5 if isinstance(criterion, torch.nn.BCELoss) else 0
        metrics = {"accuracy": (outputs > threshold) == (labels > 0.5)} if binary else {}
        return Loss(values, metrics=metrics, weights=batch.get("sample_weight"))

    if indices:
        check = loss_rules.label_check("classes", outputs.movedim(1, -1), criterion.ignore_index)
        return score, {"outputs": "logits", "check_labels": check}
    if isinstance(criterion, torch.nn.BCELoss):
        return score, {"outputs": "probabilities"}
    return score, {"outputs": "logits" if binary or by_class else "numbers"}


def _by_class(criterion: Any, outputs: Any, labels: Any, batch: Batch) -> Loss:
    """PyTorch's own mean divides by the weights of the labels' classes, and so does this."""
    values, counted = criterion(outputs, labels), labels != criterion.ignore_index
    weights = counted.float()
    if criterion.weight is not None:
        weights = weights * criterion.weight[labels * counted]
        values = values / nonzero(weights)
    correct = outputs.argmax(1) == labels
    name = "accuracy" if criterion.weight is None else "weighted_accuracy"
    return Loss(values, metrics={name: correct}, weights=_with_sample_weight(weights, batch))
