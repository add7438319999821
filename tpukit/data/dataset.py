"""`Dataset`: examples that can be counted, indexed, split, mapped and batched."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpukit.data.batch import Batch, as_fields, scale_pixels, stack, take
from tpukit.data.labels import are_numbered, first_few, numbers_by_name, unknown_label
from tpukit.data.order import permutation
from tpukit.data.source import Learned, Report, Source
from tpukit.display import Card, Displayable
from tpukit.errors import Error, check_count


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Displayable):
    """Examples, each a dict of NumPy arrays; supervised ones have "x" and "y".

    Make one with `data.load` or a reader. It never changes: `split` and `map` give new ones.
    """

    _view = "preview"

    _source: Source
    name: str
    classes: tuple[str, ...] | None = None
    """The name of each label, or None if the labels are not classes."""
    _pixels: bool = False
    """Whether "x" is kept, and sent to the devices, as bytes that stand for 0..1."""
    _rows: np.ndarray | None = None
    _renumbering: tuple[np.ndarray, tuple[str, ...]] | None = None
    """The new number of each of the source's labels (-1 for none), and their old names."""
    _named: bool = False
    """Whether the classes are names even where they read 0, 1, 2, as those of folders are."""

    def __len__(self) -> int:
        return len(self._source if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> Batch:
        return take(self._gather(self._index(index)), (0, ...))

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Two disjoint parts, chosen by the seed. The second gets `fraction` of the examples.

        A table's scaling and vocabularies are learned from the first part, and used for both.
        """
        check_fraction(fraction)
        second = round(len(self) * fraction)
        if not 0 < second < len(self):
            raise Error(
                f"split({fraction}) of {len(self)} examples would leave one part empty. "
                "Choose a fraction nearer 0.5, or bring more examples."
            )
        order = permutation(len(self), check_count("seed", seed, minimum=0), 1)
        kept, held_out = np.sort(order[second:]), np.sort(order[:second])
        taught = self._learning_from(kept)
        return taught._subset(kept), taught._subset(held_out)

    def map(
        self, function: Callable[[Batch], Any], *, classes: Sequence[str] | None = None
    ) -> "Dataset":
        """A dataset of `function(example)`, computed on the host whenever an example is read.

        The classes are kept, unless `classes` names new ones.
        """
        check_function(function)
        names = self.classes if classes is None else tuple(map(str, classes))
        named = self._named and classes is None
        return Dataset(_Mapped(self, function), self.name, names, _named=named)

    def batches(self, batch_size: int, *, shuffle: bool = False, seed: int = 0) -> Iterator[Batch]:
        """Every example once, as NumPy batches. The last batch may be short."""
        size = check_count("batch_size", batch_size)
        seed = check_count("seed", seed, minimum=0)
        order = permutation(len(self), seed, 0, 0) if shuffle else np.arange(len(self))
        return (self._gather(order[start : start + size]) for start in range(0, len(self), size))

    def report(self) -> Report:
        """What reading the files found, for all of them and not only this part of a split."""
        return self._source.report()

    def origin(self, index: int) -> dict[str, str]:
        """Where an example came from: a table row's cells as typed, or an image's file name."""
        return self._source.origin(int(self._source_rows(self._index(index))[0]))

    def card(self) -> Card:
        fields = [(name, f"{value.dtype}{list(value.shape)}") for name, value in self[0].items()]
        if self.classes:
            fields.append((f"{len(self.classes):,} classes", first_few(self.classes)))
        return Card(f"{self.name}: {len(self):,} examples", tuple(fields))

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} of {len(self):,} examples>"

    # The rest is for tpukit's own use.

    def _gather(self, indices: np.ndarray, draws: np.ndarray | None = None) -> Batch:
        """These examples, as the model gets them."""
        batch = self._read(indices, draws)
        return scale_pixels(batch) if self._pixels else batch

    def _read(self, indices: np.ndarray, draws: np.ndarray | None = None) -> Batch:
        """These examples as they travel, with images still as bytes. `draws` are for training."""
        rows, source = self._source_rows(indices), self._source
        return self._renumber(source.read(rows) if draws is None else source.augmented(rows, draws))

    def _labels(self) -> np.ndarray | None:
        """Every label, if that needs no reading."""
        if (labels := self._source.labels()) is None:
            return None
        return self._renumber({"y": labels if self._rows is None else labels[self._rows]})["y"]

    def _widths(self) -> np.ndarray | None:
        widths = self._source.widths()
        return widths if widths is None or self._rows is None else widths[self._rows]

    def _mean_length(self) -> float | None:
        if (lengths := self._source.real_lengths()) is None:
            return None
        return float((lengths if self._rows is None else lengths[self._rows]).mean())

    def _resident_bytes(self) -> int | None:
        """The size of the examples, if all are in memory."""
        if not self._source.in_memory():
            return None
        return sum(value.nbytes for value in self._read(np.zeros(1, int)).values()) * len(self)

    def _learned(self) -> Learned:
        """All that later data needs to be encoded as this is, in plain JSON values."""
        classes = None if self.classes is None else list(self.classes)
        learned = {"classes": classes, "named": self._named, "encoding": self._source.learned()}
        return learned | {"images": self._source.decoding()}

    def _like(self, learned: Learned, *, labelled: bool = True) -> "Dataset":
        """The same examples, encoded by name as the data was that `learned` came from."""
        data = self
        if learned.get("inputs") and self._source.learned() is not None:
            raise Error(
                f"The run learned from a stream, whose values were not scaled, and {self.name} is "
                "a table, whose values are. Open it with the same reader, such as tk.data.parquet."
            )
        if learned.get("images"):
            data = replace(data, _source=data._source.decoded_as(learned["images"]))
        if learned["encoding"] is not None:
            data = data._source.encoded_as(learned["encoding"], data, labelled)
        if not labelled or learned["classes"] is None:
            return data
        return data._with_classes(tuple(learned["classes"]), learned["named"])

    def _learning_from(self, indices: np.ndarray) -> "Dataset":
        return replace(self, _source=self._source.learning_from(self._source_rows(indices)))

    def _with_classes(self, classes: tuple[str, ...], named: bool) -> "Dataset":
        """The same examples, with labels numbered by name as in `classes`."""
        if not classes or not self.classes or self.classes == classes:
            return self
        if are_numbered(self.classes) and not self._named:
            # Bare numbers mean a model's outputs, whatever their names.
            return replace(self, classes=classes)
        names = self._renumbering[1] if self._renumbering else self.classes
        if are_numbered(classes) and not named and not set(names) & set(classes):
            return self
        return replace(self, classes=classes, _renumbering=(numbers_by_name(classes, names), names))

    def _index(self, index: int) -> np.ndarray:
        try:
            return np.array([range(len(self))[operator.index(index)]])
        except TypeError:
            raise Error(
                f"A dataset is indexed by one whole number, not {index!r}. "
                "Use .split() for a part, or .batches() for several examples."
            ) from None
        except IndexError:
            raise IndexError(f"There is no example {index} among {len(self):,}.") from None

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


def check_fraction(fraction: float) -> None:
    if not isinstance(fraction, float | np.floating) or not 0 < fraction < 1:
        raise Error(f"split({fraction!r}) needs a fraction between 0 and 1, such as 0.2.")


def check_function(function: object) -> None:
    if not callable(function):
        raise Error(f"map needs a function from example to example, not {function!r}.")


def map_example(function: Callable[[Any], Any], example: Any, name: object) -> Batch:
    try:
        mapped = function(example)
    except Exception as error:
        error.add_note(f"This came from the map function, on example {name}.")
        raise
    if mapped is None:
        raise Error(f"The map function gave None for example {name}. Return the example.")
    return as_fields(mapped)


@dataclass(frozen=True)
class _Mapped(Source):
    parent: Dataset
    function: Callable[[Batch], Any]

    def __len__(self) -> int:
        return len(self.parent)

    def read(self, rows: np.ndarray) -> Batch:
        return self._apply(self.parent._gather(rows), rows.tolist())

    def augmented(self, rows: np.ndarray, draws: np.ndarray) -> Batch:
        return self._apply(self.parent._gather(rows, draws), rows.tolist())

    def _apply(self, batch: Batch, rows: list[int]) -> Batch:
        examples = (take(batch, (position, ...)) for position in range(len(rows)))
        pairs = zip(examples, rows, strict=True)
        return stack([map_example(self.function, example, row) for example, row in pairs], rows)

    def widths(self) -> np.ndarray | None:
        return self.parent._widths()

    def fixed_part(self, rows: np.ndarray) -> Batch:
        return self.parent._source.fixed_part(self.parent._source_rows(rows))  # It may be random.

    def decoding(self) -> Learned | None:
        return self.parent._source.decoding()

    def decoded_as(self, decoding: Learned) -> Source:
        source = self.parent._source.decoded_as(decoding)
        return replace(self, parent=replace(self.parent, _source=source))

    def report(self) -> Report:
        return replace(self.parent.report(), features=())  # The function may have changed them.

    def origin(self, row: int) -> dict[str, str]:
        return self.parent.origin(row)

    def learned(self) -> Learned | None:
        return self.parent._source.learned()

    def learning_from(self, rows: np.ndarray) -> Source:
        return replace(self, parent=self.parent._learning_from(rows))

    def encoded_as(self, encoding: Learned, data: Dataset, labelled: bool) -> Dataset:
        # The function may read the labels, so they stay.
        parent = self.parent._source.encoded_as(encoding, self.parent, True)
        return replace(data, _source=replace(self, parent=parent))
