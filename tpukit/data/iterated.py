"""Data that can only be iterated: `tf.data`, Grain, loaders and generators."""

import itertools
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from tpukit.data.batch import Batch, as_fields, concatenate, rows_of, signature, take
from tpukit.data.stream import Position, Share, Stream
from tpukit.errors import Error


class Iterated(Stream):
    """An iterable of batches, or of single examples, cut into batches of the size asked for.

    Its items are single examples if a field is a scalar, or if the fields differ in length.
    """

    def __init__(
        self, source: Iterable[Any], as_example: Callable[[Any], Batch] | None = None
    ) -> None:
        """`as_example` is for a source whose items are known to be single examples."""
        self._source, self._convert = source, as_example or as_fields
        self.name = type(source).__name__.lstrip("_")
        iterator = iter(source)
        self._one_shot = iterator is source
        # Grain's iterators can say where they are, and go back there.
        self.resumable = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
        start = _state_of(iterator) if self.resumable else None
        first = next(iterator, None)
        if first is None:
            raise Error(f"The {self.name} gave no data. If it was read before, make it again.")
        self._begun: tuple[Iterator[Any], Any, Any] | None = iterator, first, start
        fields = self._convert(first)
        lengths = {len(value) if value.ndim else None for value in fields.values()}
        self._batched = as_example is None and len(lengths) == 1 and None not in lengths
        self._sample = fields if self._batched else take(fields, None)
        self.batch_size = rows_of(fields) if self._batched else None

    @property
    def _first(self) -> Batch:
        return self._sample

    @property
    def count(self) -> int | None:
        """Examples in one pass, taking a last batch to be full; None if the source cannot say."""
        try:
            items = len(self._source)  # type: ignore[arg-type]
        except TypeError:
            return None
        return items * (self.batch_size or 1) if items < ENDLESS else None

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """One pass, in order. A batch is short at the end, and before a change of shape."""
        pieces = (piece for piece, _ in self._pass(None))
        for _, alike in itertools.groupby(pieces, _row_signature):
            yield from recut(alike, batch_size)

    def _feed(
        self, share: Share, seed: int, plan: Any, position: Position | None
    ) -> Generator[tuple[Batch, Position | None], None, None]:
        """Full batches, pass after pass. Rows left over wait for more of their shape."""
        waiting: dict[Any, _Pending] = {}
        given = 0
        while True:
            empty = True
            for piece, state in self._pass(position and position["state"]):
                empty, length = False, rows_of(piece)
                if position is not None:
                    piece, position = take(piece, slice(position["used"], None)), None
                pending = waiting.setdefault(_row_signature(piece), _Pending())
                ready = list(pending.add(piece, share.batch_size))
                for later, batch in zip(range(len(ready))[::-1], ready, strict=True):
                    given += 1
                    used = length - pending.rows - later * share.batch_size
                    exact = self.resumable and pending.rows == sum(p.rows for p in waiting.values())
                    yield take(batch, share.rows), {"state": state, "used": used} if exact else None
            if empty:
                raise Error(
                    f"The {self.name} ended after {given:,} full batches and cannot start again. "
                    "Ask for fewer steps, or give something that can be iterated more than once."
                )

    def _pass(self, state: Any) -> Iterator[tuple[Batch, Any]]:
        """Each item as a batch, with the iterator's state before it."""
        begun, self._begun = self._begun, None
        iterator: Any = begun[0] if begun else iter(self._source)
        if state is not None:
            iterator.set_state(state["text"].encode() if "text" in state else state["value"])
        elif begun:
            yield self._piece(begun[1]), begun[2]
        while True:
            state = _state_of(iterator) if self.resumable else None
            if (item := next(iterator, _END)) is _END:
                return
            yield self._piece(item), state

    def _piece(self, item: Any) -> Batch:
        return self._convert(item) if self._batched else take(self._convert(item), None)


ENDLESS = 2**48
"""No real length is this great. Grain gives a repeated dataset the greatest that Python allows."""
_END = object()


def _state_of(iterator: Any) -> dict[str, Any]:
    state = iterator.get_state()
    if isinstance(state, bytes):
        return {"text": state.decode()}
    return {"value": json.loads(json.dumps(state, default=lambda value: value.tolist()))}


def recut(pieces: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
    """The same rows in batches of this size. The last may be short."""
    pending = _Pending()
    for piece in pieces:
        yield from pending.add(piece, batch_size)
    yield from pending.rest()


def _row_signature(batch: Batch) -> Any:
    return signature(take(batch, slice(0)))


class _Pending:
    """Rows of one shape that do not fill a batch yet."""

    def __init__(self) -> None:
        self._pieces: list[Batch] = []
        self.rows = 0

    def add(self, piece: Batch, batch_size: int) -> Iterator[Batch]:
        self._pieces.append(piece)
        self.rows += rows_of(piece)
        if self.rows >= batch_size:
            (whole,) = self.rest()
            full = rows_of(whole) // batch_size * batch_size
            if full < rows_of(whole):
                self._pieces, self.rows = [take(whole, slice(full, None))], rows_of(whole) - full
            for start in range(0, full, batch_size):
                yield take(whole, slice(start, start + batch_size))

    def rest(self) -> list[Batch]:
        pieces, rows = self._pieces, self.rows
        self._pieces, self.rows = [], 0
        return [concatenate(pieces)] if rows else []
