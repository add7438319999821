"""Results as static pictures, which survive in a saved notebook and on GitHub."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tpukit.display import format_number, format_seconds
from tpukit.profiling import Profile
from tpukit.training import Evaluation
from tpukit.training.progress import Progress
from tpukit.widgets.canvas import headed
from tpukit.widgets.charts import Line, metric_lines
from tpukit.widgets.style import BLUE, GREEN, INK, ORANGE, shorten

_LINE_CHARACTERS = 112
_MOST_CLASSES = 20
_SHADES = LinearSegmentedColormap.from_list("tpukit", [to_rgba(BLUE, 0.04), to_rgba(BLUE, 1)])


def summary(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Labelled facts, several to a line."""
    lines: list[str] = []
    for label, value in rows:
        fact = f"{shorten(label, 30)}: {value}"
        if lines and len(lines[-1]) + len(fact) + 5 <= _LINE_CHARACTERS:
            lines[-1] += f"     {fact}"
        else:
            lines.append(fact)
    return lines[:8]


def draw_run(progress: Progress, figure: Figure) -> None:
    card, charts = progress.card(), metric_lines(progress.curves)
    rows = math.ceil(len(charts) / 2)
    body = headed(figure, card.title, summary(card.rows), max(2.2 * rows, 0.05))
    for number, (name, lines) in enumerate(charts.items(), 1):
        axes = body.add_subplot(rows, min(2, len(charts)), number)
        draw_lines(axes, name, lines)
        if progress.best_step is not None:
            axes.axvline(progress.best_step, color=INK, linestyle=":", linewidth=1, label="best")
        axes.legend()


def draw_lines(axes: Any, title: str, lines: list[Line]) -> None:
    for line in lines:
        dots = (line.dotted and len(line.points) <= 40) or len(line.points) == 1
        steps, values = zip(*line.points, strict=True)
        marker = "o" if dots else ""
        axes.plot(steps, values, color=line.colour, label=line.label, marker=marker, ms=3, lw=1.3)
    axes.set(title=shorten(title, 40), xlabel="step", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")


def draw_evaluation(result: Evaluation, figure: Figure) -> None:
    card = result.card()
    body = headed(figure, card.title, summary(card.rows), 3.4)
    left, right = body.subfigures(1, 2)
    if result.classes is None:
        _draw_residuals(result, left.add_subplot(), right.add_subplot())
    else:
        _draw_confusion(result, result.classes, left.add_subplot())
        _draw_mistakes(result, result.classes, right)


def _draw_confusion(result: Evaluation, classes: Sequence[str], axes: Any) -> None:
    assert result.labels is not None
    assert result.predictions is not None
    wrong = result.labels != result.predictions
    involved = np.concatenate([result.labels[wrong], result.predictions[wrong]])
    errors = np.bincount(involved, minlength=len(classes))
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    counts = np.array(
        [
            np.bincount(result.predictions[result.labels == row], minlength=len(classes))[shown]
            for row in shown
        ]
    )
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(np.sqrt(shares), cmap=_SHADES, vmin=0, vmax=1)  # The root shows small shares.
    size = min(8.5, 250 / len(shown) / max(3, len(str(counts.max()))))
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else INK
        text = str(counts[row, column])
        axes.text(column, row, text, ha="center", va="center", color=colour, size=size)
    names = [shorten(classes[number], 12) for number in shown]
    slanted = {"rotation": 45, "ha": "right"} if max(map(len, names)) * len(names) > 32 else {}
    axes.set_xticks(range(len(names)), names, **slanted)
    axes.set_yticks(range(len(names)), names)
    part = f", the {len(shown)} most confused" if len(shown) < len(classes) else ""
    axes.set(title=f"Confusion{part}", xlabel="predicted", ylabel="true")
    axes.spines[:].set_visible(False)


def is_image(x: Any) -> bool:
    shape = np.shape(x)
    return len(shape) == 3 and shape[-1] in (1, 3, 4) and min(shape[:2]) > 1


def _draw_mistakes(result: Evaluation, classes: Sequence[str], figure: Any) -> None:
    assert result.mistakes is not None
    assert result.labels is not None
    assert result.predictions is not None
    assert result.confidence is not None
    worst = result.mistakes[:12]
    title = "Most confident mistakes (true → predicted)" if len(worst) else "No mistakes"
    figure.suptitle(title, x=0.03, ha="left", size=9, weight="bold")
    images = result.data is not None and is_image(result.data[0].get("x"))
    for place, row in enumerate(worst):
        true, predicted = classes[result.labels[row]], classes[result.predictions[row]]
        sure = f"{result.confidence[row]:.0%}"
        if images and result.data is not None:
            axes = figure.add_subplot(3, 4, place + 1)
            image = result.data[row]["x"].astype(np.float32)
            if image.min() < 0 or image.max() > 1:
                image = (image - image.min()) / (np.ptp(image) or 1)
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            gap = "\n" if len(true) + len(predicted) > 8 else " "
            caption = f"{shorten(true, 12)}{gap}→ {shorten(predicted, 8)} {sure}"
            axes.set_title(caption, size=7, weight="normal", loc="center", pad=2)
            axes.set_axis_off()
        else:
            line = f"example {row}:  {shorten(true, 14)} → {shorten(predicted, 14)}, {sure}"
            figure.text(0.03, 0.86 - 0.068 * place, line)


def _draw_residuals(result: Evaluation, left: Any, right: Any) -> None:
    assert result.labels is not None
    assert result.predictions is not None
    stride = math.ceil(result.count / 5000)  # More dots would only hide one another.
    true, predicted = result.labels[::stride], result.predictions[::stride]
    part = f" (1 in {stride})" if stride > 1 else ""
    left.axline((true[0], true[0]), slope=1, color=INK, linewidth=0.8)
    left.scatter(true, predicted, s=9, color=BLUE, alpha=0.6, linewidths=0)
    left.set(title=f"Predicted against true{part}", xlabel="true", ylabel="predicted")
    right.axhline(0, color=INK, linewidth=0.8)
    right.scatter(predicted, true - predicted, s=9, color=BLUE, alpha=0.6, linewidths=0)
    right.set(title=f"Residuals{part}", xlabel="predicted", ylabel="true − predicted")


def draw_profile(profile: Profile, figure: Figure) -> None:
    advice = [line for text in profile.advice for line in textwrap.wrap(text, _LINE_CHARACTERS)]
    body = headed(figure, profile.card().title, advice, 1.65)
    left, right = body.subplots(1, 2)
    step = {
        "device": profile.device_seconds,
        "input wait": profile.input_seconds,
        "host": profile.host_seconds,
    }
    rate = profile.batch_size and format_number(profile.batch_size / profile.step_seconds)
    title = f"One step: {format_seconds(profile.step_seconds)}"
    _draw_bars(left, title + (f", {rate} examples/s" if rate else ""), step, "ms", 1e3)
    whole = {
        "steps": profile.step_seconds * profile.steps,
        "compile": profile.compile_seconds,
        "validation": profile.validation_seconds,
    }
    _draw_bars(right, f"The run: {format_seconds(sum(whole.values()))}", whole, "seconds", 1)


def _draw_bars(axes: Any, title: str, seconds: dict[str, float], unit: str, scale: float) -> None:
    total = sum(seconds.values())
    lengths = [value * scale for value in seconds.values()]
    bars = axes.barh(list(seconds), lengths, height=0.62, color=[BLUE, ORANGE, GREEN])
    labels = [f"{format_seconds(value)} ({value / total:.0%})" for value in seconds.values()]
    axes.bar_label(bars, labels, padding=4)
    axes.set(title=title, xlabel=unit, xlim=(0, max(lengths) * 1.6))
    axes.invert_yaxis()
