"""Datasets: built-in ones, arrays, files, shards, and whatever can be indexed or iterated.

A reader is imported at its first use, with the libraries that it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tpukit.data.dataset import Dataset
from tpukit.data.loading import load
from tpukit.data.memory import arrays
from tpukit.data.source import Report

if TYPE_CHECKING:
    from tpukit.data.pictures.source import images
    from tpukit.data.tables.source import table

__all__ = ["Dataset", "Report", "arrays", "images", "load", "table"]

_HOMES = {
    "images": "pictures.source",
    "table": "tables.source",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"tpukit.data.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tpukit.data' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
