"""NVIDIA GPUs, read through NVML and the driver's files. Neither makes a CUDA context."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from tpukit.display import Problem
from tpukit.runtime.host import Host, read_text, within

T = TypeVar("T")
_NVML_SECONDS = 0.6  # A driver that is not in persistence mode can take seconds to wake.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int | None = None
    capability: float | None = None


def find_gpus(host: Host) -> tuple[list[Gpu], list[Problem]]:
    """The GPUs that this process may use, and why any others are out of reach."""
    files = host.glob("/dev/nvidia[0-9]*")
    gpus: list[Gpu] = []
    if files or host.path("/dev/nvidiactl").exists() or host.path("/dev/dxg").exists():
        answer = _ask_nvml()
        gpus = [Gpu(_driver_model(host))] * len(files) if answer is None else answer
    if not gpus:
        return [], _unreachable(host)
    chosen = host.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus, []
    if visible := _visible(gpus, chosen):
        return visible, []
    message = f"CUDA_VISIBLE_DEVICES={chosen!r} hides this machine's {gpus[0].name}."
    fix = "To train on it, unset that variable and restart the kernel."
    return [], [Problem("gpu-hidden", "warning", message, fix)]


def _visible(gpus: list[T], chosen: str) -> list[T]:
    """NVML ignores CUDA_VISIBLE_DEVICES; CUDA reads it up to its first invalid entry."""

    def valid(entry: str) -> bool:
        return entry.startswith(("GPU-", "MIG-")) or (entry.isdigit() and int(entry) < len(gpus))

    entries = takewhile(valid, (entry.strip() for entry in chosen.split(",")))
    return [gpus[int(entry) if entry.isdigit() else 0] for entry in entries]


def _ask_nvml() -> list[Gpu] | None:
    def describe(ask: Callable[[str], Any]) -> Gpu:
        memory, version = ask("MemoryInfo"), ask("CudaComputeCapability")
        name = ask("Name") or "NVIDIA GPU"
        return Gpu(name, memory and memory.total, version and version[0] + version[1] / 10)

    return _for_each_gpu(describe)


def gpu_usage() -> list[tuple[int | None, int | None, float | None]]:
    """Bytes used, bytes in all and the share of time busy, for each visible GPU."""

    def read(ask: Callable[[str], Any]) -> tuple[int | None, int | None, float | None]:
        memory, rates = ask("MemoryInfo"), ask("UtilizationRates")
        return memory and memory.used, memory and memory.total, rates and rates.gpu / 100

    readings, chosen = _for_each_gpu(read) or [], os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return readings
    return [] if "-" in chosen else _visible(readings, chosen)  # A UUID does not say which it is.


def _for_each_gpu(read: Callable[[Callable[[str], Any]], T]) -> list[T] | None:
    """`read` gets a function that puts a question, such as "Name", to NVML about one GPU."""
    import pynvml

    def ask(handle: Any, question: str) -> Any:
        try:
            return getattr(pynvml, f"nvmlDeviceGet{question}")(handle)
        except pynvml.NVMLError:  # Any query may be unsupported, on a MIG part for one.
            return None

    def read_all() -> list[T]:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [read(partial(ask, handle)) for handle in handles]
        finally:
            pynvml.nvmlShutdown()

    try:
        return within(_NVML_SECONDS, read_all)
    except (pynvml.NVMLError, TimeoutError):
        return None


def _driver_model(host: Host) -> str:
    for information in host.glob("/proc/driver/nvidia/gpus/*/information"):
        if model := re.search(r"^Model:\s*(.+)$", read_text(information), re.MULTILINE):
            return model[1].strip()
    return "NVIDIA GPU"


def _unreachable(host: Host) -> list[Problem]:
    for device in host.glob("/sys/bus/pci/devices/*"):
        if read_text(device / "vendor") == "0x10de" and read_text(device / "class")[:4] == "0x03":
            message = "This machine has an NVIDIA GPU, but this process cannot reach its driver."
            fix = "Install the NVIDIA driver, or give the container or job the GPU (--gpus)."
            return [Problem("gpu-unreachable", "warning", message, fix)]
    return []
