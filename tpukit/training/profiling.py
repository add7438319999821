"""Profiling a run: a few more steps, on a copy of its state."""

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.errors import Error
from tpukit.profiling.profile import Profile, divide_step
from tpukit.runtime import live_runtime
from tpukit.training.preserving import preserving

if TYPE_CHECKING:
    from tpukit.training.run import Run
    from tpukit.training.trainer import Trainer


def profile_run(run: "Run", step: Callable[..., Any] | None, args: tuple[Any, ...]) -> Profile:
    if not (steps := run._steps_here):
        raise Error("This run has taken no step in this process, so there is nothing to profile.")
    clock = run._clock
    seconds = clock.training / steps
    with clock.timing("profile"):
        if step is not None:
            with preserving(step, args, run.model):
                device = _call_seconds(step, args)
        else:
            device = _step_seconds(run._fitted("profile"))
    return Profile(
        device=(run._runtime or live_runtime()).device_name,
        steps=steps,
        batch_size=run.settings.get("batch_size"),
        compile_seconds=clock.seconds["compile"],
        compilations=max(1, len(run._shapes.seen)),
        validation_seconds=clock.seconds["validation"],
        **divide_step(seconds, device, clock.seconds["input"] / steps),
    )


def _step_seconds(trainer: "Trainer") -> float:
    """One step's time on the devices alone: a copy of the state, on data already there."""
    with trainer.with_data():
        staged = trainer.blocks.for_timing()
        trainer.engine.compile(staged)
        with trainer.engine.scratch():
            times = [_time_blocks(trainer, staged) for _ in range(5)]
    return statistics.median(times) / trainer.blocks.length


def _time_blocks(trainer: "Trainer", staged: Any, count: int = 2) -> float:
    started = time.perf_counter()
    for _ in range(count):
        trainer.engine.rearm()
        outcome = trainer.engine.train(staged, 0, range(trainer.blocks.length), 0.0)
    np.asarray(outcome.sound)
    return (time.perf_counter() - started) / count


def _call_seconds(step: Callable[..., Any], args: tuple[Any, ...]) -> float:
    """The time of one call, on copies of the arguments, which it may donate or change."""
    import jax

    def copy(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf

    times = []
    for _ in range(7):
        copies = jax.block_until_ready(jax.tree.map(copy, args))
        started = time.perf_counter()
        jax.block_until_ready((step(*copies), [c for c in copies if _lives(c)]))
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])  # The first call may compile.


def _lives(argument: Any) -> bool:
    """A step may return nothing, and update an NNX module in place: then wait for that."""
    import jax

    leaves = jax.tree.leaves(argument)
    return not any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves)
