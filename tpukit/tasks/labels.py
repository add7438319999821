"""Checking labels against a model's outputs, since a label out of range gives NaN or worse."""

from typing import Any

import numpy as np

from tpukit.errors import Error


def check_range(labels: np.ndarray, *, outputs: int, ignored: int | None = None) -> None:
    """Refuse a label that none of a classifier's outputs stands for. One output means two."""
    classes = max(outputs, 2)
    wrong = ~((labels >= 0) & (labels <= classes - 1)) & (labels != ignored)
    if not wrong.any():
        return
    label = labels[wrong].flat[0]
    if outputs == 1:
        fix = "For more classes, give the model an output for each; for amounts, use float labels."
    elif label < 0:
        fix = "Remove the unlabelled examples, or pass a loss that leaves them out."
    elif labels.min() == 1 and labels.max() == classes:
        fix = "These labels seem to start at 1: subtract 1 from them."
    else:
        fix = f"Number the labels from 0, or give the model {int(labels.max()) + 1} outputs."
    raise Error(
        f"The data has the label {label:g}, but the model's {outputs} "
        f"{'output stands' if outputs == 1 else 'outputs stand'} for the labels 0 to "
        f"{classes - 1}. {fix}"
    )


def is_one_hot(labels: Any) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2:
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def check_one_hot(labels: np.ndarray) -> None:
    if not is_one_hot(labels):
        raise Error(
            "The first label is one-hot, so these were taken for classes, but others are not. "
            "For soft labels, several tags or amounts, give the loss that you want."
        )


def check_numbers_match(outputs: tuple[int, ...], labels: tuple[int, ...]) -> None:
    if [size for size in outputs if size != 1] != [size for size in labels if size != 1]:
        raise Error(
            f"The model gives outputs of shape {outputs} for labels of shape {labels}. Float "
            "labels are numbers to predict, so the two must match. If they are classes, make them "
            "integers; otherwise resize the last layer."
        )
