"""Sets of moments, as sorted intervals that do not overlap."""

from collections.abc import Iterable, Sequence
from typing import Any

from tpukit.profiling.trace import Interval


def union(spans: Iterable[Sequence[Any]]) -> list[Interval]:
    """Of anything that begins with its start and its end."""
    merged: list[Interval] = []
    for start, end in sorted((span[0], span[1]) for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def covered(spans: Iterable[Sequence[Any]], window: Sequence[Any]) -> float:
    """For how much of the window any of the spans is under way."""
    low, high = window[0], window[1]
    inside = (span for span in spans if span[1] > low and span[0] < high)
    return sum(min(end, high) - max(start, low) for start, end in union(inside))
