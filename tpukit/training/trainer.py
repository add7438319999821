"""The loop behind `fit`. It hands blocks of steps to an engine, and reads results a little late."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from tpukit.data.adapt import Data
from tpukit.data.prefetch import prefetch
from tpukit.errors import Error
from tpukit.tasks.engine import Engine, Outcome, is_loss
from tpukit.training.blocks import Block, Blocks
from tpukit.training.evaluation import Evaluator
from tpukit.training.schedule import Schedule
from tpukit.training.stopping import Contest

if TYPE_CHECKING:
    from tpukit.training.run import Run

_BLOCKS_IN_FLIGHT = 2  # The device always has its next block, so reading results never idles it.


class Trainer:
    def __init__(
        self, engine: Engine, evaluator: Evaluator, data: Data, schedule: Schedule, seed: int
    ) -> None:
        self.engine, self.evaluator, self.schedule = engine, evaluator, schedule
        self.blocks = Blocks(engine, data, schedule, seed, evaluator.check)
        self._pending: deque[tuple[Block, Outcome, float]] = deque()
        self._best: tuple[int, Any] | None = None
        self._training = False

    def train(self, run: "Run", validation: Data | None, contest: Contest | None) -> None:
        """Train to the end. On every way out, the model has the last weights, or the best."""
        try:
            self._training = True
            with run._clock.timing("setup"):
                self.blocks.keep()
            with closing(prefetch(self.blocks.after(run.step, validation is not None))) as blocks:
                for block in run._waiting_for(blocks):
                    self._start(run, block)
                    due = block.last_step == self.schedule.next_validation(block.before)
                    if due and validation is not None and self._validate(run, validation, contest):
                        run.status = "stopped early"
                        break
            self.settle(run, 0)
            with run._clock.timing("setup"), run._interrupts:
                self._restore_best(run)
                self.engine.finalize()
        except BaseException as error:
            self._salvage(run, error)
            raise
        else:
            with run._clock.timing("setup"), run._interrupts:
                run.model = self.engine.export()
        finally:
            self._best, self._training = None, False
            self._pending.clear()
            self.engine.keep(None)

    def _restore_best(self, run: "Run") -> None:
        if self._best is not None:
            run.best_step, snapshot = self._best
            self.engine.restore(snapshot)

    def _salvage(self, run: "Run", error: BaseException) -> None:
        with run._interrupts:
            try:
                try:
                    self.settle(run, 0)
                except Error as earlier:
                    error.add_note(f"Before this: {earlier}")
                except Exception:
                    if self._best is None:  # Otherwise the best weights are safe on the host.
                        raise
                self._restore_best(run)
                if run.best_step is not None:
                    error.add_note(f"Early stopping then restored step {run.best_step}, the best.")
                run.model = self.engine.export()
            except Exception:
                run._trainer = None
                kept = "" if run.model is None else " The model has those that it started with."
                error.add_note(f"The weights in training were lost with the device's state.{kept}")

    def _start(self, run: "Run", block: Block) -> None:
        if block.signature not in run._shapes.seen:
            self.settle(run, 0)  # Or their time would count as compiling.
        run._shapes.note(block.signature, block.before + 1)
        with run._clock.timing("compile"):
            self.engine.compile(block.staged)
        scale = run._scale_for(block.before + 1)
        with run._interrupts:
            outcome = self.engine.train(block.staged, block.before, range(block.count), scale)
            self._pending.append((block, outcome, scale))
            self.settle(run, _BLOCKS_IN_FLIGHT)
        run._tick()

    def settle(self, run: "Run", leave: int) -> None:
        """Wait for all blocks but the last few, and record them."""
        while len(self._pending) > leave:
            block, outcome, scale = self._pending[0]
            sound = bool(np.asarray(outcome.sound))  # The only wait for the device.
            with run._interrupts:
                self._pending.popleft()
                if sound:
                    run._add_steps(outcome.names, np.asarray(outcome.table)[: block.count])
                else:
                    self._pending.clear()
                    raise self._find_bad_step(run, block, scale)

    def _find_bad_step(self, run: "Run", block: Block, scale: float) -> Error:
        """The engine undid the whole block. Take its steps again singly, up to the bad one."""
        self.engine.rearm()
        for index in range(block.count):
            outcome = self.engine.train(block.staged, block.before, range(index, index + 1), scale)
            row = np.asarray(outcome.table)[index : index + 1]
            if not np.asarray(outcome.sound):
                break
            run._add_steps(outcome.names, row)
        self.engine.rearm()
        values = zip(outcome.names, row.flat, strict=True)
        bad = [(name, value) for name, value in values if is_loss(name) and not np.isfinite(value)]
        what = f"The {bad[0][0]} became {_spell(bad[0][1])}" if bad else "The update became NaN"
        return Error(
            f"{what} at step {block.before + index + 1}, so training stopped. The model keeps its "
            f"weights from step {run.step}. {self._likely_cause(block.before + index)}"
        )

    def _likely_cause(self, before: int) -> str:
        if found := self.blocks.find_non_finite(before):
            return f"{found} Fill in or remove such values."
        half = ', try precision="float32",' if self.engine.task.precision == "float16" else ""
        return (
            f"Lower the learning rate{half} or scale the inputs; in a loss of your own, look for "
            "log(0), division by 0 and labels that no output stands for."
        )

    def _validate(self, run: "Run", validation: Data, contest: Contest | None) -> bool:
        """Whether to stop."""
        self.settle(run, 0)
        with run._clock.timing("validation"):
            metrics = self.evaluator.validate(validation)
            for name, value in metrics.items():
                run._history.add(f"val_{name}", [run.step], [value])
            if contest is not None and contest.enter(run.step, metrics):
                self._best = run.step, self.engine.snapshot()
        run._tick()
        return contest is not None and contest.over and run.step < self.schedule.total_steps

    @contextmanager
    def with_data(self) -> Iterator[None]:
        """A context in which blocks can be staged, also after training has let go of the data."""
        try:
            if not self._training:
                self.blocks.keep()
            yield
        finally:
            if not self._training:
                self.engine.keep(None)

    def current_model(self) -> Any:
        """The model with a copy of the weights in training, which later steps will not donate."""
        with self.engine.scratch():
            return self.engine.export()


def _spell(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinite"
