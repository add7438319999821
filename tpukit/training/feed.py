"""The endless stream of training batches."""

import itertools
from collections.abc import Iterator

import numpy as np

from tpukit.data.adapt import Data
from tpukit.data.batch import Batch, Signature, narrow, take
from tpukit.data.dataset import Dataset
from tpukit.data.order import EndlessOrder, scramble
from tpukit.errors import warn

_SHAPES_WARNED_OF = (2, 5, 20)


class Feed:
    """Full batches from one seeded permutation after another, or in a stream's own order."""

    def __init__(self, data: Data, batch_size: int, seed: int, local_rows: np.ndarray) -> None:
        self.data, self.batch_size, self._local_rows = data, batch_size, local_rows
        self._seed = seed
        self._order = EndlessOrder(len(data), seed) if isinstance(data, Dataset) else None

    def rows(self, before: int, count: int) -> np.ndarray:
        """The dataset's rows for these steps: steps x this host's share of a batch."""
        assert self._order is not None
        rows = self._order.between(before * self.batch_size, (before + count) * self.batch_size)
        return rows.reshape(count, self.batch_size)[:, self._local_rows]

    def batches(self, before: int, total_steps: int) -> Iterator[Batch]:
        """This host's share of each step's batch, with images still as bytes."""
        if isinstance(self.data, Dataset):
            for step in range(before, total_steps):
                # By place in the whole run, so that any number of hosts draws the same.
                draws = scramble(step * self.batch_size + self._local_rows, self._seed)
                yield narrow(self.data._read(self.rows(step, 1)[0], draws))
        else:
            for batch in itertools.islice(self.data.endless(self.batch_size), total_steps - before):
                yield narrow(take(batch, self._local_rows))


class ShapeWatch:
    """Warns when batches change shape, since each new shape compiles again."""

    def __init__(self) -> None:
        self.seen: set[Signature] = set()
        self._last: Signature = ()

    def note(self, current: Signature, step: int) -> None:
        if current not in self.seen:
            self.seen.add(current)
            if len(self.seen) in _SHAPES_WARNED_OF:
                before = {name: f"{kind}{list(shape)}" for name, shape, kind in self._last}
                changes = [
                    f"{name!r} changed from {before.get(name, 'absent')} to {kind}{list(shape)}"
                    for name, shape, kind in set(current) - set(self._last)
                ]
                warn(
                    f"At step {step}, {' and '.join(sorted(changes)) or 'a field went missing'}. "
                    f"Each new shape compiles the step again, {len(self.seen)} times so far. Pad "
                    "your batches to one shape, or to a few."
                )
        self._last = current
