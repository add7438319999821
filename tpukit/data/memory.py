"""Arrays in memory as a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpukit.data.batch import Batch, as_fields, rows_of, take
from tpukit.data.dataset import Dataset
from tpukit.data.labels import encode_labels
from tpukit.data.source import Source
from tpukit.errors import Error


@dataclass(frozen=True)
class Columns(Source):
    columns: Batch

    def __len__(self) -> int:
        return rows_of(self.columns)

    def read(self, rows: np.ndarray) -> Batch:
        return take(self.columns, rows)

    def labels(self) -> np.ndarray | None:
        return self.columns.get("y")

    def in_memory(self) -> bool:
        return True


def arrays(
    x: Any, y: Any = None, *, classes: Sequence[str] | None = None, images: bool | None = None
) -> Dataset:
    """A dataset of arrays whose first axis counts the examples. They are not copied.

    Args:
        x: The inputs, or a dict of named fields.
        y: The labels. Text and whole numbers are classes; floats are numbers to predict.
        classes: The names of labels 0, 1, 2 and so on, or the order for text labels.
        images: Whether `x` holds uint8 images, which reach the model as float32 in 0..1, height
            by width by channels. By default, uint8 arrays shaped like images are.
    """
    columns = as_fields((x, y))
    if isinstance(x, Mapping) and "y" in x and y is not None:
        raise Error('The labels were given twice, as y and as x["y"]. Leave one out.')
    lengths = {name: len(value) if value.ndim else None for name, value in columns.items()}
    if not lengths or None in lengths.values():
        raise Error(f"Got a {type(x).__name__} with no rows. Give arrays, one row an example.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise Error(
            f"The arrays differ in length: {listed}. Give each one row an example, and several "
            "inputs as a dict by name."
        )
    if not rows_of(columns):
        raise Error("The arrays are empty. Give at least one example.")

    names = None
    if "y" in columns:
        columns["y"], names = encode_labels(columns["y"], classes)
    inputs = columns.get("x", np.empty(0))
    shaped = inputs.ndim == 3 or (inputs.ndim == 4 and inputs.shape[-1] <= 4)
    pixels = inputs.dtype == np.uint8 and shaped
    if images and not pixels:
        raise Error(
            f"images=True needs uint8 of shape (count, height, width[, channels]), and x is "
            f"{inputs.dtype}{list(inputs.shape)}. Convert it, or leave out images=."
        )
    pixels = pixels and images is not False
    if pixels and inputs.ndim == 3:
        columns["x"] = inputs[..., None]
    return Dataset(Columns(columns), "arrays", names, pixels)
