"""`data.table`: a table in memory as a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tpukit.data.batch import Batch
from tpukit.data.dataset import Dataset
from tpukit.data.source import Learned, Report, Source
from tpukit.data.tables import features, targets
from tpukit.data.tables.cells import Cells
from tpukit.data.tables.habits import habits_of, with_habits
from tpukit.data.tables.kinds import Table
from tpukit.data.tables.reading import Layout, read_cells
from tpukit.data.tables.values import Conventions
from tpukit.errors import Error, check_choice, warn


def table(
    source: Any,
    *,
    label: str | None,
    columns: Sequence[str] | None = None,
    categories: Sequence[str] = (),
    task: str = "auto",
    classes: Sequence[str] | None = None,
    on_error: str = "raise",
    missing: Sequence[str] = (),
    decimal: str | None = None,
    day_first: bool | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
) -> Dataset:
    """A dataset from a CSV, TSV, xlsx, JSON Lines or Parquet file, or from a DataFrame.

    Numbers and dates are scaled and categories are one-hot, into one float32 "x". Ids and free
    text are left out, with a notice. `.report()` tells what became of each column.

    Args:
        source: A path, URL, glob, list of files with the same columns, or DataFrame.
        label: The column to predict; None for rows without labels.
        columns: The columns to learn from; by default, all that are of use.
        categories: Columns that are categories though they hold numbers, such as postcodes.
        task: "classes", "numbers", or "auto" to tell from the labels.
        classes: The classes in order; by default, those found, in natural order.
        on_error: For a row without a label, "raise" or "skip".
        missing: Further spellings of a missing value, such as "-999".
        decimal: "." or ",". This and the rest are needed only where a file is ambiguous.
        day_first: Whether 01/02/2024 is in February.
        header_row: The line with the column names, counting from 1.
        sheet: The name of a workbook's sheet.
    """
    check_choice("task", task, ("auto", "classes", "numbers"))
    check_choice("on_error", on_error, ("raise", "skip"))
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    cells = read_cells(source, Layout(separator, encoding, header_row, sheet))
    values = Table(cells, Conventions(decimal, day_first, tuple(_listed(missing))))
    if label is not None:
        label = cells.need(label, "to be the label")
        if task == "auto":
            task = "classes" if classes is not None else targets.choose_task(values, label)
        values = _labelled_rows(values, label, task, on_error)
    values.cells.warn_of_notes()
    kinds, left_out = _choose_columns(values, label, columns, categories)
    if left_out and columns is None and label is not None:
        listed = ", ".join(f"{name!r} ({reason})" for name, reason in list(left_out.items())[:20])
        warn(f"Left out of {cells.name}: {listed}. To choose for yourself, pass columns=[...].")
    rows, names = _Rows(values, kinds, left_out).with_labels(label, task, classes)
    return Dataset(rows, cells.name, names, _named=True)


def later_table(source: Any, encoding: Learned, labelled: bool) -> Dataset:
    """A DataFrame or file given to a trained run, read and encoded as the training table was."""
    try:
        cells = read_cells(source, Layout())
        values = Table(cells, Conventions(missing=tuple(encoding["missing"])))
        values, label = with_habits(values, encoding.get("habits")), None
        if labelled and encoding["label"] is not None:
            label = cells.need(encoding["label"], "to be the label")
            values = _labelled_rows(values, label, encoding["task"], "raise")
        rows, names = _Rows(values, {}, {}, given=encoding).with_labels(
            label, encoding["task"], None
        )
        rows.check()
    except Error as error:
        if not any(f"{option}=" in str(error) for option in table.__kwdefaults__ or ()):
            raise
        label = encoding["label"] if labelled else None
        raise Error(
            f"{error} A run takes no such option, so give it the table opened with one: "
            f"tk.data.table(source, label={label!r}, ...)."
        ) from None
    return Dataset(rows, cells.name, names, _named=True)


def _listed(names: Any) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | int | float) else names)]


def _labelled_rows(values: Table, label: str, task: str, on_error: str) -> Table:
    absent = targets.unlabelled(values, label, task)
    if not absent.any():
        return values
    cells: Cells = values.cells
    if on_error == "raise" or absent.all():
        raise Error(
            f"{cells.at(int(np.argmax(absent)), label)} has no label; {absent.sum():,} of "
            f'{len(cells):,} rows have none. Fill them in, pass on_error="skip" to leave those '
            "rows out, or pass label=None to predict them."
        )
    kept = cells.keep(np.flatnonzero(~absent), f"{absent.sum():,} rows without a label")
    return Table(kept, values.conventions)


def _choose_columns(
    values: Table, label: str | None, columns: Sequence[str] | None, categories: Sequence[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The kind of each column in use, and the reason for each of the others."""
    cells = values.cells
    forced = [cells.need(name, "for categories=") for name in _listed(categories)]
    others = [name for name in cells.columns if name != label]
    if columns is None:
        reasons = {name: values.why_unfit(name) for name in others if name not in forced}
        left_out = {name: reason for name, reason in reasons.items() if reason}
        chosen = [name for name in others if name not in left_out]
    else:
        chosen = [cells.need(name, "for columns=") for name in _listed(columns)]
        if label in chosen:
            raise Error(f"columns= includes the label {label!r}, which gives it away. Remove it.")
        left_out = {name: "not in columns=" for name in others if name not in chosen}
    kinds = {name: "category" if name in forced else values.kind(name) for name in chosen}
    for name, kind in kinds.items():
        values.missing(name, kind)  # A bad cell is reported now, and not at the first batch.
    return kinds, left_out


@dataclass(frozen=True, eq=False)
class _Rows(Source):
    values: Table
    kinds: dict[str, str]
    left_out: dict[str, str]
    label: str | None = None
    task: str = "auto"
    y: np.ndarray | None = None
    teachers: np.ndarray | None = None
    """The rows to learn from; by default, all."""
    given: Learned | None = None
    """What other data taught, in place of learning."""

    def with_labels(
        self, label: str | None, task: str, classes: Sequence[str] | None
    ) -> tuple["_Rows", tuple[str, ...] | None]:
        y, names = None, None
        if label is not None and task == "classes":
            y, names = targets.read_classes(self.values, label, classes)
        elif label is not None:
            y = self.values.values(label, "number").astype(np.float32)
        return replace(self, label=label, task=task, y=y), names

    @cached_property
    def _encoding(self) -> Learned:
        if self.given is not None:
            return self.given
        if not self.kinds:
            reasons = "".join(f" {name!r}: {reason}." for name, reason in self.left_out.items())
            raise Error(
                f"{self.values.cells.name} has no column to learn from.{reasons:.500} Add some, "
                "name them in columns=, or read free text with tk.data.text."
            )
        rows = np.arange(len(self)) if self.teachers is None else self.teachers
        found = [features.learn(self.values, name, kind, rows) for name, kind in self.kinds.items()]
        dates = [name for name, kind in self.kinds.items() if kind == "date"]
        return {
            "label": self.label,
            "task": self.task,
            "missing": list(self.values.conventions.missing),
            "habits": habits_of(self.values, dates),
            "features": found,
        }

    @cached_property
    def _encoders(self) -> list[features.Encoder]:
        return [features.Encoder(self.values, feature) for feature in self._encoding["features"]]

    def check(self) -> None:
        """Report a column that is absent or misread now, and not at the first batch."""
        self._encoders  # noqa: B018

    def __len__(self) -> int:
        return len(self.values.cells)

    def read(self, rows: np.ndarray) -> Batch:
        batch = {"x": np.concatenate([encode(rows) for encode in self._encoders], axis=1)}
        return batch if self.y is None else batch | {"y": self.y[rows]}

    def labels(self) -> np.ndarray | None:
        return self.y

    def in_memory(self) -> bool:
        return True

    def report(self) -> Report:
        if not self.kinds and self.given is None:
            return Report(left_out=dict(self.left_out))
        found = self._encoding["features"]
        kinds = {
            e.column: feature["kind"] for e, feature in zip(self._encoders, found, strict=True)
        }
        counts = {name: int(self.values.missing(name, kind).sum()) for name, kind in kinds.items()}
        unused = [name for name in self.values.columns if name not in kinds and name != self.label]
        return Report(
            missing={name: count for name, count in counts.items() if count},
            left_out={name: self.left_out.get(name, "not used in training") for name in unused},
            features=tuple(name for feature in found for name in features.names_of(feature)),
        )

    def origin(self, row: int) -> dict[str, str]:
        return self.values.cells.row(row)

    def learned(self) -> Learned:
        return self._encoding

    def learning_from(self, rows: np.ndarray) -> Source:
        return self if self.given is not None else replace(self, teachers=rows)

    def encoded_as(self, encoding: Learned, data: Dataset, labelled: bool) -> Dataset:
        if encoding is self.__dict__.get("_encoding"):
            return data
        values = self.values
        if extra := tuple(set(encoding["missing"]) - set(values.conventions.missing)):
            missing = values.conventions.missing + extra
            values = Table(values.cells, replace(values.conventions, missing=missing))
        rows = replace(self, values=values, given=encoding)
        rows.check()
        if self.label is None or encoding["task"] in (self.task, "auto"):
            return replace(data, _source=rows)
        # A few rows may look like classes where the training data were amounts, or the reverse.
        rows, names = rows.with_labels(self.label, encoding["task"], None)
        return replace(data, _source=rows, classes=names, _renumbering=None)
