"""Keeping device memory out of tracebacks, which a notebook holds on to."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from tpukit.errors import Error

P = ParamSpec("P")
T = TypeVar("T")


def releases_memory(function: Callable[P, T]) -> Callable[P, T]:
    """On an exception, empty its frames. They still print; a debugger finds no variables."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if os.environ.get("TPUKIT_DEBUG"):
                raise
            args, kwargs = (), {}  # type: ignore[assignment]
            _clear_frames(error, set())
            if isinstance(error, Error | KeyboardInterrupt):
                error.__traceback__ = None  # Our frames add nothing to these, and bury the message.
            raise

    return wrapper


def _clear_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entry = error.__traceback__
    while entry is not None:
        # Callers too: JAX and Keras hide their own frames from the traceback, but not from here.
        frame = entry.tb_frame
        with suppress(RuntimeError):  # This frame is still running, and so are its callers.
            while frame is not None and id(frame) not in seen:
                seen.add(id(frame))
                frame.clear()
                frame.f_locals  # noqa: B018  Before Python 3.13, this drops a cached copy.
                frame = frame.f_back  # type: ignore[assignment]
        entry = entry.tb_next
    _clear_frames(error.__cause__, seen)
    _clear_frames(error.__context__, seen)
