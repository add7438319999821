"""Whatever a user passes as data, as a `Dataset` or a `Stream`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpukit.data.batch import Batch, as_fields, stack
from tpukit.data.dataset import Dataset
from tpukit.data.memory import arrays
from tpukit.data.source import Learned, Source
from tpukit.data.stream import Stream
from tpukit.errors import Error

Data = Dataset | Stream


def as_data(data: Any) -> Data:
    if isinstance(data, Dataset | Stream):
        return data
    if isinstance(data, str | os.PathLike):
        raise Error(f"Got the name {str(data)!r}, not data. Open it first, with tk.data.load(...).")
    if isinstance(data, tuple) and any(isinstance(part, Dataset) for part in data):
        raise Error("Got several datasets. Unpack them first: train, test = dataset.split(0.2)")
    if isinstance(data, tuple | Mapping):
        return arrays(as_fields(data))
    if hasattr(data, "__array__"):
        return arrays(data)
    # A Keras PyDataset is indexed by batch, not by example.
    by_batch = any(kind.__name__ == "PyDataset" for kind in type(data).__mro__)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not by_batch:
        if not len(data):
            raise Error(f"The {type(data).__name__} is empty. Give at least one example.")
        return Dataset(_Indexed(data), type(data).__name__)
    if isinstance(data, Iterable):
        return Stream(data)
    raise Error(
        f"A {type(data).__name__} is not data. Give a Dataset, (x, y), or something that can be "
        "indexed or iterated."
    )


def as_data_like(data: Any, learned: Learned, *, labelled: bool = True) -> Data:
    """Later data, encoded with what training learned. After a table, a DataFrame is a table."""
    if learned["encoding"] is not None and is_frame(data):
        from tpukit.data.tables.source import later_table

        data = later_table(data, learned["encoding"], labelled)
    data = as_data(data)
    return data._like(learned, labelled=labelled) if isinstance(data, Dataset) else data


def is_frame(data: Any) -> bool:
    """A pandas or Polars DataFrame, or an Arrow table, told without importing any of them."""
    return any(kind.__name__ in ("DataFrame", "Table") for kind in type(data).__mro__)


def first_batch(data: Data, rows: int, *, travelling: bool = False) -> Batch:
    """The first example repeated, for its shapes: as the model gets it, or as it travels."""
    if isinstance(data, Dataset):
        first = (data._read if travelling else data.gather)(np.zeros(1, int))
    else:
        first = data.first
    return {name: np.repeat(value[:1], rows, axis=0) for name, value in first.items()}


@dataclass(frozen=True)
class _Indexed(Source):
    examples: Any

    def __len__(self) -> int:
        return len(self.examples)

    def read(self, rows: np.ndarray) -> Batch:
        numbers = rows.tolist()
        return stack([as_fields(self.examples[number]) for number in numbers], numbers)
