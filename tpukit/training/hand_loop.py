"""What a hand-written loop needs from its framework."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tpukit.data.adapt import Data
from tpukit.data.batch import Batch, scale_pixels
from tpukit.profiling.compilation import compile_seconds
from tpukit.runtime import Runtime
from tpukit.training.feed import Feed
from tpukit.training.progress import Clock
from tpukit.training.schedule import Schedule


def batches(
    data: Data, schedule: Schedule, seed: int, before: int, runtime: Runtime
) -> Iterator[Batch]:
    """The batches that `fit` would train on: JAX arrays on the mesh, or NumPy for TensorFlow."""
    from tpukit.tasks.placement import Placement

    size = schedule.batch_size
    placement = None if runtime.mesh is None else Placement(runtime.mesh)
    rows = placement.local_rows(size) if placement else np.arange(size)
    feed = Feed.on(runtime, data, size, seed, rows)  # Hosts agree here, and not in another thread.

    def placed(batch: Batch) -> Batch:
        batch = scale_pixels(batch) if data._pixels else batch
        return placement.put_local_rows(batch, size, axis=0) if placement else batch

    return map(placed, feed.batches(before, schedule.total_steps))


@contextmanager
def timing_compilation(clock: Clock) -> Iterator[None]:
    before = compile_seconds()
    try:
        yield
    finally:
        clock.add("compile", compile_seconds() - before)
