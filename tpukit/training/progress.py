"""A run's clock, and the plain record of it that dashboards draw."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tpukit.display import Card, format_number, format_seconds
from tpukit.training.history import Curve


class Clock:
    """Wall time by cause. What no other cause claims is training."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._started = time.perf_counter()
        self._stopped: float | None = None

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return (self._stopped or time.perf_counter()) - self._started

    @property
    def training(self) -> float:
        """Waiting for input included: it is part of what a step costs."""
        claimed = sum(seconds for cause, seconds in self.seconds.items() if cause != "input")
        return max(1e-9, self.elapsed - claimed)

    @contextmanager
    def timing(self, cause: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(cause, time.perf_counter() - started)

    def add(self, cause: str, seconds: float) -> None:
        if self._stopped is None:
            self.seconds[cause] += seconds


@dataclass(frozen=True)
class Progress:
    """A run at one moment. Its size is bounded, however long the run."""

    status: str
    step: int
    total_steps: int | None
    elapsed_seconds: float
    examples_per_second: float | None
    seconds_left: float | None
    metrics: dict[str, float]
    curves: dict[str, Curve]
    device: str | None
    precision: str | None
    best_step: int | None

    def card(self) -> Card:
        total = f" of {self.total_steps:,}" if self.total_steps else ""
        rows = [(name, format_number(value)) for name, value in self.metrics.items()]
        if self.examples_per_second:
            rows.append(("Speed", f"{format_number(self.examples_per_second)} examples/s"))
        rows.append(("Time", format_seconds(self.elapsed_seconds)))
        if self.device:
            rows.append(("Device", ", ".join(filter(None, (self.device, self.precision)))))
        if self.best_step is not None:
            rows.append(("Weights", f"the best, from step {self.best_step:,}"))
        return Card(f"Run {self.status} at step {self.step:,}{total}", tuple(rows))


class Watcher(Protocol):
    """Something that shows a run as it goes."""

    def update(self, progress: Progress) -> None: ...

    def close(self, progress: Progress) -> None: ...
