"""Local files that processes share: where the cache is, and how to write one safely."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder under `TPUKIT_CACHE`, else under the user's cache. It may not exist yet."""
    if chosen := os.environ.get("TPUKIT_CACHE"):
        return Path(chosen).expanduser().absolute() / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpukit" / name


def write_whole(path: Path, content: str | bytes) -> None:
    """So that another process reads the old file or the new one, and never a part."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)
