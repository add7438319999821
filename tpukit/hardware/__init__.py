"""Facts about chips. Standard library only."""

from tpukit.hardware.chips import CHIPS, Chip, find_chip, precision_for

__all__ = ["CHIPS", "Chip", "find_chip", "precision_for"]
