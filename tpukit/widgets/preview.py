"""A dataset's preview: its examples, its class balance, and what was wrong with its files."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import ipywidgets
import numpy as np

from tpukit.data.dataset import Dataset
from tpukit.display import Card
from tpukit.widgets import markup, pictures
from tpukit.widgets.examples import Balance, extremes, mixed_rows
from tpukit.widgets.gallery import Gallery
from tpukit.widgets.panel import Panel, html, labelled, reveal
from tpukit.widgets.style import shorten

_MOST_LISTED = 12
_MOST_CHOICES = 1000
_MOST_SEARCHED = 100_000


def drawing_of(data: Dataset) -> Callable[[Any], None]:
    return partial(pictures.draw_dataset, data)


def panel_for(data: Dataset) -> "Preview":
    return Preview(data)


def class_choices(classes: tuple[str, ...] | None) -> list[tuple[str, int]]:
    """Numbered where names are cut short, since a dropdown needs distinct labels."""
    names = (classes or ())[:_MOST_CHOICES]
    plain = len({shorten(name, 40) for name in names}) == len(names)
    labels = [
        shorten(name, 40) if plain else f"{n}: {shorten(name, 40)}" for n, name in enumerate(names)
    ]
    return [("(any)", -1), *((label, number) for number, label in enumerate(labels))]


class Preview(Panel):
    def __init__(self, data: Dataset, title: str | None = None) -> None:
        super().__init__()
        self.data, self._balance = data, Balance.of(data)
        self._class = labelled(
            ipywidgets.Dropdown, "Class", 220, options=class_choices(data.classes)
        )
        self._search = labelled(ipywidgets.Text, "Containing", 260, continuous_update=False)
        reveal(self._class, bool(data.classes and self._balance and self._balance.whole))
        reveal(self._search, bool(data.origin(0)))
        self._gallery = Gallery(self, data, lambda _: {}, self._class, self._search)
        self.watch(self._filter, self._class, self._search)
        shapes = ", ".join(
            f"{name} {each.dtype}{list(each.shape)}" for name, each in data[0].items()
        )
        top = html(markup.heading(title or data.card().title, shapes))
        self.body.children = top, self._gallery.widget, self.message, html(self._notes())
        self._filter()

    def card(self) -> Card:
        return self.data.card()

    def drawing(self) -> Callable[[Any], None]:
        return drawing_of(self.data)

    @cached_property
    def _texts(self) -> list[str]:
        rows = range(min(len(self.data), _MOST_SEARCHED))
        return ["\n".join(self.data.origin(row).values()).casefold() for row in rows]

    def _filter(self) -> None:
        rows = np.arange(len(self.data))
        if self._class.value >= 0 and self._balance is not None:
            rows = rows[self._balance.labels == self._class.value]
        if text := self._search.value.strip().casefold():
            found = [row for row, cells in enumerate(self._texts) if text in cells]
            rows = np.intersect1d(rows, found).astype(int)
            if len(self.data) > _MOST_SEARCHED:
                self.message.value = markup.muted(f"Searched the first {_MOST_SEARCHED:,}.")
        elif self._class.value < 0:
            rows = mixed_rows(self.data, self._balance)
        self._gallery.show(rows)

    def _notes(self) -> str:
        report, sections = self.data.report(), []
        if self._balance is not None:
            counts = self._balance.counts(self.data.classes)
            shown, most = extremes(counts, _MOST_LISTED), max(count for _, count in counts) or 1
            bars = [
                [
                    name,
                    f"{count:,}",
                    markup.Html(f'<div style="width:150px">{markup.bar(count / most)}</div>'),
                ]
                for name, count in shown
            ]
            cut = f"The commonest and rarest of {len(counts):,}." if shown != counts else ""
            body = markup.table([], bars) + markup.muted(cut)
            sections.append(markup.section(self._balance.title(self.data.classes), body))
        missing = [(name, f"{count:,}") for name, count in report.missing.items() if count]
        for title, rows in (
            ("Missing values", missing),
            ("Columns left out", list(report.left_out.items())),
            ("Bad files, skipped", list(report.bad_files)),
        ):
            if rows:
                more = f"and {len(rows) - _MOST_LISTED:,} more" if rows[_MOST_LISTED:] else ""
                body = markup.table([], rows[:_MOST_LISTED]) + markup.muted(more)
                sections.append(markup.section(f"{title} ({len(rows):,})", body))
        return markup.columns(*sections)
