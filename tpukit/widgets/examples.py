"""A dataset's examples as the model gets them: described here, and drawn as HTML."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
from PIL import Image

from tpukit.data.dataset import Dataset
from tpukit.display import format_number
from tpukit.errors import Error
from tpukit.widgets import markup
from tpukit.widgets.style import LINE, WASH, shorten

_THUMBNAIL_PIXELS = 96
_MOST_COLUMNS = 24
_SAMPLED_LABELS = 256


def is_image(x: Any) -> bool:
    shape = np.shape(x)
    return len(shape) == 3 and shape[-1] in (1, 3, 4) and min(shape[:2]) > 1


def viewable(image: np.ndarray) -> np.ndarray:
    """In 0..1. An image that was normalised to another range is stretched to it."""
    image = np.nan_to_num(image.astype(np.float32))
    if image.min() < 0 or image.max() > 1:
        image = (image - image.min()) / (np.ptp(image) or 1)
    return image


def label_of(data: Dataset, example: Mapping[str, Any]) -> str:
    label = example.get("y")
    if label is None:
        return ""
    if data.classes and label.ndim == 0 and label.dtype.kind in "iu":
        return data.classes[label] if 0 <= label < len(data.classes) else str(label)
    return _values(label)


def _values(array: np.ndarray) -> str:
    if array.dtype.kind not in "fiub":
        return str(array)
    shown = ", ".join(format_number(float(value)) for value in array.flat[:4])
    return shown + (", …" if array.size > 4 else "")


def cells(data: Dataset, example: Mapping[str, Any]) -> dict[str, str]:
    """The inputs by column: each feature of a table's row, or the start of each field."""
    found = {}
    for name, value in example.items():
        if name == "x" and value.ndim == 1:
            names = data.report().features
            names = names if len(names) == len(value) else [f"x[{n}]" for n in range(len(value))]
            found |= {each: _values(value[n, ...]) for n, each in enumerate(names[:_MOST_COLUMNS])}
        elif name != "y":
            found[name] = _values(value)
    return found


@dataclass(frozen=True)
class Balance:
    """A dataset's labels, or those of an even sample where each would have to be read."""

    rows: np.ndarray
    labels: np.ndarray
    whole: bool

    @classmethod
    def of(cls, data: Dataset) -> "Balance | None":
        labels, rows = data._labels(), np.arange(len(data))
        if labels is None:
            if "y" not in data[0]:
                return None
            rows = np.unique(np.linspace(0, len(data) - 1, _SAMPLED_LABELS).astype(int))
            labels = np.array([data[row]["y"].flat[0] for row in rows])
            return cls(rows, labels, len(rows) == len(data)) if data[0]["y"].size == 1 else None
        single = labels.size == len(data) and labels.dtype.kind in "fiu"
        return cls(rows, labels.reshape(-1), True) if single else None

    def counts(self, classes: Sequence[str] | None) -> list[tuple[str, int]]:
        """By class; or for numbers, by range."""
        if classes and self.labels.dtype.kind in "iu":
            found = np.bincount(self.labels[self.labels >= 0], minlength=len(classes))
            return list(zip(classes, found.tolist(), strict=False))
        found, edges = np.histogram(self.labels[np.isfinite(self.labels)].astype(float), bins=8)
        spans = [f"{format_number(edges[n])} to {format_number(edges[n + 1])}" for n in range(8)]
        return list(zip(spans, found.tolist(), strict=True))

    def title(self, classes: Sequence[str] | None) -> str:
        sample = "" if self.whole else f", in a sample of {len(self.rows)}"
        return ("Class balance" if classes else "Labels") + sample


def mixed_rows(data: Dataset, balance: Balance | None) -> np.ndarray:
    """All rows, with the classes taking turns: a folder's first page would show only one."""
    if balance is None or not balance.whole or not data.classes:
        return np.arange(len(data))
    by_class = np.argsort(balance.labels, kind="stable")
    ordered = balance.labels[by_class]
    turns = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    return by_class[np.argsort(turns, kind="stable")]


def extremes(counts: list[tuple[str, int]], most: int) -> list[tuple[str, int]]:
    """All of them if they fit, or else the commonest and the rarest."""
    if len(counts) <= most:
        return counts
    ranked = sorted(counts, key=lambda pair: -pair[1])
    return [*ranked[: most // 2], *ranked[-(most // 2) :]]


def page_html(data: Dataset, rows: Sequence[int], captions: Sequence[Mapping[str, str]]) -> str:
    """These examples, as a grid of images or a table, each with its caption's facts."""
    examples: list[Any] = []
    for row in rows:
        try:
            examples.append(data[row])
        except Error as error:  # One bad file must not hide the rest of the page.
            examples.append(error)
    problems = "".join(
        markup.muted(str(each)) + "<br>" for each in examples if isinstance(each, Error)
    )
    shown = [
        (row, example, dict(caption) or {"label": label_of(data, example)})
        for row, example, caption in zip(rows, examples, captions, strict=True)
        if not isinstance(example, Error)
    ]
    if not shown:
        return problems or markup.muted("No examples match.")
    if is_image(shown[0][1].get("x")):
        figures = "".join(_figure(data, *each) for each in shown)
        return problems + (
            '<div style="display:grid;grid-template-columns:repeat(auto-fill,minmax(76px,1fr));'
            f'gap:8px;margin-top:4px">{figures}</div>'
        )
    lines = [
        [str(row), *caption.values(), *cells(data, example).values()]
        for row, example, caption in shown
    ]
    header = ["example", *shown[0][2], *cells(data, shown[0][1])]
    width = np.size(shown[0][1].get("x")) if np.ndim(shown[0][1].get("x")) == 1 else 0
    more = f"The first {_MOST_COLUMNS} of {width:,} features." if width > _MOST_COLUMNS else ""
    return problems + markup.table(header, lines, left=1 + len(shown[0][2])) + markup.muted(more)


def _figure(data: Dataset, row: int, example: Mapping[str, Any], caption: dict[str, str]) -> str:
    pixels = (viewable(example["x"]) * 255).round().astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels[..., :3])
    small = max(image.size) <= 48  # Its own pixels are then shown, sharp and without loss.
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    kind, content = "png" if small else "jpeg", io.BytesIO()
    image.save(content, kind, quality=85)
    facts = [f"example {row}", *data.origin(row).values(), *map(": ".join, caption.items())]
    texts = [f"→ {text}" if name == "predicted" else text for name, text in caption.items()]
    lines = "".join(
        f'<div style="white-space:nowrap;overflow:hidden;text-overflow:ellipsis">'
        f"{escape(shorten(text, 40))}</div>"
        for text in texts
    )
    return (
        f'<figure title="{escape(shorten(", ".join(facts), 400))}" style="margin:0;min-width:0;'
        f'font-size:11px;line-height:1.35;text-align:center"><img alt="example {row}" '
        f'src="data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}" '
        f'style="display:block;width:100%;aspect-ratio:1;object-fit:contain;border-radius:4px;'
        f"margin-bottom:2px;background:{WASH};outline:1px solid {LINE};"
        f'image-rendering:{"pixelated" if small else "auto"}">{lines}</figure>'
    )
