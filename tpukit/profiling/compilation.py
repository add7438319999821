"""Noticing that a step was compiled, and for how long, in a loop that tpukit does not drive."""

import sys
import threading
import time
from collections import Counter
from functools import cache
from typing import Any

_state = threading.local()


class CompileWatch:
    """Follows the compiling that this thread does, from one step to the next."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()
        self.skip()

    @property
    def compilations(self) -> int:
        """In how many steps the most often compiled function was compiled."""
        return max(self._steps.values(), default=0)

    def skip(self) -> None:
        """Leave out what has happened since the last note."""
        self._jax, self._tensorflow = compile_seconds(), _tensorflow_tracing()
        self._lowered = _lowered().copy()
        self._noted = time.perf_counter()

    def note(self) -> float:
        """Call after each step. Gives the seconds of compiling since the last call."""
        now, seconds = time.perf_counter(), compile_seconds() - self._jax
        if _tensorflow_tracing() != self._tensorflow:
            # Optimising and compiling follow tracing within the call, and nothing times them.
            seconds = now - self._noted
            self._steps["tf.function"] += 1
        if seconds:
            self._steps.update((_lowered() - self._lowered).keys())
            self.skip()
        self._noted = now
        return seconds


def compile_seconds() -> float:
    """All that JAX has spent in this thread on tracing and compiling, since the first call."""
    if "jax" in sys.modules:  # Importing it would hide from `connect` that PyTorch is alone.
        _listen()
    return float(getattr(_state, "seconds", 0.0))


def _lowered() -> Counter[str]:
    return vars(_state).setdefault("lowered", Counter())


def _tensorflow_tracing() -> int:
    module = sys.modules.get("tensorflow.python.eager.polymorphic_function.tracing_compilation")
    counter = getattr(module, "_graph_building_time_counter", None)
    return 0 if counter is None else counter.get_cell().value()


@cache
def _listen() -> None:
    import jax.monitoring

    jax.monitoring.register_event_duration_secs_listener(_on_event)


def _on_event(event: str, duration_secs: float, **details: Any) -> None:
    if not event.startswith("/jax/core/compile/"):
        return
    if event.endswith("jaxpr_to_mlir_module_duration"):  # Also when the disk's cache has it.
        _lowered()[str(details.get("fun_name"))] += 1
    # Traces nest, and an outer one is reported after those inside it: count the time once.
    now = time.perf_counter()
    spans: list[tuple[float, float]] = vars(_state).setdefault("spans", [])
    total = getattr(_state, "seconds", 0.0) + duration_secs
    while spans and spans[-1][0] > now - duration_secs:
        total -= spans.pop()[1]
    spans.append((now, duration_secs))
    del spans[:-10_000]
    _state.seconds = total
