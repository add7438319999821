"""Line charts, described once and drawn as small SVGs: a hundredth of matplotlib's time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from html import escape

from tpukit.training.history import Curve
from tpukit.widgets import markup
from tpukit.widgets.style import BLUE, INK, LINE, ORANGE, shorten

MOST_CHARTS = 6
_WIDTH, _HEIGHT = 340, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 16, 26, 34


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    points: tuple[tuple[float, float], ...]
    dotted: bool = False
    """With a dot at each point, so that lines differ by more than colour."""
    dashes: tuple[int, ...] = ()

    @property
    def shows_dots(self) -> bool:
        return (self.dotted and len(self.points) <= 40) or len(self.points) == 1


def finite_points(curve: Curve) -> tuple[tuple[float, float], ...]:
    pairs = zip(curve.steps, curve.values, strict=True)
    return tuple(pair for pair in pairs if math.isfinite(pair[1]))


def metric_lines(curves: Mapping[str, Curve]) -> dict[str, list[Line]]:
    """A chart for each metric, with its training and its validation curve."""
    charts: dict[str, list[Line]] = {}
    for name, curve in curves.items():
        if points := finite_points(curve):
            validation = Line("validation", ORANGE, points, dotted=True)
            line = validation if name.startswith("val_") else Line("train", BLUE, points)
            charts.setdefault(name.removeprefix("val_"), []).append(line)
    return dict(list(charts.items())[:MOST_CHARTS])


def smoothed(line: Line, weight: float) -> Line:
    """A moving average, corrected so that it starts at the first value. Validation is left alone."""
    if line.dotted or not weight:
        return line
    points, total, norm = [], 0.0, 0.0
    for step, value in line.points:
        total, norm = weight * total + value, weight * norm + 1
        points.append((step, total / norm))
    return replace(line, points=tuple(points))


def grid(
    charts: Mapping[str, list[Line]],
    last_step: float | None,
    *,
    smoothing: float = 0,
    log: bool = False,
    marks: Iterable[float] = (),
) -> str:
    """The charts, and one legend. `marks` are steps to draw a line at."""
    drawn = "".join(
        _svg(name, [smoothed(line, smoothing) for line in lines], last_step, log, tuple(marks))
        for name, lines in charts.items()
    )
    lines = {line.label: line for each in charts.values() for line in each}
    keys = "".join(f"<span>{swatch(line)} {escape(label)}</span>" for label, line in lines.items())
    return (
        '<div style="display:grid;grid-template-columns:repeat(auto-fill,minmax(250px,1fr));'
        f'gap:4px 16px">{drawn}</div><div style="display:flex;flex-wrap:wrap;gap:0 16px;'
        f'justify-content:center;font-size:12px">{keys}</div>'
    )


def swatch(line: Line) -> markup.Html:
    dot = f'<circle cx="12" cy="4" r="3" fill="{line.colour}"/>' if line.dotted else ""
    path = f'<path d="M1 4H23" {_stroke(line)} stroke-width="2"/>'
    return markup.Html(f'<svg width="24" height="8">{path}{dot}</svg>')


def _stroke(line: Line) -> str:
    dashes = f' stroke-dasharray="{" ".join(map(str, line.dashes))}"' if line.dashes else ""
    return f'fill="none" stroke="{line.colour}"{dashes}'


def _svg(
    title: str, lines: list[Line], last_step: float | None, log: bool, marks: tuple[float, ...]
) -> str:
    points = [point for line in lines for point in line.points]
    right = max(last_step or 0, *(step for step, _ in points), 1)
    least, most = min(value for _, value in points), max(value for _, value in points)
    note = "" if not log else " (log scale)" if least > 0 else " (reaches 0, so no log scale)"
    log = log and least > 0
    levels = _log_ticks(least, most) if log else _ticks(least, most)
    scale = math.log10 if log else float
    low, high = scale(levels[0]), scale(levels[-1])

    def x(step: float) -> float:
        return round(_LEFT + step / right * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (high - scale(value)) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [_text(0, 14, shorten(title, 24) + note, "start", 'font-weight="600" font-size="12"')]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}" stroke="{LINE}"/>')
        parts.append(_text(_LEFT - 6, y(level) + 4, _label(level), "end"))
    for step in _ticks(0, right):
        if step <= right and step == int(step):
            parts.append(_text(x(step), _HEIGHT - _BOTTOM + 15, _label(step), "middle"))
    parts.append(_text(x(right / 2), _HEIGHT - 4, "step", "middle"))
    for mark in marks:
        upright = f"M{x(min(mark, right))} {_TOP}V{_HEIGHT - _BOTTOM}"
        parts.append(f'<path d="{upright}" stroke="{INK}" stroke-dasharray="2 3"/>')
    for line in lines:
        path = "L".join(f"{x(step)} {y(value)}" for step, value in line.points)
        parts.append(f'<path d="M{path}" {_stroke(line)} stroke-width="1.6"/>')
        if line.shows_dots:
            dots = "".join(f"M{x(step)} {y(value)}h0" for step, value in line.points)
            parts.append(f'<path d="{dots}" stroke="{line.colour}" stroke-width="5"/>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by step" '
        'fill="currentColor" font-size="11" stroke-linecap="round" stroke-linejoin="round" '
        f'style="width:100%;overflow:visible">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str, extra: str = 'opacity=".72"') -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}" {extra}>{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Three to six round numbers that span the range."""
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-30):
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    rough = high / 4.5 - low / 4.5
    unit = 10 ** math.floor(math.log10(rough))
    step = unit * next((factor for factor in (1, 2, 2.5, 5) if unit * factor >= rough), 10)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high / low < 4 and (ticks := _ticks(low, high))[0] > 0:
        return ticks
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if last - first > 2:
        stride = math.ceil((last - first) / 5)
        return [10.0**power for power in range(first, last + stride, stride)]
    every = [each * 10.0**power for power in range(first - 1, last + 1) for each in (1, 2, 5)]
    start = max(tick for tick in every if tick <= low)
    return [tick for tick in every if start <= tick <= min(t for t in every if t >= high)]


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M" if abs(value) >= 1e6 else f"{value / 1e3:g}k"
    return f"{value:.5g}"
