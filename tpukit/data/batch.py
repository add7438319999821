"""Examples and batches: dicts of arrays, and the few things that are done to all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpukit.errors import Error

Batch = dict[str, Any]
Signature = tuple[tuple[str, tuple[int, ...], str], ...]


def as_fields(item: Any) -> Batch:
    """Name the parts of `x`, `(x, y)`, `(x, y, sample_weight)` or a dict, as NumPy arrays."""
    parts: dict[str, Any]
    if isinstance(item, Mapping):
        parts = dict(item)
    elif isinstance(item, tuple) or (isinstance(item, list) and _holds_arrays(item)):
        if not 1 <= len(item) <= 3:
            raise Error(
                f"Got a tuple of {len(item)} parts. Give (x,), (x, y), (x, y, sample_weight), or "
                "a dict that names each part."
            )
        parts = dict(item[0]) if isinstance(item[0], Mapping) else {"x": item[0]}
        if len(item) > 1 and isinstance(item[1], Mapping):
            raise Error('"y" must be one array. Join several targets, or name them beside "x".')
        targets = zip(("y", "sample_weight"), item[1:], strict=False)
        parts |= {name: part for name, part in targets if part is not None}
    else:
        parts = {"x": item}
    return {name: _as_array(name, part) for name, part in parts.items() if part is not None}


def _holds_arrays(item: list[Any]) -> bool:
    """PyTorch's loaders give `[x, y]`, which is no list of numbers."""
    return bool(item) and len(getattr(item[0], "shape", ())) > 0


def _as_array(name: str, part: Any) -> np.ndarray:
    try:
        return np.asarray(part)
    except ValueError as error:
        raise Error(
            f"{name!r} is not one rectangular array: its rows differ in length. "
            "Pad or cut them to one shape."
        ) from error


def stack(examples: Sequence[Batch], numbers: Sequence[object]) -> Batch:
    """One batch from examples. `numbers` names them if they do not fit together."""
    shapes = {name: value.shape for name, value in examples[0].items()}
    for example, number in zip(examples, numbers, strict=True):
        if (others := {name: value.shape for name, value in example.items()}) != shapes:
            raise Error(
                f"Example {number} has the shapes {others}, but example {numbers[0]} has "
                f"{shapes}, so they cannot share a batch. Pad or resize them to one shape."
            )
    return {name: np.stack([example[name] for example in examples]) for name in shapes}


def concatenate(pieces: Sequence[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def rows_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def take(batch: Batch, rows: Any) -> Batch:
    return {name: value[rows] for name, value in batch.items()}


def signature(batch: Batch) -> Signature:
    """What a compiled step depends on: each field's name, shape and type."""
    return tuple((name, batch[name].shape, str(batch[name].dtype)) for name in sorted(batch))


def scale_pixels(batch: Batch) -> Batch:
    """Images that travelled as bytes, as float32 in 0..1. Works on NumPy and JAX arrays."""
    return batch | {"x": batch["x"].astype(np.float32) / np.float32(255)}


def narrow(batch: Batch) -> Batch:
    """The batch in the 32-bit types that accelerators use, refusing what would not survive."""
    narrowed = {}
    for name, value in batch.items():
        if value.dtype.kind in "OUSMm":
            example = value.flat[0] if value.size else value.dtype
            raise Error(
                f"The field {name!r} holds {example!r} and the like, but a model takes numbers. "
                "Encode it or leave it out, with Dataset.map."
            )
        if value.dtype.kind in "iu" and value.itemsize == 8:
            small = value.astype(np.int32)
            if (lost := small != value).any():
                raise Error(
                    f"The field {name!r} holds {value[lost][0]}, which does not fit 32 bits. "
                    "Renumber such ids from 0, or scale the values and make them floats."
                )
            value = small
        narrowed[name] = value.astype(np.float32) if value.dtype == np.float64 else value
    return narrowed


def model_inputs(batch: Batch) -> Any:
    """What a model is called with: "x", or else a dict of every field that is not a target."""
    if "x" in batch:
        return batch["x"]
    return {name: value for name, value in batch.items() if name not in ("y", "sample_weight")}
