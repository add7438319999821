"""CSV and its kin, in whichever encoding and with whichever separator they were saved."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tpukit.data.decoding import decode_text
from tpukit.data.tables.cells import SAMPLE_ROWS, Cells, Row, from_rows
from tpukit.errors import Error

# In order of preference where they cut equally well, since decimal commas cut evenly too.
_SEPARATORS = "\t;|,"
_LONGEST_CELL = 2**24


def read_delimited(
    name: str, content: bytes, encoding: str | None, separator: str | None, header_row: int | None
) -> Cells:
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1):
        raise Error(f'separator={separator!r} must be one character, such as ";" or "\\t".')
    text = decode_text(name, content, encoding).rstrip("\x1a")  # DOS marks the end so.
    if stated := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text):  # Excel's own hint.
        separator, text = separator or stated[1], text[stated.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = text[: 2**20]
    separator = separator or max(_SEPARATORS, key=lambda mark: _fit(_unpadded(head, mark), mark))
    cells = from_rows(name, _rows(name, _unpadded(text, separator), separator), header_row, "line")
    return replace(cells, separator=separator)


def _reader(text: str, separator: str) -> "csv._reader":  # type: ignore[name-defined]
    # StringIO would hold four bytes a character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _fit(text: str, separator: str) -> tuple[float, float]:
    """The share of the first rows that this separator cuts at all, and into one count of cells."""
    widths: Counter[int] = Counter()
    try:
        for cells in itertools.islice(filter(None, _reader(text, separator)), SAMPLE_ROWS):
            widths[len(cells)] += 1
    except csv.Error:
        widths[1] += 1
    rows = widths.total() or 1
    del widths[1]
    return widths.total() / rows, max(widths.values(), default=0) / rows


def _rows(name: str, text: str, separator: str) -> Iterator[Row]:
    reader = _reader(text, separator)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Error(
            f"{name}, line {line} has a quote that does not close its cell ({error}). Put quotes "
            'around the whole cell, and write a quote inside it as "".'
        ) from None


def _unpadded(text: str, separator: str) -> str:
    """Without spaces after closing quotes, if those are what keeps it from being read."""
    padding = re.compile(rf'" +(?={re.escape(separator)}|\r|\n|\Z)')
    if not padding.search(text) or _parses(text, separator):
        return text
    return padding.sub('"', text)


def _parses(text: str, separator: str) -> bool:
    try:
        return all(True for _ in _reader(text, separator))
    except csv.Error:
        return False
