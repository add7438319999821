"""Evaluation and prediction, which count each example exactly once."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpukit.data.adapt import Data, as_data_like
from tpukit.data.batch import Batch, rows_of
from tpukit.data.dataset import Dataset
from tpukit.data.prefetch import prefetch
from tpukit.data.source import Learned
from tpukit.display import Card, Displayable, format_count, format_number
from tpukit.errors import Error, check_count
from tpukit.tasks.engine import Engine
from tpukit.training.schedule import round_up


@dataclass(frozen=True, eq=False)
class Evaluation(Displayable):
    """Metrics over a whole dataset. The arrays are None unless there is one label an example."""

    _view = "explorer"
    metrics: dict[str, float]
    count: int
    classes: tuple[str, ...] | None = None
    labels: np.ndarray | None = field(default=None, repr=False)
    predictions: np.ndarray | None = field(default=None, repr=False)
    """The class or number predicted for each example."""
    confidence: np.ndarray | None = field(default=None, repr=False)
    """The probability given to each predicted class."""
    data: Dataset | None = field(default=None, repr=False)

    @property
    def confusion(self) -> np.ndarray | None:
        """Counts, with a row for each true class and a column for each predicted one."""
        if self.classes is None or self.labels is None or self.predictions is None:
            return None
        size = len(self.classes)
        cells = self.labels.astype(np.int64) * size + self.predictions
        return np.bincount(cells, minlength=size * size).reshape(size, size)

    @property
    def mistakes(self) -> np.ndarray | None:
        """Example numbers, worst first: wrong classes by confidence, or numbers by their error."""
        if self.labels is None or self.predictions is None:
            return None
        if self.confidence is None:
            return np.argsort(-abs(self.predictions - self.labels), kind="stable")
        wrong = np.flatnonzero(self.predictions != self.labels)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")]

    def card(self) -> Card:
        rows = [(name, format_number(value)) for name, value in self.metrics.items()]
        if self.classes is not None and (mistakes := self.mistakes) is not None:
            rows.append(("Mistakes", f"{len(mistakes):,}"))
        return Card(f"Evaluation of {format_count(self.count, 'example')}", tuple(rows))


@dataclass(frozen=True)
class Evaluator:
    """Scores data with an engine's current weights."""

    engine: Engine
    learned: Learned
    """From the training data."""
    batch_size: int
    labelled: bool
    """Whether the training data had labels."""

    def prepare(self, data: Any) -> Data:
        """The data encoded as the training data is, and its labels checked if at hand."""
        data = as_data_like(data, self.learned)
        if isinstance(data, Dataset) and (labels := data._labels()) is not None:
            self.check({"y": labels})
        return data

    def check(self, batch: Batch) -> Batch:
        if self.labelled and "y" not in batch:
            raise Error("This data has no labels to score. Add them, or use run.predict(data).")
        if self.engine.task.check_labels is not None:
            self.engine.task.check_labels(batch["y"])
        return batch

    def metrics(self, batches: Iterable[Batch], batch_size: int) -> dict[str, float]:
        metrics = self.engine.evaluate(map(self.check, batches), batch_size)
        if self.engine.task.per_token:
            with np.errstate(over="ignore"):
                metrics["perplexity"] = float(np.exp(metrics["loss"]))
        return dict(sorted(metrics.items(), key=lambda item: (item[0] != "loss", item[0])))

    def validate(self, data: Data, before_each: Callable[[Batch], Batch]) -> dict[str, float]:
        size, batches = self._read(data, None)
        with closing(batches):
            return self.metrics(map(before_each, batches), size)

    def evaluate(self, data: Any, batch_size: int | None) -> Evaluation:
        data = self.prepare(data)
        size, batches = self._read(data, batch_size)
        details = _Details(self.engine, size)
        with closing(batches):
            metrics = self.metrics(details.watch(batches), size)
        kept = data if isinstance(data, Dataset) else None
        fields = details.fields(self.learned["classes"])
        return Evaluation(metrics, details.count, **fields, data=kept)

    def predict(self, data: Any, batch_size: int | None) -> Any:
        data = as_data_like(data, self.learned, labelled=False)
        size, batches = self._read(data, batch_size)
        with closing(batches):
            return _concatenate([self.engine.predict(batch, size) for batch in batches])

    def _read(self, data: Data, asked: int | None) -> tuple[int, Generator[Batch, None, None]]:
        size = self.batch_size if asked is None else check_count("batch_size", asked)
        size = min(size, len(data)) if isinstance(data, Dataset) else size
        size = round_up(size, self.engine.runtime.replicas)
        return size, prefetch(data.batches(size))


def _concatenate(parts: list[Any]) -> Any:
    """Join the batches of one array, or of each array in a dict, list or tuple."""
    first = parts[0]
    if isinstance(first, dict):
        return {name: _concatenate([part[name] for part in parts]) for name in first}
    if isinstance(first, list | tuple):
        joined = [_concatenate(list(column)) for column in zip(*parts, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    if len({part.shape[1:] for part in parts}) > 1:
        raise Error("The outputs differ in shape between batches. Predict one shape at a time.")
    return np.concatenate(parts)


class _Details:
    """Collects each example's label and prediction, as its batch passes to the metrics."""

    def __init__(self, engine: Engine, batch_size: int) -> None:
        self._engine, self._batch_size = engine, batch_size
        self._wanted = engine.task.outputs is not None
        self._rows: list[tuple[np.ndarray, ...]] = []
        self._classes = 0
        self.count = 0

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            self.count += rows_of(batch)
            if self._wanted:
                row = self._describe(batch) if np.ndim(batch.get("y", 0)) in (1, 2) else None
                self._wanted = row is not None
                self._rows += [row] if row else []

    def _describe(self, batch: Batch) -> tuple[np.ndarray, ...] | None:
        outputs = self._engine.predict(batch, self._batch_size)
        if not isinstance(outputs, np.ndarray) or outputs.ndim > 2:
            return None
        scores = outputs.astype(np.float64).reshape(len(outputs), -1)
        labels = batch["y"].reshape(len(outputs), -1)
        if self._engine.task.outputs == "numbers":
            single = scores.shape[1] == labels.shape[1] == 1
            return (labels[:, 0], scores[:, 0]) if single else None

        logits = self._engine.task.outputs == "logits"
        if scores.shape[1] == 1:  # One output stands for class 1 of two.
            scores = np.hstack([np.zeros_like(scores) if logits else 1 - scores, scores])
        if logits:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        if labels.shape == scores.shape and (labels.sum(axis=1) == labels.max(axis=1)).all():
            labels = labels.argmax(axis=1)[:, None]  # One-hot.
        self._classes = scores.shape[1]
        if labels.shape[1] > 1 or not np.isin(labels, np.arange(self._classes)).all():
            return None
        return labels[:, 0].astype(np.int32), scores.argmax(axis=1), scores.max(axis=1)

    def fields(self, classes: list[str] | None) -> dict[str, Any]:
        if not self._wanted:
            return {}
        columns = map(np.concatenate, zip(*self._rows, strict=True))
        found: dict[str, Any] = dict(zip(("labels", "predictions", "confidence"), columns))  # noqa: B905
        if self._classes:
            names = (classes or ())[: self._classes]
            found["classes"] = (*names, *map(str, range(len(names), self._classes)))
        return found
