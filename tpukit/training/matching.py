"""Whether a checkpoint belongs to the run that wants to go on from it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tpukit.data import fingerprints
from tpukit.errors import Error, warn
from tpukit.storage.checkpoints import Checkpoint
from tpukit.storage.snapshots import ON_DEMAND

_MUST_MATCH = ("model", "optimizer", "examples", "batch_size", "seed")
_MAY_CHANGE = ("learning_rate", "precision", "accumulate")
_WITH_SETTINGS = re.compile(r"loss_scale(\.\d+)?|good_steps|learning_rate")
"""Arrays of `fit` that come and go with the settings that may change."""


def mismatch(checkpoint: Checkpoint, difference: str) -> Error:
    return Error(
        f"The run in {checkpoint.store.location} {difference}. Resume it as it was started, or "
        "give a new run another directory. Nothing was changed."
    )


def check_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    saved = checkpoint.facts["settings"]
    for name in (name for name in _MUST_MATCH if name in saved and name in settings):
        if saved[name] != settings[name]:
            was, now = saved[name], settings[name]
            if name == "examples":
                raise mismatch(checkpoint, f"had other data: {was} examples, and this has {now}")
            raise mismatch(checkpoint, f"had {name}={was!r}, and this one has {now!r}")


def warn_of_changes(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    saved = checkpoint.facts["settings"]
    for name in (name for name in _MAY_CHANGE if saved.get(name) != settings.get(name)):
        warn(
            f"The run had {name}={saved.get(name)!r}, and goes on from step {checkpoint.step:,} "
            f"with {settings.get(name)!r}."
        )


def check_data(checkpoint: Checkpoint, fingerprint: dict[str, Any]) -> None:
    if what := fingerprints.difference(checkpoint.facts["data"], fingerprint):
        raise mismatch(checkpoint, f"had other data: the difference is in its {what}")


def array_difference(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """The first way in which these arrays are not those that a manifest describes."""
    for name in (*own, *saved):
        was = saved.get(name) and f"{saved[name]['dtype']}{saved[name]['shape']}"
        now = f"{own[name].dtype.name}{list(own[name].shape)}" if name in own else None
        if was != now:
            counts = [
                sum(math.prod(array["shape"]) for array in saved.values()),
                sum(math.prod(array.shape) for array in own.values()),
            ]
            totals = f" ({counts[0]:,} values in all, against {counts[1]:,})"
            return f"{name!r} was {was or 'absent'}, and here it is {now or 'absent'}" + (
                totals if counts[0] != counts[1] else ""
            )
    return None


def lasting(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a state has from its start."""
    return {name: array for name, array in arrays.items() if ON_DEMAND not in name}


def shared_arrays(checkpoint: Checkpoint, own: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an engine's arrays to load. A model or optimizer of another form is refused."""
    saved = checkpoint.arrays("state")
    loose = set(filter(_WITH_SETTINGS.fullmatch, saved.keys() ^ own.keys()))
    saved = lasting({name: array for name, array in saved.items() if name not in loose})
    own = lasting({name: array for name, array in own.items() if name not in loose})
    if difference := array_difference(saved, own):
        raise mismatch(checkpoint, f"had another model or optimizer: {difference}")
    return own
