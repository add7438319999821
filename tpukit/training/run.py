"""`Run`: one training run, whether `fit` drives it or a loop of the user's own."""

import math
import numbers
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from tpukit import display
from tpukit.data.adapt import as_data
from tpukit.data.batch import Batch, signature
from tpukit.data.prefetch import prefetch
from tpukit.display import Card, Displayable
from tpukit.errors import Error, check_count, warn
from tpukit.profiling import Profile
from tpukit.runtime import Runtime, live_runtime
from tpukit.runtime.usage import usd_per_hour
from tpukit.training import hand_loop
from tpukit.training.controls import Controls
from tpukit.training.evaluation import Evaluation
from tpukit.training.export import write_model
from tpukit.training.feed import ShapeWatch
from tpukit.training.history import RATE_SCALE, History
from tpukit.training.interrupts import Interrupts
from tpukit.training.profiling import profile_run
from tpukit.training.progress import Clock, Progress
from tpukit.training.recorder import Recorder
from tpukit.training.schedule import make_schedule
from tpukit.training.tracebacks import releases_memory
from tpukit.training.watching import POLL_SECONDS, Watching, describe

if TYPE_CHECKING:
    from tpukit.training.trainer import Trainer

T = TypeVar("T")
_LIVE = ("running", "paused")
LATEST_TRAINER: dict[int, int] = {}
"""For each model, who trained it last. Both by id, so that neither is kept alive."""


class Run(Displayable):
    """A training run. `fit` returns one; a loop of your own opens one with `with`.

    Attributes:
        step: How many steps are done.
        status: "new", "running" or "paused"; then "finished", "stopped", "stopped early",
            "interrupted" or "failed".
        model: The trained model; in a loop of your own, the last state that was recorded.
        best_step: With early stopping, the step whose weights the model holds.
        settings: What the run was asked to do, and what "auto" became.
    """

    unfinished: ClassVar["Run | None"] = None
    """The run that an interrupt or an error last ended, until another starts."""

    def __init__(self, *, seed: int = 0) -> None:
        self.seed = check_count("seed", seed, minimum=0)
        if self.seed >= 2**32:
            raise Error(f"seed={seed} does not fit 32 bits. Choose a smaller one.")
        self.step = self._first_step = 0
        self.status = "new"
        self.model: Any = None
        self.best_step: int | None = None
        self.settings: dict[str, Any] = {"seed": self.seed}
        self._wanted_scale = self._scale = 1.0
        self._scale_is_read = False
        self._saved: tuple[int, str] | None = None
        self._usd_per_hour: float | None = None
        self._error: str | None = None
        self._runtime: Runtime | None = None
        self._trainer: Trainer | None = None
        self._history = History()
        self._recorder = Recorder(self._history)
        self._clock = Clock()
        self._shapes = ShapeWatch()
        self._interrupts = Interrupts()
        self._controls = Controls()
        self._watching = Watching(lambda: None)
        self._ended: futures.Future[None] | None = None
        """Of a run in the background."""
        self._open_step: int | None = None
        """The step whose batch `batches` has handed out."""

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's `(step, value)` pairs. Validation metrics are named "val_..."."""
        if self._trainer is None and self._controls.in_loop:
            self._recorder.settle(leave=0)
        return self._controls.call(self._history.pairs)

    @property
    def _steps_here(self) -> int:
        """Those that this process took, and its clock has timed."""
        return self.step - self._first_step

    @property
    def precision(self) -> str | None:
        """What `fit` computed in."""
        return self.settings.get("precision")

    @property
    def learning_rate_scale(self) -> float:
        """What to multiply the learning rate by. In your own loop, pass it to your step.

        `history["learning_rate_scale"]` has each change, with the first step that used it.
        """
        if self._trainer is None and self._controls.in_loop:
            self._scale_is_read = True
            return self._scale_for(self.step + 1)
        return self._wanted_scale

    @learning_rate_scale.setter
    def learning_rate_scale(self, scale: float) -> None:
        if not isinstance(scale, numbers.Real) or not 0 <= scale < math.inf:
            raise Error(f"learning_rate_scale={scale!r} must be a number, 0 or more.")
        self._wanted_scale = float(scale)

    @property
    def stopping(self) -> bool:
        """Whether `stop` was called. `batches` then ends; a loop without it should check this."""
        return self._controls.stopping

    def pause(self) -> None:
        """Halt after the steps under way, until `resume` or `stop`."""
        self._controls.paused = True

    def resume(self) -> None:
        self._controls.paused = False

    def stop(self) -> None:
        """End normally after the steps under way."""
        self._controls.stopping = True

    def wait(self) -> "Run":
        """Wait for a run in the background, and raise the error that ended it, if one did."""
        if self._ended is not None:
            while not futures.wait([self._ended], timeout=POLL_SECONDS).done:
                self._watching.poll()  # This cell now holds the kernel, and clicks would wait.
            self._ended.result()
        return self

    def __enter__(self) -> "Run":
        if self.status != "new":
            raise Error(f"This run is {self.status}. Make a new tk.Run() to train again.")
        display.mode()  # A mistyped setting is an error, unlike a failure to draw.
        Run.unfinished = None
        self.status, self._clock = "running", Clock()
        self._controls.open(threading.get_ident())
        with self._clock.timing("setup"):
            self._watching = Watching(lambda: display.load_views().watch(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._recorder.settle(leave=0)
        except Exception as late:
            if error is None:  # Otherwise the error that ended the loop is the one to see.
                self._end(late)
                raise
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self._clock.stop()
        if isinstance(error, KeyboardInterrupt):
            self.status, Run.unfinished = "interrupted", self
        elif error is not None:
            self.status, Run.unfinished = "failed", self
            self._error = f"{type(error).__name__}: {error}"[:400]
        elif self.status != "stopped early":
            cut_short = self.stopping and self.step != self.settings.get("steps")
            self.status = "stopped" if cut_short else "finished"
        try:
            self._controls.close()
            self._watching.close(self)
        finally:
            self._interrupts.release()

    def batches(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        epochs: float | None = None,
    ) -> Iterator[Batch]:
        """Full, shuffled batches, already divided among the devices. Each one is a step.

        A second call goes on from where the first ended: its `epochs` are more epochs, while
        `steps` is always the run's total.
        """
        self._check_running("batches")
        data = as_data(data)
        with self._clock.timing("setup"):
            runtime = self._use(live_runtime())
        schedule = make_schedule(
            data, batch_size=batch_size, epochs=epochs, steps=steps, replicas=runtime.replicas
        )
        if steps is None and "steps" in self.settings:
            schedule = replace(schedule, total_steps=self.step + schedule.total_steps)
        elif schedule.total_steps <= self.step:
            warn(f"steps={steps} is the run's total, and {self.step} are done. No batch is left.")
        self.settings |= {"batch_size": schedule.batch_size, "steps": schedule.total_steps}
        return self._hand_out(hand_loop.batches(data, schedule, self.seed, self.step, runtime))

    def _hand_out(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        with closing(prefetch(batches)) as ahead:
            try:
                for batch in self._waiting_for(ahead):
                    self._open_step = step = self.step + 1
                    self._shapes.note(signature(batch), step)
                    # From here to `record`, the user's step may own the only copy of the state.
                    self._interrupts.hold()
                    with hand_loop.timing_compilation(self._clock):
                        yield batch
                    self.step = step
                    self._interrupts.release()
                    self._tick()
            finally:
                self._open_step = None

    def record(self, metrics: Mapping[str, Any], *, state: Any = None) -> None:
        """Note a step's scalar metrics, without waiting for the device.

        Outside `batches`, each call is a step, unless all its names start with "val_". If a loss
        is not finite, this or a later call raises. An interrupt during the step is raised here,
        when `state` is whole.
        """
        self._check_running("record")
        names = metrics if isinstance(metrics, Mapping) else ()
        validates = bool(names) and all(str(name).startswith("val_") for name in names)
        step = self._open_step or self.step + (not validates)
        self._recorder.add(step, metrics)
        self.step = step
        if state is not None:
            self.model = state
        self._interrupts.release()
        self._recorder.settle()
        self._tick()

    @releases_memory
    def evaluate(self, data: Any, *, batch_size: int | None = None) -> Evaluation:
        """Score this run's weights on every example, exactly once."""
        evaluator = self._fitted("evaluate").evaluator
        return self._controls.call(partial(evaluator.evaluate, data, batch_size))

    @releases_memory
    def predict(self, data: Any, *, batch_size: int | None = None) -> Any:
        """The model's raw outputs as NumPy arrays, one row an example, in order."""
        evaluator = self._fitted("predict").evaluator
        return self._controls.call(partial(evaluator.predict, data, batch_size))

    @releases_memory
    def profile(self, step: Callable[..., Any] | None = None, *args: Any) -> Profile:
        """Divide this run's time among compiling, waiting for input, the host and the device.

        It times a few more steps on a copy of the state, so the weights stay as they are. After
        a loop of your own, pass its step and arguments: `run.profile(step, state, batch)`.
        A model that the step changes in place must be among those, or in the recorded state.
        """
        return self._controls.call(partial(profile_run, self, step, args))

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the weights as they are now, and give the file's path.

        A Keras model becomes a `.keras` file, and anything else a `.safetensors` file. Without a
        path, it goes into a new folder under `runs`.
        """
        return self._controls.call(partial(self._save, path))

    def _save(self, path: str | os.PathLike[str] | None) -> Path:
        model = self.model
        if self._trainer is not None and self.status in _LIVE:
            model = self._trainer.current_model()
        elif self._trainer and LATEST_TRAINER.get(id(model)) not in (None, id(self._trainer)):
            raise Error("A later run has trained this run's model further. Save that run instead.")
        if model is None:
            raise Error("This run has no state to save. Pass state= to run.record.")
        step = self.best_step or self.step
        target = self._folder / f"step-{step}" if path is None else Path(path)
        written = write_model(model, target.expanduser(), named=path is not None)
        self._saved = step, str(written)
        return written

    @cached_property
    def _folder(self) -> Path:
        return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def progress(self) -> Progress:
        """The run at this moment, as its dashboard shows it."""
        return self._controls.call(partial(describe, self))

    def card(self) -> Card:
        return self.progress().card()

    def __repr__(self) -> str:
        return f"<Run {self.status} at step {self.step:,}>"

    def _check_running(self, method: str) -> None:
        if self.status not in _LIVE:
            raise Error(f"This run is {self.status}. Call {method} inside `with tk.Run() as run:`.")

    def _fitted(self, method: str) -> "Trainer":
        if self._trainer is not None:
            return self._trainer
        if self.precision is not None:
            raise Error(f"This run failed before it had weights to {method} with. Train again.")
        if method == "profile":
            raise Error("Pass your loop's step and its arguments: run.profile(step, state, batch)")
        raise Error(
            f"Only a run from tk.fit knows how to {method}. Call your own function over "
            "dataset.batches(size), or describe your model as a tk.Task and fit that."
        )

    def _waiting_for(self, items: Iterable[T]) -> Iterator[T]:
        iterator = iter(items)
        while not self.stopping:
            with self._clock.timing("input"):
                item = next(iterator, None)
            if item is None:
                return
            yield item

    def _add_steps(self, names: Sequence[str], table: np.ndarray) -> None:
        steps = range(self.step + 1, self.step + len(table) + 1)
        for name, values in zip(names, table.T.tolist(), strict=True):
            self._history.add(name, steps, values)
        self.step += len(table)

    def _use(self, runtime: Runtime) -> Runtime:
        self._runtime, self._usd_per_hour = runtime, usd_per_hour(runtime)
        return runtime

    def _scale_for(self, step: int) -> float:
        """The learning-rate scale for this step and those after it."""
        if (wanted := self._wanted_scale) != self._scale:
            self._scale = wanted
            self._history.add(RATE_SCALE, [step], [wanted])
        return wanted

    def _tick(self) -> None:
        """Between steps: draw, take in clicks, and halt if anyone has asked."""
        self._watching.tick(self)
        if not self._controls.wanted:
            return
        self._recorder.settle(leave=0)
        if self._trainer is not None:
            self._trainer.settle(self, 0)
        with self._clock.timing("halted"):
            while self._controls.wanted:
                self._controls.serve()
                if self._controls.wanted:
                    self.status = "paused"
                    time.sleep(0.02)
                    self._watching.tick(self)
        self.status = "running"
