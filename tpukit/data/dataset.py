"""`Dataset`: examples that can be counted, indexed, split, mapped and batched."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from tpukit.data.batch import Batch, as_fields, scale_pixels, stack, take
from tpukit.data.labels import are_numbered, unknown_label
from tpukit.data.order import permutation
from tpukit.display import Card, Displayable
from tpukit.errors import Error, check_count


class Source(Protocol):
    """Where a dataset's rows come from."""

    def __len__(self) -> int: ...

    def read(self, rows: np.ndarray) -> Batch: ...

    def in_memory(self) -> Batch:
        """Whole columns that cost nothing to read: all of them, some or none."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Displayable):
    """Examples, each a dict of NumPy arrays; supervised ones have "x" and "y".

    Make one with `data.load` or `data.arrays`. It never changes: `split` and `map` give new ones.
    """

    _source: Source
    name: str
    classes: tuple[str, ...] | None = None
    """The name of each label, or None if the labels are not classes."""
    _pixels: bool = False
    """Whether "x" is kept, and sent to the devices, as bytes that stand for 0..1."""
    _rows: np.ndarray | None = None
    _renumbering: tuple[np.ndarray, tuple[str, ...]] | None = field(default=None)
    """The new number of each of the source's labels (-1 for none), and their old names."""

    def __len__(self) -> int:
        return len(self._source if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> Batch:
        try:
            row = range(len(self))[operator.index(index)]
        except TypeError:
            raise Error(
                f"A dataset is indexed by one whole number, not {index!r}. "
                "Use .split() for a part, or .batches() for several examples."
            ) from None
        except IndexError:
            raise IndexError(f"There is no example {index} among {len(self):,}.") from None
        return take(self.gather(np.array([row])), (0, ...))

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Two disjoint parts, chosen by the seed. The second gets `fraction` of the examples."""
        if not isinstance(fraction, float | np.floating) or not 0 < fraction < 1:
            raise Error(f"split({fraction!r}) needs a fraction between 0 and 1, such as 0.2.")
        second = round(len(self) * fraction)
        if not 0 < second < len(self):
            raise Error(
                f"split({fraction}) of {len(self)} examples would leave one part empty. "
                "Choose a fraction nearer 0.5, or bring more examples."
            )
        order = permutation(len(self), check_count("seed", seed, minimum=0), 1)
        return self._subset(np.sort(order[second:])), self._subset(np.sort(order[:second]))

    def map(
        self, function: Callable[[Batch], Any], *, classes: Sequence[str] | None = None
    ) -> "Dataset":
        """A dataset of `function(example)`, computed on the host whenever an example is read.

        The classes are kept, unless `classes` names new ones.
        """
        if not callable(function):
            raise Error(f"map needs a function from example to example, not {function!r}.")
        names = self.classes if classes is None else tuple(map(str, classes))
        return Dataset(_Mapped(self, function), self.name, names)

    def batches(self, batch_size: int, *, shuffle: bool = False, seed: int = 0) -> Iterator[Batch]:
        """Every example once, as NumPy batches. The last batch may be short."""
        size = check_count("batch_size", batch_size)
        seed = check_count("seed", seed, minimum=0)
        order = permutation(len(self), seed, 0, 0) if shuffle else np.arange(len(self))
        return (self.gather(order[start : start + size]) for start in range(0, len(self), size))

    def card(self) -> Card:
        fields = [(name, f"{value.dtype}{list(value.shape)}") for name, value in self[0].items()]
        if self.classes:
            shown = ", ".join(self.classes[:12]) + (", ..." if len(self.classes) > 12 else "")
            fields.append((f"{len(self.classes):,} classes", shown))
        return Card(f"{self.name}: {len(self):,} examples", tuple(fields))

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} of {len(self):,} examples>"

    # The rest is for tpukit's own use.

    def gather(self, indices: np.ndarray) -> Batch:
        """These examples, as the model gets them."""
        batch = self._read(indices)
        return scale_pixels(batch) if self._pixels else batch

    def _read(self, indices: np.ndarray) -> Batch:
        """These examples as they travel, with images still as bytes."""
        return self._renumber(self._source.read(self._source_rows(indices)))

    def _labels(self) -> np.ndarray | None:
        """Every label, if that needs no reading."""
        labels = self._source.in_memory().get("y")
        if labels is None:
            return None
        return self._renumber({"y": labels if self._rows is None else labels[self._rows]})["y"]

    def _resident_bytes(self) -> int | None:
        """The size of the examples, if all are in memory."""
        columns = self._source.in_memory()
        if not columns or columns.keys() != self._read(np.zeros(1, int)).keys():
            return None
        return sum(column[:1].nbytes for column in columns.values()) * len(self)

    def _with_classes(self, classes: tuple[str, ...] | None) -> "Dataset":
        """The same examples, with labels numbered by name as in `classes`."""
        if not classes or not self.classes or self.classes == classes:
            return self
        if are_numbered(self.classes):  # Bare numbers mean a model's outputs, whatever their names.
            return replace(self, classes=classes)
        names = self._renumbering[1] if self._renumbering else self.classes
        if are_numbered(classes) and not set(names) & set(classes):
            return self
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.array([numbers.get(name, -1) for name in names], np.int32)
        return replace(self, classes=classes, _renumbering=(table, names))

    def _renumber(self, batch: Batch) -> Batch:
        if self._renumbering is None or "y" not in batch:
            return batch
        table, names = self._renumbering
        old = batch["y"]
        new = np.where(old < 0, old, table[np.maximum(old, 0)])
        if (unknown := (new < 0) & (old >= 0)).any():
            raise unknown_label(names[old[unknown][0]], self.classes or ())
        return batch | {"y": new}

    def _source_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._rows is None else self._rows[indices]

    def _subset(self, indices: np.ndarray) -> "Dataset":
        return replace(self, _rows=self._source_rows(indices))


@dataclass(frozen=True)
class _Mapped:
    parent: Dataset
    function: Callable[[Batch], Any]

    def __len__(self) -> int:
        return len(self.parent)

    def read(self, rows: np.ndarray) -> Batch:
        batch = self.parent.gather(rows)
        mapped = []
        for position, row in enumerate(rows):
            try:
                example = self.function(take(batch, (position, ...)))
            except Exception as error:
                error.add_note(f"This came from the map function, on example {row}.")
                raise
            if example is None:
                raise Error(f"The map function gave None for example {row}. Return the example.")
            mapped.append(as_fields(example))
        return stack(mapped, rows.tolist())

    def in_memory(self) -> Batch:
        return {}
