"""The live view of a run that trains in another process. It has no controls."""

from collections.abc import Callable

from tpukit.training import Run
from tpukit.widgets import kernel
from tpukit.widgets.dashboard import RunPanel
from tpukit.widgets.panel import reveal


class Follower(RunPanel):
    def __init__(self, run: Run, when_done: Callable[[], None]) -> None:
        super().__init__(run, when_done)
        self._take_clicks = kernel.deliver_clicks(list(self._curves.controls.children))
        reveal(self._curves.controls, self._take_clicks is not None)
        self.body.children = self._summary, self._curves.widget, self.message
