"""Where tpukit keeps what it can fetch or compute again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder under `TPUKIT_CACHE`, else under the user's cache. It may not exist yet."""
    if chosen := os.environ.get("TPUKIT_CACHE"):
        return Path(chosen).expanduser().absolute() / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpukit" / name
