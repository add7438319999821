"""Fetching a published file once, and proving that it is the one published."""

import hashlib
import http.client
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from tpukit import display
from tpukit.errors import Error, warn


@dataclass(frozen=True)
class Published:
    url: str
    size_bytes: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def fetch(file: Published, folder: Path) -> Path:
    """The path of the file in the folder, downloading it unless a good copy is there."""
    path = folder / file.name
    if path.exists():
        if _sha256(path) == file.sha256:
            return path
        warn(f"{path} does not match its checksum, so it is being downloaded again.")
    by_hand = f"Try again, or download it yourself and save it as {path}"
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _download(file, partial)
        if _sha256(partial) != file.sha256:
            raise Error(
                f"{file.url} does not match its published checksum (got "
                f"{partial.stat().st_size:,} bytes of {file.size_bytes:,}). The download was cut "
                f"short, or something on the network replaced it. {by_hand}"
            )
        return partial.replace(path)
    except (OSError, http.client.HTTPException) as error:
        raise Error(
            f"Could not download {file.url}: {error}. On Kaggle, turn on Internet in the "
            f"notebook's settings. {by_hand}"
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def _download(file: Published, target: Path) -> None:
    quiet = display.mode() == "off"
    with (
        urllib.request.urlopen(file.url, timeout=30) as reply,
        target.open("wb") as output,
        tqdm(
            desc=file.name, total=file.size_bytes, unit="B", unit_scale=True, disable=quiet
        ) as bar,
    ):
        # Past the published size it is the wrong file, and might never end.
        while output.tell() <= file.size_bytes and (chunk := reply.read(1 << 18)):
            bar.update(output.write(chunk))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
