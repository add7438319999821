"""Finding the accelerator (`detect`) and starting a framework on it (`connect`)."""

from tpukit.runtime.connection import connect, live_runtime
from tpukit.runtime.detection import detect
from tpukit.runtime.records import Environment, Runtime

__all__ = ["Environment", "Runtime", "connect", "detect", "live_runtime"]
