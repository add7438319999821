"""Datasets: built-in ones, arrays, and whatever else can be indexed or iterated."""

from tpukit.data.dataset import Dataset
from tpukit.data.loading import load
from tpukit.data.memory import arrays

__all__ = ["Dataset", "arrays", "load"]
