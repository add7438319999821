"""Where a step's time goes."""

from tpukit.profiling.profile import Profile

__all__ = ["Profile"]
