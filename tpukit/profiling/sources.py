"""From an op's scopes and call stack to the layer and the line that a user would look at."""

import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_OWN = Path(__file__).parents[1].as_posix()
_STANDARD = re.escape(Path(sysconfig.get_path("stdlib")).as_posix())
# A trace may come from another machine, whose standard library is elsewhere.
_LIBRARY = re.compile(
    rf"/(site|dist)-packages/|^{_STANDARD}/|/lib(64)?/python3[.\d]*t?/|^<(frozen|embedded)"
)
_PRIMITIVES = re.compile(
    r"/tensorflow/python/|/keras/src/(backend|ops|utils)/|/torch/(nn/functional|_)"
)
_WRAPPERS = re.compile(r"/(transforms|jax|tensorflow|IPython|ipykernel)/")
_PLUMBING = re.compile(
    r"while(_\d+)?|body|cond|closed_call|checkpoint|remat\w*|rematted_computation|shard_map|"
    r"branch_\d+_fun|custom_[jv][vj]p_call\w*|.*->.*|_\d+|\w*PartitionedCall(_\d+)?|"
    r"gradient_tape|gradients|replica_\d+|_?[A-Z]\w*\.[a-z_][\w.<>]*|"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""
    end: tuple[int, int] = (0, 0)
    """The line and column at which its expression ends, if known."""


def source_of(stack: Sequence[Frame]) -> Frame | None:
    """The innermost line of the model's own code, or else of a library. Stacks run outward."""
    inside: list[Frame] = []
    for frame in stack:
        file = frame.file.replace("\\", "/")
        if file.startswith(f"{_OWN}/models/") or not is_library(file):
            return frame
        inside.append(frame)
        if is_own(file):
            break  # Further out is only the line that called tpukit.
    callers = [
        frame for frame in inside if not is_own(frame.file) and not _PRIMITIVES.search(frame.file)
    ] or inside
    return callers[0] if callers else None


def is_library(file: str) -> bool:
    return is_own(file) or bool(_LIBRARY.search(file))


def is_own(file: str) -> bool:
    return file.startswith(f"{_OWN}/")


def layer_of(path: str, stack: Sequence[Frame] = ()) -> str | None:
    """The named scopes around an op. NNX names none, so then the classes that were called."""
    bare = re.sub(r"\w*\(|\)", "", re.sub(r"\bp?jit\([^()]*\)", "", _first(path)))
    if scopes := [scope for scope in bare.split("/")[:-1] if not _PLUMBING.fullmatch(scope)]:
        return "/".join(scopes)
    classes = []
    for file, _, function, _ in stack:
        if is_own(file) and not file.startswith(f"{_OWN}/models/"):
            break
        if "/optax/" in file:
            return "loss" if "/losses/" in file else "optimizer"
        if function.endswith(".__call__") and not _WRAPPERS.search(file):
            classes.append(function.split(".")[-2])
    named = [name for name in classes if name not in ("Sequential", "RngStream", "Rngs")]
    return "/".join(reversed(named)) or None


def _first(path: str) -> str:
    """An op that the compiler merged from several has all of their names."""
    return re.split("[;:]", path)[0]


def describe(path: str) -> str:
    """What the framework called the operation, as in "dot_general, backward"."""
    path = _first(path)
    backward = re.search(r"transpose\(|gradient_tape/|gradients/", path)
    return path.rpartition("/")[2] + (", backward" if backward else "")
