"""What estimates need to know of a chip, beyond its headline rates."""

import math
from dataclasses import dataclass

from tpukit.hardware.chips import GIB, Chip


@dataclass(frozen=True)
class Details:
    usable_bytes: int
    """Of one JAX device."""
    link_bytes_per_second: float
    """One way: a TPU's link to one neighbour, or all of a GPU's links within its host."""
    tile: int
    """The side of the matrices that its units multiply. A shorter side is padded."""
    hertz: float = math.nan
    """Of a TPU."""


def _tpu(usable_gib: float, link_gb: float, tile: int, gigahertz: float) -> Details:
    return Details(int(usable_gib * GIB), link_gb * 1e9, tile, gigahertz * 1e9)


# The memory is the limit that libtpu states. Each clock is the one at which the matrix units give
# the chip's peak rate. The v2's link is not published, and is taken to be as slow as any.
_TPUS = {
    "v2": _tpu(7.482, 45, 128, 0.70),
    "v3": _tpu(15.482, 100, 128, 0.94),
    "v4": _tpu(30.747, 45, 128, 1.05),
    "v5e": _tpu(15.748, 45, 128, 1.5),
    "v5p": _tpu(95.727, 90, 128, 1.75),
    "v6e": _tpu(31.242, 90, 256, 1.75),
    "7x": _tpu(94.738, 100, 256, 2.2),
}
_NVLINK_GB = {"V100": 150, "A100": 300, "A100 80GB": 300, "H100": 450, "H200": 450, "B200": 900}
_PCIE_GB = 12
_USABLE_SHARE_OF_GPU = 0.9  # The driver and CUDA's libraries take some.


def details_of(chip: Chip) -> Details:
    if chip.accelerator == "tpu":
        return _TPUS[chip.name]
    usable = int(_USABLE_SHARE_OF_GPU * chip.memory_bytes)
    return Details(usable, _NVLINK_GB.get(chip.name, _PCIE_GB) * 1e9, 32)
