"""A table's cells as they were typed, and finding them among a sheet's titles and totals."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpukit.data.labels import fold
from tpukit.errors import Error, suggest, warn

Row = tuple[int, list[str]]
"""A line number and the cells on it."""

SAMPLE_ROWS = 200
_TOTAL = re.compile(r"(grand |sub ?)?totals?|sum|summe|gesamt\w*|totale|totaal|suma|average|mean")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")


@dataclass(frozen=True)
class Cells:
    name: str
    columns: dict[str, pa.Array]
    lines: np.ndarray
    """Where each row is in its file, for messages."""
    unit: str = "line"
    separator: str | None = None
    notes: tuple[str, ...] = ()
    """What was not taken as data."""

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, wanted: object) -> str | None:
        """The column of this name, in whatever letter case and spacing it was saved."""
        if str(wanted) in self.columns:
            return str(wanted)
        near = [name for name in self.columns if _loosely(name) == _loosely(str(wanted))]
        return near[0] if len(near) == 1 else None

    def need(self, wanted: object, role: str) -> str:
        if (name := self.find(wanted)) is not None:
            return name
        names = list(self.columns)
        listed = ", ".join(f"{name!r:.40}" for name in names[:30]) + ", ..." * (len(names) > 30)
        raise Error(
            f"{self.name} has no column {wanted!r} {role}.{suggest(wanted, names)} "
            f"Its columns are {listed}."
        )

    def text(self, name: str) -> pa.Array:
        """A column as text without spaces around it. A missing cell is empty."""
        return pc.utf8_trim_whitespace(pc.fill_null(self.columns[name].cast(pa.large_string()), ""))

    def row(self, row: int) -> dict[str, str]:
        cells = ((name, column.slice(row, 1)) for name, column in self.columns.items())
        return {name: _spell(cell) for name, cell in cells}

    def at(self, row: int, name: str) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}, column {name!r}"

    def warn_of_notes(self) -> None:
        if self.notes:
            warn(f"In {self.name}, these were not read as data: {'; '.join(self.notes[:10])}.")

    def keep(self, rows: np.ndarray, note: str | None = None) -> "Cells":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        notes = (*self.notes, note) if note else self.notes
        return replace(self, columns=columns, lines=self.lines[rows], notes=notes)


def _loosely(name: str) -> str:
    return re.sub(r"[ _-]", "", fold(name))


def _spell(cell: pa.Array) -> str:
    try:
        return cell.cast(pa.large_string())[0].as_py() or ""
    except pa.ArrowException:
        return str(cell[0].as_py())


def from_rows(name: str, rows: Iterable[Row], header_row: int | None, unit: str) -> Cells:
    """The table in a grid of text, without title, empty, repeated header and total rows."""
    filled = ((line, cells) for line, cells in rows if "".join(cells).strip())
    sample = list(itertools.islice(filled, SAMPLE_ROWS))
    if not sample:
        raise Error(f"{name} is empty. Give a row of column names, then a row an example.")
    start = _header(name, sample, header_row, unit)
    header = sample[start][1]
    notes = [f"the title above {unit} {sample[start][0]}"] if start else []
    body = _without_footer(itertools.chain(sample[start + 1 :], filled), header, notes, unit)
    lines: list[int] = []
    chunks: list[list[pa.Array]] = []
    while piece := list(itertools.islice(_even(name, body, header, notes, unit), 20_000)):
        lines += [line for line, _ in piece]
        by_column = zip(*(cells for _, cells in piece), strict=True)
        chunks.append([pa.array(cells, pa.large_string()) for cells in by_column])
    if not lines:
        raise Error(f"{name} has column names and no rows under them. Add a row an example.")
    columns = [pa.concat_arrays(parts) for parts in zip(*chunks, strict=True)]
    named = name_columns(name, header, columns)
    return Cells(name, named, np.array(lines), unit, notes=tuple(dict.fromkeys(notes)))


def name_columns(table: str, names: list[str], columns: list[pa.Array]) -> dict[str, pa.Array]:
    named = {}
    for number, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if not (name := " ".join(name.replace("\ufeff", "").split())):
            if (
                pa.types.is_large_string(column.type)
                and not pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()
            ):
                continue
            name = f"Unnamed {number}"
        if name in named:
            raise Error(f"{table} has two columns named {name!r}. Rename or remove one.")
        named[name] = column
    return named


def _count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(name: str, sample: list[Row], header_row: int | None, unit: str) -> int:
    """The first row that is as full as most, or a fuller row of words just below it."""
    if header_row is not None:
        if header_row not in (lines := [line for line, _ in sample]):
            raise Error(
                f"header_row={header_row!r} is empty or too far down {name}. It counts from 1."
            )
        return lines.index(header_row)
    counts = [_count(cells) for _, cells in sample]
    usual = max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]
    # pandas leaves the name of its index empty.
    named = [
        n + (n > 1 and not cells[0].strip()) for n, (_, cells) in zip(counts, sample, strict=True)
    ]
    start = next(index for index, count in enumerate(named) if count >= usual)
    for index in range(start + 1, min(start + 6, len(sample) - 1)):
        cells = sample[index][1]
        if any(_NUMBER.fullmatch(cell.strip()) for cell in cells):
            break
        if counts[index] > named[start] + 1 and len(cells) == len(sample[index + 1][1]):
            start = index
    line, cells = sample[start]
    numbers = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell.strip())]
    counting = all(cell.isdigit() for cell in numbers) and len(set(numbers)) == len(numbers)
    if len(numbers) == counts[start] or (2 * len(numbers) >= counts[start] and not counting):
        raise Error(
            f"{name}, {unit} {line} holds values ({', '.join(cells[:4]):.60}), not column names. "
            f"Add a row of names above it, or pass header_row={line} if these are the names."
        )
    return start


def _without_footer(
    rows: Iterator[Row], header: list[str], notes: list[str], unit: str
) -> Iterator[Row]:
    """Every row but the totals and remarks that end the table."""
    last = list(itertools.islice(rows, 10))
    earlier: set[str] = set()  # A word that data rows use too is data.
    for row in rows:
        if len(earlier) < 10_000:
            earlier.add(_first_word(last[0]))
        yield last.pop(0)
        last.append(row)
    while len(last) > 1:
        line, cells = last[-1]
        word = _first_word(last[-1])
        common = word in earlier or word in map(_first_word, last[:-1])
        alone = _count(cells) == 1 and _count(header) > 1 and bool(cells[0].strip())
        if alone and not common and (" " in word or word.startswith("#")):
            notes.append(f"the remark on {unit} {line}")
        elif _TOTAL.fullmatch(word) and not common:
            notes.append(f"the total on {unit} {line}")
        else:
            break
        last.pop()
    yield from last


def _first_word(row: Row) -> str:
    return next(cell for cell in row[1] if cell.strip()).strip().casefold().rstrip(":")


def _even(
    name: str, rows: Iterator[Row], header: list[str], notes: list[str], unit: str
) -> Iterator[Row]:
    width = len(header)
    named = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    for line, cells in rows:
        if cells == header:
            notes.append("rows that repeat the column names")
            continue
        if len(cells) < named and unit == "line":
            raise Error(
                f"{name}, line {line} has {len(cells)} cells for {named} columns, so "
                f"{header[len(cells)]!r} has none and others may have shifted. Give each "
                "missing value an empty cell, or remove the line."
            )
        if len(cells) > named and unit == "line" and _count(cells[named:]):
            raise Error(
                f"{name}, line {line} has {len(cells)} cells for {named} columns, going on past "
                f"{header[named - 1]!r}. Put quotes around a value that holds the separator, such "
                "as a decimal comma, or name the extra column."
            )
        yield line, cells if len(cells) == width else (cells + [""] * width)[:width]
