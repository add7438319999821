"""`Run`: one training run, whether `fit` drives it or a loop of the user's own."""

import math
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from tpukit import display
from tpukit.data.adapt import as_data
from tpukit.data.batch import Batch, signature
from tpukit.data.prefetch import prefetch
from tpukit.display import Card, Displayable
from tpukit.errors import Error, check_count, warn
from tpukit.profiling.profile import Profile, divide_step
from tpukit.runtime import Runtime, live_runtime
from tpukit.training import hand_loop
from tpukit.training.evaluation import Evaluation
from tpukit.training.feed import ShapeWatch
from tpukit.training.history import History
from tpukit.training.interrupts import Interrupts
from tpukit.training.progress import Clock, Progress, Watcher
from tpukit.training.recorder import Recorder
from tpukit.training.schedule import make_schedule
from tpukit.training.tracebacks import releases_memory

if TYPE_CHECKING:
    from tpukit.training.trainer import Trainer

T = TypeVar("T")
_UPDATE_SECONDS = 0.4


class Run(Displayable):
    """A training run. `fit` returns one; a loop of your own opens one with `with`.

    Attributes:
        step: How many steps are done.
        status: "new", "running", "finished", "stopped early", "interrupted" or "failed".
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
        self.step = 0
        self.status = "new"
        self.model: Any = None
        self.best_step: int | None = None
        self.settings: dict[str, Any] = {"seed": self.seed}
        self._learning_rate_scale = 1.0
        self._runtime: Runtime | None = None
        self._trainer: Trainer | None = None
        self._history = History()
        self._recorder = Recorder(self._history)
        self._clock = Clock()
        self._shapes = ShapeWatch()
        self._interrupts = Interrupts()
        self._watcher: Watcher | None = None
        self._next_update = 0.0
        self._open_step: int | None = None
        """The step whose batch `batches` has handed out."""

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's `(step, value)` pairs. Validation metrics are named "val_..."."""
        self._recorder.settle(leave=0)
        return self._history.pairs()

    @property
    def precision(self) -> str | None:
        """What `fit` computed in."""
        return self.settings.get("precision")

    @property
    def learning_rate_scale(self) -> float:
        """What to multiply the learning rate by. In your own loop, pass it to your step."""
        return self._learning_rate_scale

    @learning_rate_scale.setter
    def learning_rate_scale(self, scale: float) -> None:
        if not isinstance(scale, numbers.Real) or not 0 <= scale < math.inf:
            raise Error(f"learning_rate_scale={scale!r} must be a number, 0 or more.")
        self._learning_rate_scale = float(scale)

    def __enter__(self) -> "Run":
        if self.status != "new":
            raise Error(f"This run is {self.status}. Make a new tk.Run() to train again.")
        Run.unfinished = None
        self.status, self._clock = "running", Clock()
        self._watcher = display.load_views().watch(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._recorder.settle(leave=0)
        except Exception:
            if kind is None:  # Otherwise the error that ended the loop is the one to see.
                kind = Error
                raise
        finally:
            self._clock.stop()
            if kind is not None:
                self.status = "interrupted" if issubclass(kind, KeyboardInterrupt) else "failed"
                Run.unfinished = self
            elif self.status == "running":
                self.status = "finished"
            self._show(final=True)
            self._watcher = None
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

        `steps` is the run's total, so a second call goes on from where the first ended.
        """
        self._check_running("batches")
        data = as_data(data)
        with self._clock.timing("setup"):
            runtime = self._runtime = live_runtime()
        schedule = make_schedule(
            data, batch_size=batch_size, epochs=epochs, steps=steps, replicas=runtime.replicas
        )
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

        Outside `batches`, each call is a step. If a loss is not finite, this or a later call
        raises. An interrupt during the step is raised here, when `state` is whole.
        """
        self._check_running("record")
        step = self._open_step or self.step + 1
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
        return self._fitted("evaluate").evaluator.evaluate(data, batch_size)

    @releases_memory
    def predict(self, data: Any, *, batch_size: int | None = None) -> Any:
        """The model's raw outputs as NumPy arrays, one row an example, in order."""
        return self._fitted("predict").evaluator.predict(data, batch_size)

    @releases_memory
    def profile(self, step: Callable[..., Any] | None = None, *args: Any) -> Profile:
        """Divide this run's time among compiling, waiting for input, the host and the device.

        It times a few more steps on a copy of the state, so the weights stay as they are. After
        a loop of your own, pass its step and arguments: `run.profile(step, state, batch)`.
        """
        if not self.step:
            raise Error("This run has not taken a step, so there is nothing to profile yet.")
        seconds = self._clock.training / self.step
        with self._clock.timing("profile"):
            if step is not None:
                device = hand_loop.device_seconds(step, args)
            else:
                device = self._fitted("profile").device_seconds()
        return Profile(
            device=(self._runtime or live_runtime()).device_name,
            steps=self.step,
            batch_size=self.settings.get("batch_size"),
            compile_seconds=self._clock.seconds["compile"],
            compilations=max(1, len(self._shapes.seen)),
            validation_seconds=self._clock.seconds["validation"],
            **divide_step(seconds, device, self._clock.seconds["input"] / self.step),
        )

    def progress(self) -> Progress:
        """The run at this moment, as its dashboard shows it."""
        total, batch_size = self.settings.get("steps"), self.settings.get("batch_size")
        training = self._clock.training
        pace = (training + self._clock.seconds["validation"]) / self.step if self.step else None
        return Progress(
            status=self.status,
            step=self.step,
            total_steps=total,
            elapsed_seconds=self._clock.elapsed,
            examples_per_second=(batch_size and self.step * batch_size / training) or None,
            seconds_left=pace * max(0, total - self.step) if pace and total else None,
            metrics=self._history.at(self.best_step or self.step),
            curves=self._history.curves(),
            device=self._runtime.device_name if self._runtime else None,
            precision=self.precision,
            best_step=self.best_step,
        )

    def card(self) -> Card:
        return self.progress().card()

    def __repr__(self) -> str:
        return f"<Run {self.status} at step {self.step:,}>"

    def _check_running(self, method: str) -> None:
        if self.status != "running":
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
        while True:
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

    def _tick(self) -> None:
        if self._watcher is not None and time.monotonic() >= self._next_update:
            self._show(final=False)
            self._next_update = time.monotonic() + _UPDATE_SECONDS

    def _show(self, *, final: bool) -> None:
        if (watcher := self._watcher) is None:
            return
        try:
            (watcher.close if final else watcher.update)(self.progress())
        except Exception as error:  # A picture is not worth a run.
            self._watcher = None
            warn(f"The dashboard failed, and the run goes on without it: {error!r}")
