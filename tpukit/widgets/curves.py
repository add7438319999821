"""Charts with the two controls that every set of curves has."""

from collections.abc import Iterable, Mapping

import ipywidgets

from tpukit.widgets import charts
from tpukit.widgets.panel import Panel, column, html, labelled, row


class Curves:
    def __init__(self, panel: Panel) -> None:
        self._drawn: tuple[Mapping[str, list[charts.Line]], float | None, tuple[float, ...]]
        self._drawn = {}, None, ()
        self._charts = html()
        self.smoothing = labelled(ipywidgets.FloatSlider, "Smoothing", 260, max=0.95, step=0.05)
        self.log = labelled(ipywidgets.Checkbox, "Log scale", 100, indent=False)
        self.controls = row(self.smoothing, self.log)
        self.widget = column(self._charts, self.controls)
        panel.watch(self._redraw, self.smoothing, self.log)

    def show(
        self,
        lines: Mapping[str, list[charts.Line]],
        last_step: float | None = None,
        marks: Iterable[float] = (),
    ) -> None:
        self._drawn = lines, last_step, tuple(marks)
        self._redraw()

    def _redraw(self) -> None:
        lines, last_step, marks = self._drawn
        self._charts.value = charts.grid(
            lines, last_step, smoothing=self.smoothing.value, log=self.log.value, marks=marks
        )
