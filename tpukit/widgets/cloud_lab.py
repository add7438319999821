"""The view of a remote JupyterLab. Colab saves widgets' contents, so no widget holds the token."""

from tpukit.cloud.lab import Lab
from tpukit.display import Card
from tpukit.widgets import markup
from tpukit.widgets.panel import Panel, html, reveal, row


class LabPanel(Panel):
    def __init__(self, lab: Lab) -> None:
        super().__init__()
        self.lab, self._facts = lab, html(markup.card_body(lab.card()))
        self._buttons = row(
            self.button("Open in the browser", lab.open, main=True),
            self.button("Close the tunnel", self._close_tunnel),
        )
        reveal(self._buttons, lab.is_open)
        self.body.children = self._facts, self._buttons, self.message

    def card(self) -> Card:
        return self.lab.card()

    def _close_tunnel(self) -> None:
        self.lab.close()
        self._facts.value = markup.card_body(self.lab.card())
        reveal(self._buttons, False)
        self.on_change()


def drawing_of(lab: Lab) -> None:
    """It is saved as a card."""


def panel_for(lab: Lab) -> LabPanel:
    return LabPanel(lab)
