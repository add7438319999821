"""Runs side by side: their curves overlaid, and the settings in which they differ."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tpukit.display import Card, format_number
from tpukit.errors import Error
from tpukit.training import Run
from tpukit.widgets import charts, markup, pictures
from tpukit.widgets.curves import Curves
from tpukit.widgets.panel import Panel, html
from tpukit.widgets.style import DASHES, PALETTE, shorten

_MOST_RUNS = 12


def _setting(value: Any) -> str:
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


class Comparison(Panel):
    """Of the runs as they were when it was made."""

    def __init__(self, runs: Mapping[str, Run]) -> None:
        super().__init__()
        moments = {name: run.progress() for name, run in runs.items()}
        keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
        settings = {key: [_setting(run.settings.get(key)) for run in runs.values()] for key in keys}
        self.differences = {key: each for key, each in settings.items() if len(set(each)) > 1}
        """Each setting that is not the same in all runs, with its value in each."""

        metrics = list(dict.fromkeys(name for each in moments.values() for name in each.curves))
        self._lines: dict[str, list[charts.Line]] = {}
        for metric in metrics[: charts.MOST_CHARTS]:
            for number, (name, moment) in enumerate(moments.items()):
                curve = moment.curves.get(metric)
                if curve and (points := charts.finite_points(curve)):
                    colour, dashes = PALETTE[number % len(PALETTE)], DASHES[number % len(DASHES)]
                    line = charts.Line(name, colour, points, dashes=dashes)
                    self._lines.setdefault(metric, []).append(line)
        results = {
            metric: [
                format_number(each.metrics[metric]) if metric in each.metrics else "–"
                for each in moments.values()
            ]
            for metric in self._lines
        }
        results["examples/s"] = [
            format_number(each.examples_per_second) for each in moments.values()
        ]
        self._names, self._table = list(runs), self.differences | results

        def section(title: str, rows: dict[str, list[str]]) -> str:
            table = markup.table(["", *runs], [[key, *each] for key, each in rows.items()])
            return markup.section(title, table if rows else f"<br>{markup.muted('None.')}")

        curves = Curves(self)
        curves.show(self._lines)
        tables = section("Settings that differ", self.differences), section("Results", results)
        below = html(markup.columns(*tables) if len(runs) <= 3 else "".join(tables))
        self.body.children = (
            html(markup.heading(self.card().title)),
            curves.widget,
            below,
            self.message,
        )

    def card(self) -> Card:
        rows = {"": self._names} | self._table
        width = min(20, max(len(cell) for cells in rows.values() for cell in cells))
        lines = [
            (key, "  ".join(shorten(cell, width).ljust(width) for cell in cells).rstrip())
            for key, cells in rows.items()
        ]
        return Card(f"Comparing {len(self._names)} runs", tuple(lines))

    def drawing(self) -> Callable[[Any], None]:
        return partial(pictures.draw_comparison, self.card(), self._lines)


def compare(*runs: Any) -> Comparison:
    """Overlay runs' curves, with a table of the settings that differ.

    Give the runs, a list of them, or a dict that names them.
    """
    given = runs[0] if len(runs) == 1 and isinstance(runs[0], Mapping | list | tuple) else runs
    if not isinstance(given, Mapping):
        given = {f"run {number}": run for number, run in enumerate(given, 1)}
    if not 2 <= len(given) <= _MOST_RUNS or not all(isinstance(run, Run) for run in given.values()):
        kinds = ", ".join(type(run).__name__ for run in given.values()) or "nothing"
        raise Error(
            f"compare takes 2 to {_MOST_RUNS} runs from tk.fit or tk.Run, and got {kinds}. "
            'For example: compare({"small": first, "large": second})'
        )
    return Comparison({str(name): run for name, run in given.items()})
