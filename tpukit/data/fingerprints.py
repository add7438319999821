"""Telling whether a resumed run has been given the data that it had."""

import hashlib
from typing import Any

import numpy as np

from tpukit.data.adapt import Data
from tpukit.data.dataset import Dataset

_SAMPLED_BYTES = 64 * 2**20
_SAMPLED_ROWS = 64
_SUMS = 16


def fingerprint(data: Data) -> dict[str, Any]:
    """A small JSON value. A stream's own identity is in its position."""
    found: dict[str, Any] = {"classes": None if data.classes is None else list(data.classes)}
    if not isinstance(data, Dataset):
        return found
    if (labels := data._labels()) is not None:
        found["labels"] = _sketch(labels)
    if data._rows is not None:
        found["split"] = _sketch(data._rows.astype(np.int64))
    if (decoding := data._source.decoding()) is not None:
        found["image settings"] = decoding
    size = data._resident_bytes()
    count = _SAMPLED_ROWS if size is None else len(data) * _SAMPLED_BYTES // max(size, 1)
    sample = np.linspace(0, len(data) - 1, max(1, min(count, len(data)))).astype(np.int64)
    fields = data._source.fixed_part(data._source_rows(sample))
    for name, values in fields.items():
        if values.dtype != object:
            found[f"values in {name!r}"] = _sketch(values)
        elif all(isinstance(value, str | bytes) for value in values.flat):
            # The bytes of an array of objects are addresses, which no other process has.
            spelt = ascii(values.tolist()).encode()
            found[f"values in the text {name!r}"] = _sketch(np.frombuffer(spelt, np.uint8))
    return found


def _sketch(values: np.ndarray) -> Any:
    """A hash, or for floats a few sums: another CPU may round the user's preparation otherwise."""
    if values.dtype.kind != "f":
        return f"{values.shape} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
    sums = []
    for part in np.array_split(values.ravel(), _SUMS):
        part = np.nan_to_num(part.astype(np.float64), posinf=0, neginf=0)
        weights = np.arange(1, len(part) + 1) * 0.6180339887498949 % 1 - 0.5
        sums.append([float((part * weights).sum()), float(np.sqrt((part * part).sum()))])
    return sums


def difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """What differs, as a noun."""
    for name in saved | now:
        was, value = saved.get(name), now.get(name)
        if name.startswith("values") and None in (was, value):
            continue  # It was random, or not comparable, at one of the two readings.
        if name != "classes" and isinstance(was, list) and isinstance(value, list):
            pairs = zip(was, value, strict=True)
            if any(abs(a[0] - b[0]) + abs(a[1] - b[1]) > 1e-5 * a[1] for a, b in pairs):
                return name
        elif was != value:
            return name
    return None
