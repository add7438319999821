"""Writing a checkpoint: each host its own part, and then the first host the manifest."""

import hashlib
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpukit.storage.checkpoints import HISTORY, MANIFEST, Checkpoint, fingerprint
from tpukit.storage.orbax_files import write_arrays
from tpukit.storage.records import Record, seal, unseal
from tpukit.storage.snapshots import Snapshot
from tpukit.storage.store import cannot


def write_part(
    checkpoint: Checkpoint, host: int, groups: Mapping[str, Snapshot], position: Any
) -> Record:
    """Store the pieces that this host owns, and describe them for the manifest."""
    store, name = checkpoint.store, f"{checkpoint.name}/part-{host}"
    arrays: dict[str, Any] = {}
    pieces: dict[str, list[Record]] = {group: [] for group in groups}
    for group, snapshot in groups.items():
        for array, held in snapshot.items():
            for corner in held.owned:
                piece = held.pieces[corner]
                key = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{group}.{array}")
                key += "" if piece.shape == held.shape else f"@{'_'.join(map(str, corner))}"
                key += f"+{len(arrays)}" if key in arrays else ""
                arrays[key] = piece
                entry = {"array": array, "key": key, "corner": corner, "shape": piece.shape}
                pieces[group].append(entry)

    files = {}
    # Orbax locks and renames its files, so for any other store it writes them here first.
    with tempfile.TemporaryDirectory(prefix="tpukit-") as scratch:
        folder = Path(store.path(name)) if store.plain else Path(scratch) / "part"
        try:
            if arrays:
                write_arrays(folder, arrays)
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                files[path.relative_to(folder).as_posix()] = fingerprint(path)
        except (OSError, ValueError) as error:  # TensorStore's are ValueErrors.
            raise cannot("write", str(folder), error) from error
        for file in () if store.plain else files:
            store.upload(folder / file, f"{name}/{file}")
    part = {"files": files, "pieces": pieces, "position": position}
    if host:
        store.write(f"{name}.json", seal(part))
    return part


def other_parts(checkpoint: Checkpoint, hosts: int, check: Callable[[], None]) -> list[Record]:
    """Wait for each other host's description. `check` raises when it is time to give up."""
    parts = []
    for host in range(1, hosts):
        pause = 0.02
        while not (part := unseal(checkpoint.store.read(f"{checkpoint.name}/part-{host}.json"))):
            check()
            time.sleep(pause := min(1.0, pause * 1.3))
        parts.append(part)
    return parts


def commit(
    checkpoint: Checkpoint,
    parts: list[Record],
    groups: Mapping[str, Snapshot],
    history: bytes,
    facts: Record,
) -> None:
    store = checkpoint.store
    store.write(f"{checkpoint.name}/{HISTORY}", history)
    arrays = {
        group: {
            name: {"shape": held.shape, "dtype": held.dtype.name, "placement": held.placement}
            for name, held in snapshot.items()
        }
        for group, snapshot in groups.items()
    }
    manifest = {
        "step": checkpoint.step,
        "run": facts,
        "history": {"sha256": hashlib.sha256(history).hexdigest(), "bytes": len(history)},
        "arrays": arrays,
        "parts": parts,
    }
    store.write(f"{checkpoint.name}/{MANIFEST}", seal(manifest))
