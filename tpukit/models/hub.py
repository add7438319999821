"""Files of a pretrained model, from a folder or from the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpukit.errors import Error, require

Pretrained = str | os.PathLike[str]


def find(source: Pretrained, name: str) -> Path | None:
    """One of the model's files, downloaded once if need be, or None if it has no such file."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise Error(
            f'Got {source!r:.60} for a pretrained model. Give its name, as in "distilbert/'
            'distilgpt2", or its folder.'
        )
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise Error(f"{source} is a file. Give the folder that holds it and config.json.")
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise Error(f"There is no folder {source}. Check the path, or give a Hugging Face name.")
    return _download(source, name)


def need(source: Pretrained, name: str) -> Path:
    if (path := find(source, name)) is None:
        raise Error(f"{source} has no {name}. Give a model that save_pretrained has written.")
    return path


def _download(repository: str, name: str) -> Path | None:
    hub = require("huggingface_hub", package="huggingface-hub", purpose="Loading a model by name")
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError as error:
        if hub.try_to_load_from_cache(repository, name) is hub._CACHED_NO_EXIST:
            return None
        raise Error(
            f"{name} of {repository} is not in the cache, and Hugging Face could not be reached. "
            "Connect to the internet (on Kaggle, a notebook setting), or give a folder that "
            "holds the model."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Error(
            f"{repository!r} is neither a folder here nor a model on Hugging Face that you may "
            "read. Check the name; for a private model, set HF_TOKEN."
        ) from error
    except Exception as error:  # Its HTTP client, and so what it raises, changes with the version.
        raise Error(f"Could not download {name} of {repository}: {error}. Try again.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error
    return content


def damaged(path: Path, cause: object) -> Error:
    with suppress(OSError), path.open("rb") as file:
        if b"version https://git-lfs" in file.read(64):
            return Error(
                f"{path} is a Git LFS pointer, and not the file itself. In that folder, run: "
                "git lfs install && git lfs pull"
            )
    return Error(f"{path} cannot be read ({cause}). Download or copy it again.")


def weight_files(source: Pretrained) -> Sequence[Path]:
    """Safetensors alone: the other formats are pickles, which run code when they are loaded."""
    if (single := find(source, "model.safetensors")) is not None:
        return [single]
    if (index := find(source, "model.safetensors.index.json")) is None:
        raise Error(
            f"{source} has no model.safetensors, and a pickle such as pytorch_model.bin is never "
            "loaded. If you trust it, load it with transformers and call save_pretrained(folder)."
        )
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise damaged(index, "its weight_map does not name files beside it")
    return [need(source, name) for name in sorted(set(names.values()))]
