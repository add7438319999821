"""Which view shows which result, in a notebook or a terminal."""

import sys
import weakref
from functools import partial
from typing import Any

from tpukit import display
from tpukit.display import Displayable
from tpukit.widgets import markup

_shown_in_cell: "weakref.WeakKeyDictionary[Displayable, Any]" = weakref.WeakKeyDictionary()


def mimebundle(result: Displayable) -> tuple[dict[str, Any], dict[str, Any]]:
    """The forms that a notebook stores: text always, with a picture or else a card."""
    bundle: dict[str, Any] = {"text/plain": str(result)}
    if display.mode() == "text" and display.in_notebook():
        return bundle, {}
    if (draw := _drawing(result)) is None:
        return bundle | {"text/html": markup.card(result.card())}, {}
    from tpukit.widgets.canvas import picture

    # No HTML beside it: a front end would prefer that, and strip it from an untrusted notebook.
    png, size = picture(draw)
    return bundle | {"image/png": png}, {"image/png": size}


def _drawing(result: Any) -> Any:
    kind = type(result).__name__
    if kind not in ("Run", "Evaluation", "Profile"):
        return None
    from tpukit.widgets import pictures

    if kind == "Run":
        return partial(pictures.draw_run, result.progress())
    if kind == "Profile":
        return partial(pictures.draw_profile, result)
    return None if result.labels is None else partial(pictures.draw_evaluation, result)


def _cell() -> Any:
    from IPython import get_ipython

    return getattr(get_ipython(), "execution_count", None)


def show(result: Any, *, replacing: Any = None) -> None:
    """Display a result that its function also returns."""
    _publish(result, replacing)
    _shown_in_cell[result] = _cell()


def display_result(result: Displayable) -> None:
    """What IPython calls. `connect()` and `fit()` at a cell's end have shown themselves already."""
    if _shown_in_cell.pop(result, -1) != _cell():
        _publish(result, None)


def _publish(result: Displayable, replacing: Any) -> None:
    from IPython.display import display as publish

    bundle, metadata = mimebundle(result)
    (replacing.update if replacing else publish)(bundle, metadata=metadata, raw=True)


def announce(result: Displayable) -> None:
    if display.mode() in ("widgets", "static"):
        show(result)
    elif display.mode() == "text":
        print(result, file=sys.stderr)


class _Final:
    """Shows a run only when it has ended."""

    def __init__(self, run: Any) -> None:
        self._run = run

    def update(self, progress: Any) -> None:
        """Nothing: without widgets, each update would be one more output to send."""

    def close(self, progress: Any) -> None:
        show(self._run)


def watch(run: Any) -> Any:
    """A `Watcher` for a run that is starting, or None if nothing is to be shown."""
    mode = display.mode()
    if mode == "widgets":
        from tpukit.widgets.dashboard import Dashboard

        return Dashboard(run, run.progress())
    if mode == "text":
        from tpukit.widgets.terminal import Bar

        return Bar()
    return _Final(run) if mode == "static" else None
