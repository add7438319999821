"""Naming and quoting the source lines of code that is live in this process."""

import ast
import linecache
import re
import sys

from tpukit.profiling.sources import Frame


class Lines:
    def __init__(self) -> None:
        self.changed: set[str] = set()
        """Files that are not as they were when the step was compiled."""
        self._ends: dict[str, set[tuple[int, int]] | None] = {}

    def locate(self, frame: Frame) -> tuple[str, str | None]:
        file = frame.file
        if cell_file := re.search(r"ipykernel_\d+([/\\]\d+\.py)$", file):
            # A program from the disk's cache names the cell as an earlier kernel did.
            alike = (name for name in list(linecache.cache) if name.endswith(cell_file[1]))
            file = next(alike, file)
        name = "cell" if cell_file or "ipython-input-" in file else file
        if (number := cell_number(file)) is not None:
            name = f"In[{number}]"
        code = linecache.getline(file, frame.line).strip() or None
        if not self._is_current(file, frame) or (cell_file and code is None):
            self.changed.add(name)
            code = None
        return f"{name}:{frame.line}", code

    def _is_current(self, file: str, frame: Frame) -> bool:
        """Whether an expression still ends where the op's did. JAX's cache ignores moved lines."""
        if file not in self._ends:
            try:
                nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
                self._ends[file] = {
                    (node.end_lineno or 0, node.end_col_offset or 0)
                    for node in nodes
                    if isinstance(node, ast.expr | ast.stmt)
                }
            except (SyntaxError, ValueError):  # A cell with a magic, for one.
                self._ends[file] = None
        ends = self._ends[file]
        return not ends or not all(frame.end) or frame.end in ends


def cell_number(file: str) -> int | None:
    """Of the notebook's cell that was compiled under this name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(getattr(shell, "compile", None), "_filename_map", {}).get(file)
