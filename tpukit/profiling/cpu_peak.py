"""A CPU states no peak rates, so they are estimated."""

import timeit
from functools import cache

import numpy as np
import psutil

from tpukit.hardware.cores import usable_cores
from tpukit.profiling.records import Roofline
from tpukit.profiling.result import Profile


def cpu_roofline(found: Profile) -> Roofline:
    """NumPy's rates, or those of the profile's own products where they are higher."""
    flops, bandwidth = (rate / found.device_count for rate in _rates())
    products = (op for op in found.ops if op.kind == "matrix" and op.share > 0.05 and op.seconds)
    flops = max([flops, *((op.flops or 0) / op.seconds for op in products)])
    return Roofline(flops, bandwidth, estimated=True)


@cache
def _rates() -> tuple[float, float]:
    # Short, and too small for NumPy to use threads: the best try then had a core to itself.
    squares, long = np.ones((32, 64, 64), np.float32), np.ones(2**22, np.float32)
    products, copy = squares.copy(), long.copy()
    product = min(timeit.repeat(lambda: np.matmul(squares, squares, products), number=1, repeat=30))
    copying = min(timeit.repeat(lambda: np.copyto(copy, long), number=1, repeat=5))
    cores = min(psutil.cpu_count(logical=False) or 1, usable_cores())
    return cores * 2 * 64 * squares.size / product, 2 * long.nbytes / copying
