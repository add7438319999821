"""Line charts, described once and drawn as small SVGs: a hundredth of matplotlib's time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from tpukit.training.history import Curve
from tpukit.widgets.style import BLUE, LINE, ORANGE, shorten

MOST_CHARTS = 6
_WIDTH, _HEIGHT = 340, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 14, 26, 34


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    points: tuple[tuple[float, float], ...]
    dotted: bool = False
    """With a dot at each point, so that lines differ by more than colour."""


def metric_lines(curves: Mapping[str, Curve]) -> dict[str, list[Line]]:
    """A chart for each metric, with its training and its validation curve."""
    charts: dict[str, list[Line]] = {}
    for name, curve in curves.items():
        pairs = zip(curve.steps, curve.values, strict=True)
        points = tuple(pair for pair in pairs if math.isfinite(pair[1]))
        if name.startswith("val_"):
            line = Line("validation", ORANGE, points, dotted=True)
        else:
            line = Line("train", BLUE, points)
        if points:
            charts.setdefault(name.removeprefix("val_"), []).append(line)
    return dict(list(charts.items())[:MOST_CHARTS])


def grid(charts: Mapping[str, list[Line]], last_step: float | None) -> str:
    drawn = "".join(svg(name, lines, last_step) for name, lines in charts.items())
    return (
        '<div style="display:grid;grid-template-columns:repeat(auto-fill,minmax(250px,1fr));'
        f'gap:4px 16px">{drawn}</div>'
    )


def svg(title: str, lines: list[Line], last_step: float | None) -> str:
    points = [point for line in lines for point in line.points]
    right = max(last_step or 0, *(step for step, _ in points), 1)
    levels = _ticks(min(value for _, value in points), max(value for _, value in points))
    low, high = levels[0], levels[-1]

    def x(step: float) -> float:
        return round(_LEFT + step / right * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (high - value) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [_text(0, 13, shorten(title, 24), "start", 'font-weight="600" font-size="12"')]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}" stroke="{LINE}"/>')
        parts.append(_text(_LEFT - 6, y(level) + 4, _label(level), "end"))
    for step in _ticks(0, right):
        if step <= right and step == int(step):
            parts.append(_text(x(step), _HEIGHT - _BOTTOM + 15, _label(step), "middle"))
    parts.append(_text(x(right / 2), _HEIGHT - 4, "step", "middle"))
    legend = _WIDTH - _RIGHT
    for line in reversed(lines):
        mark = "●" if line.dotted else "━"
        parts.append(_text(legend, 13, f"{mark} {line.label}", "end", f'fill="{line.colour}"'))
        legend -= 6 * len(line.label) + 24
    for line in lines:
        path = "L".join(f"{x(step)} {y(value)}" for step, value in line.points)
        stroke = f'fill="none" stroke="{line.colour}" stroke-linecap="round"'
        parts.append(f'<path d="M{path}" {stroke} stroke-width="1.6" stroke-linejoin="round"/>')
        if (line.dotted and len(line.points) <= 40) or len(line.points) == 1:
            dots = "".join(f"M{x(step)} {y(value)}h0" for step, value in line.points)
            parts.append(f'<path d="{dots}" {stroke} stroke-width="5"/>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by step" '
        f'fill="currentColor" font-size="11" style="width:100%">{"".join(parts)}</svg>'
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
    step = unit * next(factor for factor in (1, 2, 2.5, 5, 10) if unit * factor >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M" if abs(value) >= 1e6 else f"{value / 1e3:g}k"
    return f"{value:.5g}"
