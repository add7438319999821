"""Threads for work that lets go of Python's lock: reading files and decoding images."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One a process, since threads do not survive a fork. There are enough to wait on a mount."""
    return ThreadPoolExecutor(min(32, max(8, os.cpu_count() or 1)), "tpukit-read")


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The function of each item, in order. The error raised is that of the earliest item."""
    if len(items) < 2:
        return [function(item) for item in items]
    return list(_pool(os.getpid()).map(function, items))
