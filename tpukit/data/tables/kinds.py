"""The rule that says what each column is: a number, a date, a category, or of no use."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpukit.data.labels import fold
from tpukit.data.tables.cells import Cells
from tpukit.data.tables.values import Column, Conventions, matches

_ID_NAME = re.compile(
    r"(^|[^a-z])(id|uuid|guid|index|idx|no|nr|number|key)\.?$|^(unnamed|id[ _]|#$)"
)
_TRUTHS = {"yes": "true", "no": "false"}


class Table:
    """Cells, and their values. Each column is parsed when it is first needed, and once."""

    def __init__(self, cells: Cells, conventions: Conventions) -> None:
        self.cells, self.conventions = cells, conventions
        self.columns = {name: Column(cells, name, conventions) for name in cells.columns}
        self._values: dict[tuple[str, str], np.ndarray] = {}
        self._categories: dict[str, tuple[list[str], np.ndarray]] = {}

    @cached_property
    def decimal_marks(self) -> set[str]:
        return set().union(*(column.decimal_marks() for column in self.columns.values()))

    @property
    def decimal(self) -> str | None:
        """The decimal mark, if the columns prove one."""
        return next(iter(self.decimal_marks)) if len(self.decimal_marks) == 1 else None

    def values(self, name: str, kind: str) -> np.ndarray:
        """A column's numbers, or its dates as days. Missing ones are NaN."""
        if (name, kind) not in self._values:
            column = self.columns[name]
            found = column.numbers(self.decimal) if kind == "number" else column.days()
            self._values[name, kind] = found
        return self._values[name, kind]

    def categories(self, name: str) -> tuple[list[str], np.ndarray]:
        """A column's categories in lower case, with "" for missing; and each row's."""
        if name not in self._categories:
            column = self.columns[name]
            pairs = zip(
                column.spellings.to_pylist(), column.absent(among_numbers=False), strict=True
            )
            names = [
                "" if absent else re.sub(r"(?<=\d)\.0+$", "", fold(text)) for text, absent in pairs
            ]
            if set(names) <= {"", "yes", "no", "true", "false"}:
                names = [_TRUTHS.get(name, name) for name in names]
            numbers: dict[str, int] = {}
            codes = np.array([numbers.setdefault(name, len(numbers)) for name in names])
            self._categories[name] = list(numbers), codes[column.codes]
        return self._categories[name]

    def missing(self, name: str, kind: str) -> np.ndarray:
        if kind != "category":
            return np.isnan(self.values(name, kind))
        names, codes = self.categories(name)
        return codes == (names.index("") if "" in names else -1)

    def kind(self, name: str) -> str:
        """Nearly all numbers or dates means all, so that a slip is reported and not absorbed."""
        column = self.columns[name]
        if column.typed_number or column.typed_date:
            return "number" if column.typed_number else "date"
        present = int((~column.absent(among_numbers=True))[column.codes].sum())
        if (
            matches(column.spellings, r"^0\d+$").any()
            and not matches(column.spellings, "[.,]").any()
        ):
            return "category"  # 007 is a code.
        numeric = column.readable["."] | column.readable[","]
        for kind, fits in (("date", column.date_like), ("number", numeric)):
            good = int(fits[column.codes].sum())
            one_word = (~fits & ~column.absent(among_numbers=True)).sum() == 1 and fits.sum() > 10
            if 2 * good > present and (one_word or present - good <= max(2, present // 10)):
                return kind
        return "category"

    def why_unfit(self, name: str) -> str | None:
        """Why a column should be no feature, if it should not."""
        column = self.columns[name]
        if not column.plain:
            return f"holds {column.raw.type}"
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        id_name = _ID_NAME.search(words) is not None
        kind = self.kind(name)
        if kind == "category":
            names, _ = self.categories(name)
            distinct = len(set(names) - {""})
        else:
            values = self.values(name, kind)
            known = np.unique(values[~np.isnan(values)])
            distinct = len(known)
        present = int((~self.missing(name, kind)).sum())
        if not present:
            return "empty"
        if distinct == 1 and present == len(self.cells):
            return "one value in every row"
        varied = distinct == present > 2 or distinct > max(20, present / 5)
        if kind == "number" and (known == np.round(known)).all():
            counts = present >= 20 and bool((np.diff(values) == 1).all())
            return "an id" if (id_name and varied) or (counts and len(self.columns) > 2) else None
        if kind != "category":
            return None
        if id_name and varied:
            return "an id"
        texts = pa.array([text for text in names if text])
        if pc.mean(pc.count_substring(texts, " ")).as_py() >= 4:
            return "free text"
        if distinct > max(20, present / 2) or distinct == present > 5:
            return "an id or free text: few values repeat"
        return None
