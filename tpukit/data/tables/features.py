"""From a table's values to a model's inputs. What is learned is a list of plain dicts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tpukit.data.tables.kinds import Table

Feature = dict[str, Any]
MOST_CATEGORIES = 256
_CYCLES = {"day of year": 365.2425, "day of week": 7.0, "time of day": 1.0}


def learn(table: Table, name: str, kind: str, rows: np.ndarray) -> Feature:
    """How to encode one column, from these rows alone."""
    feature: Feature = {"column": name, "kind": kind}
    if kind == "category":
        names, codes = table.categories(name)
        counts = np.bincount(codes[rows], minlength=len(names))
        common = sorted(np.flatnonzero(counts), key=lambda code: (-counts[code], names[code]))
        return feature | {"vocabulary": sorted(names[code] for code in common[:MOST_CATEGORIES])}
    values = table.values(name, kind)[rows]
    known = values[~np.isnan(values)]
    varies = len(known) and known.min() < known.max()
    feature |= {
        "mean": float(known.mean()) if len(known) else 0.0,
        "scale": (float(known.std()) if varies else 0.0) or 1.0,
        "flag_missing": len(known) < len(values),
    }
    if kind == "date":
        feature["cycles"] = list(_CYCLES)[: 3 if (known % 1).any() else 2]
    return feature


def names_of(feature: Feature) -> Iterator[str]:
    name = feature["column"]
    if feature["kind"] == "category":
        yield from (
            f"{name} = {word}" if word else f"{name} is missing" for word in feature["vocabulary"]
        )
        yield f"{name} is other"
        return
    yield name
    for cycle in feature.get("cycles", ()):
        yield from (f"{name}: {cycle}, sine", f"{name}: {cycle}, cosine")
    if feature["flag_missing"]:
        yield f"{name} is missing"


class Encoder:
    """One column of one table, found by name and parsed as the training column was."""

    def __init__(self, table: Table, feature: Feature) -> None:
        self._feature = feature
        self.column = table.cells.need(feature["column"], "as the training data has")
        if feature["kind"] == "category":
            names, self._values = table.categories(self.column)
            slots = {word: slot for slot, word in enumerate(feature["vocabulary"])}
            self._slots = np.array([slots.get(name, len(slots)) for name in names])
        else:
            self._values = table.values(self.column, feature["kind"])

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        feature, values = self._feature, self._values[rows]
        if feature["kind"] == "category":
            slots = np.arange(len(feature["vocabulary"]) + 1)
            return (self._slots[values][:, None] == slots).astype(np.float32)
        parts = [(values - feature["mean"]) / feature["scale"]]
        for cycle in feature.get("cycles", ()):
            angle = 2 * np.pi * values / _CYCLES[cycle]
            parts += [np.sin(angle), np.cos(angle)]
        if feature["flag_missing"]:
            parts.append(np.isnan(values))
        return np.nan_to_num(np.stack(parts, axis=1).astype(np.float32))
