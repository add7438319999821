"""Pages of examples."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tpukit.data.dataset import Dataset
from tpukit.widgets import markup
from tpukit.widgets.examples import is_image, page_html
from tpukit.widgets.panel import Panel, column, html, row


class Gallery:
    """Reads only the page that is shown, so its cost does not grow with the data."""

    def __init__(
        self,
        panel: Panel,
        data: Dataset | None,
        caption: Callable[[int], Mapping[str, str]],
        *filters: Any,
    ) -> None:
        self._data, self._caption = data, caption
        self._size = 16 if data is not None and is_image(data[0].get("x")) else 8
        self._rows, self._first = np.zeros(0, int), 0
        self._page, self._place = html(), html()
        self._back = panel.button("‹ Back", lambda: self._turn(self._first - self._size))
        self._next = panel.button("Next ›", lambda: self._turn(self._first + self._size))
        self.widget = column(row(*filters), self._page, row(self._back, self._next, self._place))

    def show(self, rows: np.ndarray) -> None:
        self._rows = rows
        self._turn(0)

    def _turn(self, first: int) -> None:
        if first and not 0 < first < len(self._rows):  # A click that outran its button's disabling.
            return
        self._first, rows = first, self._rows[first : first + self._size].tolist()
        self._back.disabled = first == 0
        self._next.disabled = first + self._size >= len(self._rows)
        span = f"{first + 1:,} to {first + len(rows):,} of {len(self._rows):,}"
        self._place.value = markup.muted(span if rows else "")
        captions = [self._caption(number) for number in rows]
        if self._data is not None:
            self._page.value = page_html(self._data, rows, captions)
        else:  # A stream cannot be read again by row.
            lines = [[str(n), *each.values()] for n, each in zip(rows, captions, strict=True)]
            self._page.value = markup.table(["example", *(captions[0] if rows else ())], lines)
