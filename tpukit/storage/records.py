"""The small JSON files of a run directory. Each carries the format's version and its checksum."""

import hashlib
import json
from typing import Any

from tpukit.errors import Error
from tpukit.storage.store import Store

VERSION = 1
Record = dict[str, Any]


def seal(content: Record) -> bytes:
    text = json.dumps(content, default=repr)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f'{{"version": {VERSION}, "sha256": "{digest}", "content":\n{text}\n}}\n'.encode()


def unseal(stored: bytes | None) -> Record | None:
    """None unless the bytes are those that `seal` gave."""
    try:
        content = json.loads(stored or b"")["content"]
    except (ValueError, KeyError, TypeError):
        return None
    return content if seal(content) == stored else None


MARK = "tpukit-run.json"
"""Says that a folder is a run's, and in which version of the format."""


def mark(store: Store) -> None:
    if store.read(MARK) != (content := seal({"format": "tpukit run"})):
        store.write(MARK, content)


def check_version(store: Store) -> None:
    try:
        version = json.loads(store.read(MARK) or b"")["version"]
    except (ValueError, KeyError, TypeError):
        return  # Absent or torn. Every other record has the version too.
    if isinstance(version, int) and version > VERSION:
        raise Error(
            f"The run in {store.location} has format version {version}, and this tpukit reads up "
            f"to version {VERSION}. Upgrade tpukit. Nothing was changed."
        )
