"""Which line of the user's own code an operation came from."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_FRAMEWORKS = {"jax", "jaxlib", "tensorflow", "flax", "keras", "optax"}


@cache
def _owner(file: str) -> str:
    """One of "user", "planning", "framework" and "library"."""
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return "planning" if path.parent.name == "planning" else "framework"
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            package = path.parts[path.parts.index(folder) + 1]
            return "framework" if package in _FRAMEWORKS else "library"
    if file == "<string>":  # The wrapper of a custom op, or the code of `python -c`.
        return "library"
    generated = file.startswith("<frozen") or "__autograph_generated" in file
    return "framework" if generated or path.is_relative_to(sysconfig.get_path("stdlib")) else "user"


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
    ipython = sys.modules.get("IPython")
    cells = getattr(
        getattr(ipython and ipython.get_ipython(), "compile", None), "_filename_map", {}
    )
    place = f"cell [{cells[file]}], line {line}" if file in cells else f"{file}:{line}"
    code = linecache.getline(file, line).strip()
    return f"{place}: {code:.160}" if code else place
