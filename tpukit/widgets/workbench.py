"""`studio`: from your own data to an evaluated model, without writing code."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from tpukit.display import Card, Problem
from tpukit.errors import Error
from tpukit.runtime.connection import connected
from tpukit.training import Evaluation, Run
from tpukit.widgets import markup, script, views
from tpukit.widgets.examples import is_image
from tpukit.widgets.explorer import Explorer
from tpukit.widgets.loader import DataLoader, data_loader
from tpukit.widgets.panel import Panel, column, html, labelled, row
from tpukit.widgets.planning_preflight import USUAL_TARGETS, PreflightPanel
from tpukit.widgets.profile_panel import ProfilePanel
from tpukit.widgets.usage import Monitor

_TABS = ("Runtime", "Data", "Train", "Evaluate", "Profile", "Preflight")


class _Tab(Panel):
    """Controls, a result, and the code that made the result."""

    def __init__(self, hint: str) -> None:
        super().__init__()
        self._hint, self._code = hint, html()
        self._panel: Panel | None = None
        self.result = column()
        self.result.add_class("tpukit-result")
        self.reset()

    def lay_out(self, *controls: Any) -> None:
        self.body.children = row(*controls), self.message, self.result, self._code

    def reset(self) -> None:
        self.message.value = ""
        self.show(html(markup.muted(self._hint)), "")
        if self._panel is not None:
            self._panel.close()
            self._panel = None

    def show_panel(self, panel: Panel, code: str) -> None:
        self.reset()
        self._panel = panel
        self.show(panel.body, code)

    def show(self, result: Any, code: str) -> None:
        self.code, self.result.children = code, (result,)
        self._code.value = markup.code(code) if code else ""


class Studio(Panel):
    """Its `run` and `evaluation` are ordinary results, and `code` is the whole as a script."""

    def __init__(self, loader: DataLoader) -> None:
        super().__init__()
        self.run: Run | None = None
        self.evaluation: Evaluation | None = None
        self._runtime = _Tab("Connect to see what this machine has.")
        self._training = _Tab("Load data in the Data tab, then press Train.")
        self._evaluating = _Tab("Train a model, then score it on the held-out examples.")
        self._profiling = _Tab("Train a model, then see where its time went.")
        self._checking = _Tab("Load data, then see whether this model would run on another chip.")
        self._monitor = Monitor()

        kinds = ["auto", "tpu", "gpu", "cpu"]
        self._accelerator = labelled(ipywidgets.Dropdown, "Accelerator", 190, options=kinds)
        self._runtime.lay_out(self._accelerator, _main(self._runtime, "Connect", self.connect))
        self.loader = loader
        self.loader.on_change = self._forget_results
        dropdown, whole = ipywidgets.Dropdown, ipywidgets.BoundedIntText
        self._model = labelled(dropdown, "Model", 130, options=["auto", "mlp", "cnn"])
        self._epochs = labelled(whole, "Epochs", 125, value=20, min=1, max=100_000)
        self._batch = labelled(
            dropdown, "Batch", 115, value=32, options=[2**n for n in range(3, 11)]
        )
        rates = [0.0001, 0.0003, 0.001, 0.003, 0.01]
        self._rate = labelled(dropdown, "Learning rate", 180, value=0.001, options=rates)
        train = _main(self._training, "Train", self.train)
        self._training.lay_out(self._model, self._epochs, self._batch, self._rate, train)
        self._evaluating.lay_out(_main(self._evaluating, "Evaluate", self.evaluate))
        self._profiling.lay_out(_main(self._profiling, "Profile", self.profile))
        self._target = labelled(dropdown, "Target", 150, options=USUAL_TARGETS)
        self._checking.lay_out(self._target, _main(self._checking, "Check", self.preflight))

        first = column(self._runtime.body, html("<br>"), self._monitor.body)
        later = self._later
        tabs = ipywidgets.Tab([first, self.loader.controls, *(tab.body for tab in later)])
        for number, title in enumerate(_TABS):
            tabs.set_title(number, title)
        self.body.children = html(markup.heading("tpukit studio")), tabs

    @property
    def _later(self) -> tuple[_Tab, ...]:
        """The tabs that depend on the data."""
        return self._training, self._evaluating, self._profiling, self._checking

    @property
    def code(self) -> str:
        tabs: tuple[Any, ...] = self._runtime, self.loader, *self._later
        return "\n\n".join(tab.code for tab in tabs if tab.code) + "\n"

    def card(self) -> Card:
        if result := self.evaluation or self.run:
            return result.card()
        message = "The studio works in a running notebook, with widgets on."
        note = Problem("no-widgets", "note", message, "Run this cell there, as in `tpukit lab`.")
        return Card("tpukit studio", (), (note,))

    def drawing(self) -> Callable[[Any], None] | None:
        result = self.evaluation or self.run
        return views.drawing_of(result) if result else None

    def connect(self) -> None:
        """What the Connect button does. The other tabs' buttons are the methods below."""
        code = (
            f"import tpukit as tk\n\nruntime = {script.call('tk.connect', self._accelerator.value)}"
        )
        with views.shown_in(self._runtime.result):
            runtime = script.run(code, {})["runtime"]
        self._runtime.show(html(markup.card_body(runtime.card())), code)
        self._monitor.refresh()

    def _kind_of_model(self) -> str:
        """Connects too, since making a model would."""
        train = self.loader.train
        if not self._runtime.code:
            if live := connected():
                self._accelerator.value = live.accelerator
            self.connect()
        if self._model.value == "auto":
            return "cnn" if is_image(train[0]["x"]) else "mlp"
        return str(self._model.value)

    def train(self) -> None:
        train, model = self.loader.train, self._kind_of_model()
        # Validation has its own examples, so that the held-out ones choose nothing.
        code = (
            "learn, validation = train.split(0.15)\n"
            f"model = tk.models.{model}(learn)\n"
            f"run = tk.fit(model, learn, validation=validation, epochs={self._epochs.value},\n"
            f"             batch_size={self._batch.value}, learning_rate={self._rate.value})"
        )
        self._forget_results()
        self._training.show(html(markup.muted("Preparing the model…")), code)
        try:
            with views.shown_in(self._training.result):
                run = self.run = script.run(code, {"train": train})["run"]
        except KeyboardInterrupt:
            if Run.unfinished is None:
                raise
            run = self.run = Run.unfinished
        if run.status != "finished" or "learning_rate_scale" in run.history:
            code += f"\n# This run was steered by hand, and ended at step {run.step:,}."
        self._training.show(self._training.result.children[0], code)
        self.on_change()

    def evaluate(self) -> None:
        code = "evaluation = run.evaluate(test)"
        names = script.run(code, {"run": self._trained(), "test": self.loader.test})
        self.evaluation = result = names["evaluation"]
        if result.labels is None:
            self._evaluating.show(html(markup.card_body(result.card())), code)
        else:
            self._evaluating.show_panel(Explorer(result), code)
        self.on_change()

    def profile(self) -> None:
        code = "profile = run.profile()"
        profile = script.run(code, {"run": self._trained()})["profile"]
        self._profiling.show_panel(ProfilePanel(profile), code)

    def preflight(self) -> None:
        start = f"report = tk.preflight(lambda: tk.models.{self._kind_of_model()}(train), train,"
        options = {"target": self._target.value, "batch_size": self._batch.value}

        def code(**changes: Any) -> str:
            written = (f"{name}={value!r}" for name, value in (options | changes).items())
            return f"{start}\n                      {', '.join(written)})"

        panel = PreflightPanel(script.run(code(), {"train": self.loader.train})["report"])
        self._checking.show_panel(panel, code())
        panel.on_change = lambda: self._checking.show(panel.body, code(**panel.changes))

    def _trained(self) -> Run:
        if self.run is None:
            raise Error("There is no trained model yet. Press Train in the Train tab.")
        return self.run

    def _forget_results(self) -> None:
        """They were of other data or another model, and would mislead."""
        self.run = self.evaluation = None
        for tab in self._later:
            tab.reset()

    def close(self) -> None:
        for tab in self._later:
            tab.reset()
        self._monitor.stop()
        super().close()


def _main(tab: _Tab, label: str, action: Callable[[], None]) -> Any:
    return tab.button(label, action, main=True, slow=True)


def studio(source: Any = None, **options: Any) -> Studio:
    """Tabs that go from a folder of photos or a table to an evaluated model, with no code.

    Each tab shows the Python that it ran. The arguments are those of `widgets.data_loader`, and
    fill in the Data tab.
    """
    return Studio(data_loader(source, **options))
