"""Which line of the user's own code an operation came from."""

import linecache
import re
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tpukit.profiling.lines import cell_number
from tpukit.profiling.sources import is_library, is_own

_FRAMEWORKS = {"jax", "jaxlib", "tensorflow", "flax", "keras", "optax"}


@cache
def _owner(file: str) -> str:
    """One of "user", "planning", "framework" and "library"."""
    file = file.replace("\\", "/")
    if is_own(file):
        return "planning" if Path(file).parent.name == "planning" else "framework"
    if package := re.search(r"/(?:site|dist)-packages/([^/]+)", file):
        return "framework" if package[1] in _FRAMEWORKS else "library"
    if file == "<string>":  # The wrapper of a custom op, or the code of `python -c`.
        return "library"
    return "framework" if is_library(file) or "__autograph_generated" in file else "user"


def is_framework(file: str) -> bool:
    return _owner(file) == "framework"


def source_of(frames: Iterable[tuple[str, int]]) -> str | None:
    """From a stack, innermost first: the user's line, or else that of a model's library."""
    library = None
    for file, line in frames:
        if (owner := _owner(file)) == "planning":  # What lies beyond merely called preflight.
            break
        if owner == "user":
            return _describe(file, line)
        if owner == "library":
            library = library or _describe(file, line)
    return library


def source_of_error(error: BaseException) -> str | None:
    frames = list(traceback.walk_tb(error.__traceback__))
    return source_of((frame.f_code.co_filename, line) for frame, line in reversed(frames))


def _describe(file: str, line: int) -> str:
    cell = cell_number(file)
    place = f"{file}:{line}" if cell is None else f"cell [{cell}], line {line}"
    code = linecache.getline(file, line).strip()
    return f"{place}: {code:.160}" if code else place
