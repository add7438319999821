"""Profiling from a trace that was recorded before, here or elsewhere."""

import os
from dataclasses import replace

from google.protobuf.message import DecodeError

from tpukit.data.files import (
    as_path,
    file_system,
    is_litter,
    is_url,
    not_found,
    patiently,
    read_bytes,
    shown,
)
from tpukit.errors import Error
from tpukit.profiling.analysis import analyse
from tpukit.profiling.result import Profile
from tpukit.profiling.xplane import read_trace

_WANTED = "Give the .xplane.pb file that JAX's or TensorFlow's profiler wrote, or its folder."
_MOST_BYTES = 2**31  # Protobuf reads no more.
_DAMAGE = (
    DecodeError,
    LookupError,
    ValueError,
    TypeError,
    ArithmeticError,
    RecursionError,
    MemoryError,
)


def profile_file(path: str | os.PathLike[str]) -> Profile:
    place, notes = _choose(as_path(path))
    serialized = read_bytes(place, _MOST_BYTES, "for a trace. Capture fewer steps.")
    place = shown(place)
    try:
        _check_kind(place, serialized)
        found = analyse(read_trace(serialized), serialized)
    except _DAMAGE as error:
        raise Error(
            f"{place} is damaged, cut short or not a trace. Copy it again, in binary mode, or "
            f"record it again. {_WANTED}"
        ) from error
    return replace(found, notes=(*notes, *found.notes))


def _choose(path: str) -> tuple[str, list[str]]:
    """Of a folder, the first host of the latest capture, which is named by its time."""
    system, inner = file_system(path)
    if not is_url(path) and not system.exists(inner):
        raise not_found(path)
    if path.startswith("http") or not patiently(lambda: system.isdir(inner), path):
        return path, []
    files = sorted(
        system.unstrip_protocol(file) if is_url(path) else file
        for file in patiently(lambda: system.find(inner), path)
        if file.endswith((".xplane.pb", ".xplane.pb.gz")) and not is_litter(file.split("/")[-1])
    )
    if not files:
        raise Error(f"There is no trace in {shown(path)}. {_WANTED}")
    latest = max(file.rpartition("/")[0] for file in files)
    chosen = next(file for file in files if file.rpartition("/")[0] == latest)
    note = f"The folder has {len(files)} traces. This is {chosen}; name another to read it."
    return chosen, [note] if len(files) > 1 else []


def _check_kind(place: str, serialized: bytes) -> None:
    if not serialized:
        raise Error(f"{place} is empty: its capture was never stopped, or its copy failed.")
    if serialized.startswith(b"version https://git-lfs"):
        raise Error(f"{place} is only a Git LFS pointer to a trace. Run: git lfs pull")
    if serialized.startswith((b"{", b"[")):
        raise Error(f"{place} is JSON, which has only a timeline. {_WANTED}")
    if serialized.startswith(b"PK\x03\x04"):
        raise Error(f"{place} is a zip archive. Unpack it first. {_WANTED}")
