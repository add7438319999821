"""Data that can only be iterated: `tf.data`, loaders and generators."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tpukit.data.batch import Batch, as_fields, rows_of, signature, take
from tpukit.errors import Error


class Stream:
    """An iterable of batches, or of single examples, cut into batches of the size asked for.

    Its items are single examples if a field is a scalar, or if the fields differ in length.
    """

    classes = None

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self.name = type(source).__name__.lstrip("_")
        iterator = iter(source)
        self.one_shot = iterator is source
        first = next(iterator, None)
        if first is None:
            raise Error(f"The {self.name} gave no data. If it was read before, make it again.")
        self._begun: Iterator[Any] | None = itertools.chain([first], iterator)
        fields = as_fields(first)
        lengths = {len(value) if value.ndim else None for value in fields.values()}
        self._batched = len(lengths) == 1 and None not in lengths
        self.first = fields if self._batched else take(fields, None)
        self.batch_size = rows_of(fields) if self._batched else None

    @property
    def count(self) -> int | None:
        """Examples in one pass, taking a last batch to be full; None if the source cannot say."""
        try:
            return len(self._source) * (self.batch_size or 1)  # type: ignore[arg-type]
        except TypeError:
            return None

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """One pass, in order. A batch is short at the end, and before a change of shape."""
        for _, alike in itertools.groupby(self._pass(), _row_signature):
            pending = _Pending()
            for piece in alike:
                yield from pending.add(piece, batch_size)
            yield from pending.rest()

    def endless(self, batch_size: int) -> Iterator[Batch]:
        """Full batches, pass after pass. Rows left over wait for more of their shape."""
        waiting: dict[Any, _Pending] = {}
        given = 0
        while True:
            empty = True
            for piece in self._pass():
                empty = False
                pending = waiting.setdefault(_row_signature(piece), _Pending())
                for batch in pending.add(piece, batch_size):
                    given += 1
                    yield batch
            if empty:
                raise Error(
                    f"The {self.name} ended after {given:,} full batches and cannot start again. "
                    "Ask for fewer steps, or give something that can be iterated more than once."
                )

    def _learned(self) -> dict[str, Any]:
        return {"classes": None, "named": False, "encoding": None}

    def _pass(self) -> Iterator[Batch]:
        items, self._begun = self._begun or iter(self._source), None
        for item in items:
            yield as_fields(item) if self._batched else take(as_fields(item), None)


def _row_signature(batch: Batch) -> Any:
    return signature(take(batch, slice(0)))


class _Pending:
    """Rows of one shape that do not fill a batch yet."""

    def __init__(self) -> None:
        self._pieces: list[Batch] = []
        self._rows = 0

    def add(self, piece: Batch, batch_size: int) -> Iterator[Batch]:
        self._pieces.append(piece)
        self._rows += rows_of(piece)
        if self._rows >= batch_size:
            (whole,) = self.rest()
            full = rows_of(whole) // batch_size * batch_size
            if full < rows_of(whole):
                self._pieces, self._rows = [take(whole, slice(full, None))], rows_of(whole) - full
            for start in range(0, full, batch_size):
                yield take(whole, slice(start, start + batch_size))

    def rest(self) -> list[Batch]:
        pieces, rows = self._pieces, self._rows
        self._pieces, self._rows = [], 0
        if not rows or len(pieces) == 1:
            return pieces if rows else []
        return [{name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}]
