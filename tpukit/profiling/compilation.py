"""Time that JAX spends compiling the steps of a hand-written loop."""

import threading
import time
from functools import cache
from typing import Any

_state = threading.local()


def compile_seconds() -> float:
    """All that this thread has spent on tracing, lowering and compiling since the first call."""
    _listen()
    return float(getattr(_state, "seconds", 0.0))


@cache
def _listen() -> None:
    import jax.monitoring

    jax.monitoring.register_event_duration_secs_listener(_on_event)


def _on_event(event: str, duration_secs: float, **_: Any) -> None:
    if not event.startswith("/jax/core/compile/"):
        return
    # Traces nest, and an outer one is reported after those inside it: count the time once.
    now = time.perf_counter()
    spans: list[tuple[float, float]] = vars(_state).setdefault("spans", [])
    total = getattr(_state, "seconds", 0.0) + duration_secs
    while spans and spans[-1][0] > now - duration_secs:
        total -= spans.pop()[1]
    spans.append((now, duration_secs))
    del spans[:-10_000]
    _state.seconds = total
