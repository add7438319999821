"""What `advise` returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tpukit.display import Card, Displayable, format_count
from tpukit.hardware.prices import PRICES_DATE
from tpukit.planning.program import Finding
from tpukit.planning.report import format_flops, format_range, format_time, format_usd

Range = tuple[float, float]
_MOST_ROWS = 6


def middle(ends: Range | None) -> float:
    """Unknown comes after everything known."""
    return math.inf if ends is None else math.sqrt(ends[0] * ends[1])


@dataclass(frozen=True, kw_only=True)
class Option:
    """One machine, for the whole of the training."""

    target: str
    """"CPU", or a name that `preflight` takes."""
    accelerator: str
    possible: bool
    reasons: tuple[str, ...]
    condition: str | None = None
    """What must happen first. The figures assume that it has."""
    seconds_range: Range | None = None
    usd_range: Range | None = None
    spot_usd_range: Range | None = None
    fit_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What `fit` needs for the model to fit there, such as sharding="fsdp"."""

    @property
    def figures(self) -> tuple[str, str, str]:
        """The time, the cost on demand and the cost at spot prices."""
        time = format_range(self.seconds_range, format_time)
        if self.usd_range == (0, 0):
            return time, "no rent", "no rent"
        return time, *(
            format_range(each, format_usd) for each in (self.usd_range, self.spot_usd_range)
        )  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True, eq=False)
class Advice(Displayable):
    """Machines for a model and an amount of training. Nothing was compiled or run."""

    _view = "planning_advice"

    options: tuple[Option, ...]
    """The best first, by rent and waiting together; those that are not possible last."""
    verdict: str
    warnings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    steps: int
    batch_size: int
    flops: float
    """Of one step."""

    @property
    def best(self) -> Option:
        return self.options[0]

    @property
    def by_time(self) -> tuple[Option, ...]:
        """The possible options, the fastest first."""
        return tuple(sorted(self._possible, key=lambda each: middle(each.seconds_range)))

    @property
    def by_cost(self) -> tuple[Option, ...]:
        """The possible options, the cheapest on demand first, and those of unknown price last."""
        return tuple(sorted(self._possible, key=lambda each: middle(each.usd_range)))

    @property
    def _possible(self) -> list[Option]:
        return [option for option in self.options if option.possible]

    @property
    def basis(self) -> str:
        return (
            f"{format_count(self.steps, 'step')} of batch {self.batch_size:,}, "
            f"{format_flops(self.flops)} each; list prices of {PRICES_DATE}"
        )

    @property
    def ruled_out(self) -> dict[str, list[str]]:
        """Each reason why some options are not possible, with their names."""
        found: dict[str, list[str]] = {}
        for option in self.options:
            if not option.possible:
                found.setdefault(option.reasons[0], []).append(option.target)
        return found

    def card(self) -> Card:
        rows = [("Training", self.basis), *(("Why", reason) for reason in self.best.reasons)]
        for rank, option in enumerate(self._possible[:_MOST_ROWS], 1):
            time, cost, spot = option.figures
            price = cost if cost == spot == "no rent" else f"cost {cost}, spot {spot}"
            rows.append((f"{rank}. {option.target}", f"{time}; {price}"))
        for reason, names in self.ruled_out.items():
            rows.append(("Not", f"{', '.join(names)}. {reason}"))
        problems = [each.problem("warning") for each in self.warnings]
        problems += [each.problem("note") for each in self.notes]
        return Card(self.verdict, tuple(rows), tuple(problems))
