"""A table's label column, as classes or as numbers to predict."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from tpukit.data.labels import checked_classes, fold, natural_order, numbers_by_name, unknown_label
from tpukit.data.tables.cells import Cells
from tpukit.data.tables.kinds import Table
from tpukit.data.tables.values import Conventions, matches
from tpukit.errors import Error, warn

_MOST_NUMBERED_CLASSES = 20


def read_labels(
    cells: Cells, label: str, classes: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """The labels of images or texts, and their classes."""
    table = Table(cells, Conventions())
    task = "classes" if classes is not None else choose_task(table, label)
    if (blank := unlabelled(table, label, task)).any():
        raise Error(f"{cells.at(int(np.argmax(blank)), label)} has no label. Fill it in.")
    if task == "classes":
        return read_classes(table, label, classes)
    return table.values(label, "number").astype(np.float32), None


def choose_task(table: Table, label: str) -> str:
    """Text is classes. So are whole numbers if they are few, or count from 0 or 1 and repeat."""
    column = table.columns[label]
    if table.kind(label) != "number":
        return "classes"
    if not (column.readable["."] | column.readable[","] | column.absent(among_numbers=True)).all():
        # Among amounts, the odd word is a slip, which reading them as numbers will name.
        fractions = matches(column.spellings, r"\d[.,]\d*[1-9]").any()
        many = len(column.spellings) > _MOST_NUMBERED_CLASSES
        return "numbers" if fractions or many else "classes"
    values = table.values(label, "number")
    known = np.unique(values[~np.isnan(values)])
    if (known != np.round(known)).any():
        return "numbers"
    counting = known[0] in (0, 1) and known[-1] - known[0] == len(known) - 1
    repeat = 2 * len(known) <= len(values) or len(known) <= (5 if counting else 2)
    return "classes" if repeat and (counting or len(known) <= _MOST_NUMBERED_CLASSES) else "numbers"


def unlabelled(table: Table, label: str, task: str) -> np.ndarray:
    """Which rows have no label. A class may be called NA or None, but not a number."""
    column = table.columns[label]
    if task == "numbers" or column.typed_number:
        return np.isnan(table.values(label, "number"))
    return matches(column.spellings, "^$")[column.codes]


def read_classes(
    table: Table, label: str, classes: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    column = table.columns[label]
    typed = [unicodedata.normalize("NFC", text) for text in column.spellings.to_pylist()]
    if all(re.fullmatch(r"-?(0|[1-9]\d*)([.,]0+)?", text) for text in typed):
        typed = [re.sub(r"[.,]0+$", "", text) for text in typed]  # 1.0 is class 1.
    if classes is None:
        classes = natural_order(_usual_spellings(table, label, typed))
    names = checked_classes(classes)
    numbers = numbers_by_name(names, typed)
    if (unknown := numbers < 0).any():
        error = unknown_label(typed[int(np.argmax(unknown))], names)
        raise Error(f"{column.first(unknown)}. {error}")
    return numbers[column.codes], names


def _usual_spellings(table: Table, label: str, typed: list[str]) -> set[str]:
    """One spelling a class. Single letters keep their case, as in a set of handwriting."""
    usual: dict[str, str] = {}
    merged = []
    for code in np.argsort(-np.bincount(table.columns[label].codes), kind="stable"):
        text = typed[code]
        if (kept := usual.setdefault(fold(text) if len(text) > 1 else text, text)) != text:
            merged.append(f"{text!r} as {kept!r}")
    if merged:
        warn(
            f"Some labels in {table.cells.name} differ only in case, spacing or a stop. Reading "
            f"{', '.join(merged[:5])}{', ...' * (len(merged) > 5)}. To keep them apart, list them "
            "all in classes=."
        )
    return set(usual.values())
