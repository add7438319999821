"""TPU chips on the PCI bus, and whoever is using them. Nothing here opens a chip."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from tpukit.display import Problem
from tpukit.runtime.host import Host, read_text

LOCK_FILE = "/tmp/libtpu_lockfile"
_GOOGLE = "0x1ae0"  # Google's virtual disks and network cards share it, so the device id decides.
_BY_DEVICE = {
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x0083": "8i",
    "0x007c": "8t",
    "0x0056": "unnamed",
}
_BY_SUBSYSTEM = {"0x004e": "v2", "0x004f": "v3"}  # Both are device 0x0027.


@dataclass(frozen=True)
class TpuChip:
    name: str
    device_file: str | None


def find_tpus(host: Host) -> list[TpuChip]:
    """The chips that this process may use."""
    chips: list[TpuChip] = []
    for function in host.glob("/sys/bus/pci/devices/*.0"):  # One chip may have several functions.
        if read_text(function / "vendor") != _GOOGLE:
            continue
        device = read_text(function / "device")
        if device == "0x0027":
            name = _BY_SUBSYSTEM.get(read_text(function / "subsystem_device"))
        else:
            name = _BY_DEVICE.get(device)
        if name in ("v2", "v3", "v4"):
            chips.append(TpuChip(name, f"/dev/accel{len(chips)}"))
        elif name:
            group = (function / "iommu_group").resolve().name
            chips.append(TpuChip(name, f"/dev/vfio/{group}" if group.isdigit() else None))
    if visible := host.variable("TPU_VISIBLE_CHIPS").replace(" ", ""):
        return [chip for index, chip in enumerate(chips) if str(index) in visible.split(",")]
    return chips


def tpu_problems(host: Host, chips: list[TpuChip]) -> list[Problem]:
    problems = _occupation(host, chips)
    hugepages = read_text(host.path("/sys/kernel/mm/transparent_hugepage/enabled"))
    if hugepages and "[always]" not in hugepages and chips[0].name not in ("v2", "v3", "v4"):
        message = "Transparent hugepages are off, which slows this TPU's start and shutdown."
        fix = "Run: echo always | sudo tee /sys/kernel/mm/transparent_hugepage/enabled"
        problems.append(Problem("hugepages", "note", message, fix))
    return problems


def _occupation(host: Host, chips: list[TpuChip]) -> list[Problem]:
    """Tell apart the three states for which libtpu has one message, "already in use"."""
    # The lock file is never opened: closing it would drop a lock that this process holds.
    try:
        lock = host.path(LOCK_FILE).stat()
    except OSError:
        lock = None
    if host.flag("ALLOW_MULTIPLE_LIBTPU_LOAD") or host.variable("TPU_VISIBLE_CHIPS"):
        lock = None
    holders = _holders_of({chip.device_file for chip in chips if chip.device_file}, host)
    holders |= _lockers(host, lock) if lock else set()
    if others := sorted(holders - {os.getpid()}):
        named = " and ".join(_describe_process(host, pid) for pid in others)
        fix = (
            "If it is another notebook, shut down its kernel. Otherwise wait for it, or end it "
            f"yourself with: kill {' '.join(map(str, others))}"
        )
        return [Problem("tpu-busy", "error", f"The TPU is held by {named}.", fix)]
    if lock is None or holders:
        return []
    if host.user_id not in (0, lock.st_uid) and not lock.st_mode & stat.S_IWOTH:
        message = (
            f"{LOCK_FILE} was left by another user (id {lock.st_uid}). No process holds it, but "
            "libtpu cannot write to it and would report the TPU as in use."
        )
        return [Problem("tpu-foreign-lock", "error", message, f"Run: sudo rm {LOCK_FILE}")]
    message = f"{LOCK_FILE} is left over from a process that has ended. The TPU is free."
    return [Problem("tpu-leftover-lock", "note", message, "Nothing needs doing.")]


def _holders_of(device_files: set[str], host: Host) -> set[int]:
    holders = set()
    for process in host.glob("/proc/[0-9]*"):
        try:
            if any(_target(link) in device_files for link in (process / "fd").iterdir()):
                holders.add(int(process.name))
        except OSError:  # It has ended, or is another user's; the lock table still shows those.
            continue
    return holders


def _target(link: Path) -> str | None:
    try:
        return str(link.readlink())
    except OSError:
        return None


def _lockers(host: Host, lock: os.stat_result) -> set[int]:
    """Who has locked the file, from lines like `1: POSIX ADVISORY WRITE 41 fe:00:1234 0 EOF`."""
    identity = f"{os.major(lock.st_dev):02x}:{os.minor(lock.st_dev):02x}:{lock.st_ino}"
    rows = (line.split() for line in read_text(host.path("/proc/locks")).splitlines())
    return {int(row[4]) for row in rows if row[5:6] == [identity] and row[4].isdigit()}


def _describe_process(host: Host, pid: int) -> str:
    # Only the start of the command: later arguments may hold tokens, and cards get shared.
    words = read_text(host.path(f"/proc/{pid}/cmdline")).split("\0")[:3]
    shown: list[str] = []
    for word in words:
        if word.startswith("--") or "=" in word:
            break
        shown.append(word)
    command = " ".join(shown).strip()
    return f"process {pid} ({command})" if command else f"process {pid}"
