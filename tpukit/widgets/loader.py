"""The data loader: choose data, see what the model will get, and take the datasets."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from tpukit.data import loading
from tpukit.data.builtin import READERS
from tpukit.data.dataset import Dataset
from tpukit.display import Card, format_bytes
from tpukit.errors import Error
from tpukit.widgets import markup, script, uploads
from tpukit.widgets.panel import Panel, column, html, labelled, reveal, row
from tpukit.widgets.preview import Preview

_PATH, _UPLOAD = "a path or URL", "an upload"
_UPLOAD_NOTE = (
    f"A table, or a zip of photos: up to {format_bytes(uploads.LARGEST_BYTES)} under `tpukit lab`, "
    "and 10 MiB in Jupyter's default set-up. For more, give a path."
)


class DataLoader(Panel):
    def __init__(self, source: str | None, label: str | None, size: int, held_out: float) -> None:
        super().__init__()
        self._loaded: tuple[Dataset, Dataset] | None = None
        self._preview: Preview | None = None
        self._kind: str | None = None
        self.code = ""
        """The Python that gives the same datasets."""
        self._from = labelled(ipywidgets.Dropdown, "From", 200, options=[*READERS, _PATH, _UPLOAD])
        self._path = labelled(ipywidgets.Text, "Path", 400, continuous_update=False)
        self._path.placeholder = "a folder or zip of photos, or a table"
        self._upload, self._note = ipywidgets.FileUpload(layout={"width": "auto"}), html()
        self._label = labelled(ipywidgets.Dropdown, "Label column", 250)
        self._size = labelled(ipywidgets.BoundedIntText, "Image size (px)", 170, min=4, max=1024)
        self._held_out = labelled(ipywidgets.BoundedIntText, "Held out (%)", 150, min=1, max=90)
        self._size.value, self._held_out.value = size, round(100 * held_out)
        self._part = labelled(ipywidgets.Dropdown, "Show", 120, options=["train", "test"])
        self._shown, self._code = column(), html()
        self._shown.add_class("tpukit-result")
        load = self.button("Load", self.load, main=True, slow=True)
        self.controls = column(
            row(self._from, self._path, self._upload),
            self._note,
            row(self._label, self._size, self._held_out, load, self._part),
            self.message,
            self._shown,
            self._code,
        )
        self.body.children = html(markup.heading("Data")), self.controls
        reveal(self._part, False)
        if source in READERS:
            self._from.value = source
        elif source is not None:
            self._from.value, self._path.value = _PATH, source
        self._source_changed()
        self.watch(self._source_changed, self._from, self._path)
        self.watch(self._receive, self._upload)
        self.watch(self._show_part, self._part)
        if label is not None:
            self._label.options = list(dict.fromkeys([*self._label.options, label]))
            self._label.value = label
        if source is not None and (self._kind != "table" or label is not None):
            self.load()

    @property
    def datasets(self) -> tuple[Dataset, Dataset]:
        """The training part and the held-out part."""
        if self._loaded is None:
            raise Error("No data is loaded yet. Choose some in the data panel, and press Load.")
        return self._loaded

    @property
    def train(self) -> Dataset:
        return self.datasets[0]

    @property
    def test(self) -> Dataset:
        return self.datasets[1]

    def card(self) -> Card:
        return self._preview.card() if self._preview else Card("Data loader: nothing loaded", ())

    def drawing(self) -> Callable[[Any], None] | None:
        return self._preview.drawing() if self._preview else None

    def _source(self) -> str:
        # Paths that are copied from a file manager often come in quotes.
        typed: str = self._path.value.strip().strip("\"'")
        return typed if self._from.value in (_PATH, _UPLOAD) else str(self._from.value)

    def _source_changed(self) -> None:
        uploading = self._from.value == _UPLOAD
        reveal(self._path, self._from.value == _PATH or (uploading and bool(self._path.value)))
        reveal(self._upload, uploading)
        self._note.value = markup.muted(_UPLOAD_NOTE) if uploading else ""
        self._kind = None
        try:
            if source := self._source():
                kind = loading.kind_of(source)
                if kind == "table":
                    names, chosen = loading.column_names(source), self._label.value
                    self._label.options = names
                    self._label.value = chosen if chosen in names else None
                self._kind = kind
        finally:
            reveal(self._label, self._kind == "table")
            reveal(self._size, self._kind == "images")

    def _receive(self) -> None:
        if file := uploads.uploaded(self._upload.value):
            self._path.value = str(uploads.store(*file))

    def load(self) -> None:
        """Load what the controls say. On an error, the datasets from before stay."""
        if not (source := self._source()):
            raise Error("Give the path of your data, or upload a file.")
        self._source_changed()
        options: dict[str, Any] = {}
        if self._kind == "images":
            options = {"size": self._size.value, "on_error": "skip"}
        elif self._kind == "table":
            if self._label.value is None:
                raise Error("Choose the label column: the one that the model is to predict.")
            options = {"label": self._label.value}
        opened = script.call("tk.data.load", source, **options)
        code = f"data = {opened}\ntrain, test = data.split({self._held_out.value / 100})"
        self.message.value = markup.muted("Loading…")
        names = script.run(code, {})
        self.message.value = ""
        if not isinstance(names["train"], Dataset):
            raise Error(f"This is a stream, which has no pages to show. Use it in code:\n{code}")
        self._loaded, self.code = (names["train"], names["test"]), code
        self._code.value = markup.code(code)
        reveal(self._part, True)
        self._show_part()
        self.on_change()

    def _show_part(self) -> None:
        part, other = self.datasets if self._part.value == "train" else self.datasets[::-1]
        title = (
            f"{self._part.value.capitalize()}: {len(part):,} of {len(part) + len(other):,} examples"
        )
        old, self._preview = self._preview, Preview(part, title)
        self._shown.children = (self._preview.body,)
        if old is not None:
            old.close()


def data_loader(
    source: Any = None, *, label: str | None = None, size: int = 64, held_out: float = 0.2
) -> DataLoader:
    """A panel that loads a built-in set, a path, a URL or an upload, and previews it.

    Its `.train` and `.test` are the datasets, and `.code` is the Python that gives them. The
    arguments fill in the controls; with a source, it loads at once, so that Run All works.
    """
    return DataLoader(None if source is None else str(source), label, size, held_out)
