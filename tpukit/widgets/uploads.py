"""Files from the browser, kept where the code that the panels show can find them."""

import re
from pathlib import Path
from typing import Any

from tpukit.display import format_bytes
from tpukit.errors import Error

FOLDER = Path("tpukit-uploads")
LARGEST_BYTES = 200 * 2**20


def uploaded(value: Any) -> tuple[str, bytes] | None:
    """The name and content in a FileUpload's value: a dict in ipywidgets 7, a tuple in 8."""
    if not value:
        return None
    if isinstance(value, dict):
        name, file = list(value.items())[-1]
        return name, bytes(file["content"])
    return value[-1]["name"], bytes(value[-1]["content"])


def store(name: str, content: bytes) -> Path:
    """Never outside the folder, and never over another file. A zip is read, not unpacked."""
    if len(content) > LARGEST_BYTES:
        raise Error(
            f"{name} is {format_bytes(len(content))}, and an upload may be "
            f"{format_bytes(LARGEST_BYTES)}. Copy it to this machine, and give its path."
        )
    # Without the characters that would make its path a pattern.
    plain = Path(
        re.sub(r"[^\w .,()+-]", "_", re.split(r"[/\\]", name)[-1]).strip(". ")[-120:] or "file"
    )
    FOLDER.mkdir(exist_ok=True)
    path, number = FOLDER / plain, 1
    while path.exists() and path.read_bytes() != content:
        number += 1
        path = FOLDER / f"{plain.stem}-{number}{plain.suffix}"
    path.write_bytes(content)
    return path
