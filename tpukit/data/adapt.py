"""Whatever a user passes as data, as a `Dataset` or a `Stream`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpukit.data import foreign
from tpukit.data.batch import Batch, as_fields, scale_pixels
from tpukit.data.dataset import Dataset
from tpukit.data.memory import arrays
from tpukit.data.source import Learned
from tpukit.data.stream import Stream
from tpukit.errors import Error

Data = Dataset | Stream


def as_data(data: Any) -> Data:
    if isinstance(data, Dataset | Stream):
        return data
    if isinstance(data, str | os.PathLike):
        raise Error(f"Got the name {str(data)!r}, not data. Open it first, with tk.data.load(...).")
    if isinstance(data, tuple) and any(isinstance(part, Dataset | Stream) for part in data):
        raise Error("Got several datasets. Unpack them first: train, test = dataset.split(0.2)")
    if foreign.is_hugging_face(data):
        return foreign.adapt(data)
    if isinstance(data, tuple | Mapping):
        return arrays(as_fields(data))
    return arrays(data) if hasattr(data, "__array__") else foreign.adapt(data)


def as_data_like(data: Any, learned: Learned, *, labelled: bool = True) -> Data:
    """Later data, encoded with what training learned. After files, a path is more such files."""
    is_path = isinstance(data, str | os.PathLike)
    if learned["encoding"] is not None and (is_path or is_frame(data)):
        from tpukit.data.tables.source import later_table

        data = later_table(data, learned["encoding"], labelled)
    elif learned.get("images") and is_path:
        from tpukit.data.pictures.source import images

        data = images(data)
    return as_data(data)._like(learned, labelled=labelled)


def is_frame(data: Any) -> bool:
    """A pandas or Polars DataFrame, or an Arrow table, told without importing any of them."""
    return any(kind.__name__ in ("DataFrame", "Table") for kind in type(data).__mro__)


def first_batch(data: Data, rows: int, *, travelling: bool = False) -> Batch:
    """The first example repeated, for its shapes: as the model gets it, or as it travels."""
    first = data._read(np.zeros(1, int)) if isinstance(data, Dataset) else data._first
    first = scale_pixels(first) if data._pixels and not travelling else first
    return {name: np.repeat(value[:1], rows, axis=0) for name, value in first.items()}
