"""Undoing what a user's step does to models that it changes in place."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def preserving(*holders: Any) -> Iterator[None]:
    """Put back the values of the NNX and Keras objects among these, or in their containers."""
    with ExitStack() as stack:
        for found in _objects(holders):
            if restore := _restorer(found):
                stack.callback(restore)
        yield


def _objects(holders: Iterable[Any]) -> Iterator[Any]:
    for holder in holders:
        if isinstance(holder, partial):
            yield from _objects([*holder.args, *holder.keywords.values()])
        elif isinstance(holder, list | tuple | dict):
            yield from _objects(holder.values() if isinstance(holder, dict) else holder)
        else:
            yield holder


def _restorer(found: Any) -> Callable[[], object] | None:
    keras = sys.modules.get("keras")
    if keras and isinstance(found, keras.Layer | keras.Optimizer):
        variables = [*found.variables, *getattr(getattr(found, "optimizer", None), "variables", ())]
        values = [variable.numpy() for variable in variables]
        return lambda: [each.assign(value) for each, value in zip(variables, values, strict=True)]
    if "flax.nnx" in sys.modules:
        from tpukit.tasks.flax_nnx import restorer

        return restorer(found)
    return None
