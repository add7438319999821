"""Checking labels against a model's outputs, since a label out of range gives NaN or worse."""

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
