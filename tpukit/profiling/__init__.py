"""Where a step's time goes."""

import os
from collections.abc import Callable
from typing import Any

from tpukit.errors import Error
from tpukit.profiling.result import Profile

__all__ = ["Profile", "profile"]


def profile(source: Callable[..., Any] | str | os.PathLike[str], /, *args: Any) -> Profile:
    """Find where the time of a JAX, TensorFlow or PyTorch function goes, or read a trace.

    `profile(fn, *args)` calls `fn` several times on copies of its arguments, and then puts back
    the models and variables that it changed. If an argument is an iterator, the wait for its
    items counts as input. `profile(path)` reads an `.xplane.pb` file, or the latest in a folder.
    """
    if isinstance(source, str | os.PathLike):
        from tpukit.profiling.files import profile_file

        if args:
            raise Error(f"A trace takes no arguments. Call tk.profile({os.fspath(source)!r}).")
        return profile_file(source)
    if not callable(source):
        fix = (
            "Call its own method: run.profile()."
            if hasattr(source, "profile")
            else "Pass the function itself and then its arguments, as in tk.profile(step, state, "
            "batch), or the path of a trace."
        )
        raise Error(f"tk.profile got a {type(source).__name__}, which it cannot call. {fix}")
    from tpukit.profiling.calls import profile_call

    return profile_call(source, args)
