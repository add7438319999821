"""The live view of a run in a notebook, which becomes a picture when the run ends."""

import ipywidgets
from IPython.display import display

from tpukit.display import format_number, format_seconds
from tpukit.training.progress import Progress
from tpukit.widgets import charts, markup, views


def live_html(progress: Progress) -> str:
    total = f" of {progress.total_steps:,}" if progress.total_steps else ""
    title = f"Training: step {progress.step:,}{total}" if progress.step else "Compiling"
    rows = [
        ("Examples/s", format_number(progress.examples_per_second)),
        ("Time left", format_seconds(progress.seconds_left)),
        ("Elapsed", format_seconds(progress.elapsed_seconds)),
        *((name, format_number(value)) for name, value in list(progress.metrics.items())[:12]),
    ]
    body = markup.bar(progress.step / progress.total_steps) if progress.total_steps else ""
    body += markup.tiles(rows)
    body += charts.grid(charts.metric_lines(progress.curves), progress.total_steps)
    aside = ", ".join(filter(None, (progress.device, progress.precision)))
    return markup.frame(title, body, aside=aside)


class Dashboard:
    def __init__(self, run: object, first: Progress) -> None:
        self._run = run
        self._widget = ipywidgets.HTML(live_html(first))
        self._output = display(self._widget, display_id=True)

    def update(self, progress: Progress) -> None:
        self._widget.value = live_html(progress)

    def close(self, progress: Progress) -> None:
        # A saved widget shows nothing, but an output replaced through its display id is kept.
        views.show(self._run, replacing=self._output)
        self._widget.close()
