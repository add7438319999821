"""The Python that a panel shows is the Python that it runs, so the two cannot differ."""

from typing import Any

import tpukit


def call(function: str, *arguments: Any, **options: Any) -> str:
    """Source for a call. Values, users' text among them, are written as literals."""
    written = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in options.items())]
    return f"{function}({', '.join(written)})"


def run(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """The names that the source leaves behind, with those that it was given."""
    names = names | {"tk": tpukit}
    exec(compile(source, "<tpukit panel>", "exec"), names)
    return names
