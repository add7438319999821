"""A custom reduction, a peak search and a convolution, for whichever device runs them."""

from tpukit.kernels.convolution import convolve
from tpukit.kernels.peaks import Peaks, find_peaks
from tpukit.kernels.reduction import reduce

__all__ = ["Peaks", "convolve", "find_peaks", "reduce"]
