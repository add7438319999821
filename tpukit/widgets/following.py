"""The live view of a run that trains in another process. It has no controls."""

from collections.abc import Callable

from tpukit.display import Card
from tpukit.training import Run
from tpukit.training.progress import Progress
from tpukit.widgets import kernel
from tpukit.widgets.curves import Curves
from tpukit.widgets.dashboard import summary_html
from tpukit.widgets.panel import Panel, html, reveal


class Follower(Panel):
    def __init__(self, run: Run, when_done: Callable[[], None]) -> None:
        super().__init__()
        self._run, self._when_done = run, when_done
        self._summary, self._curves = html(summary_html(run.progress())), Curves(self)
        self._take_clicks = kernel.deliver_clicks(list(self._curves.controls.children))
        reveal(self._curves.controls, self._take_clicks is not None)
        self.body.children = self._summary, self._curves.widget, self.message

    def card(self) -> Card:
        return self._run.card()

    def poll(self) -> None:
        if self._take_clicks is not None:
            self._take_clicks()

    def update(self, progress: Progress) -> None:
        self._summary.value = summary_html(progress)
        self._curves.show_progress(progress)

    def finish(self, progress: Progress) -> None:
        try:
            self._when_done()
        finally:
            self.close()
