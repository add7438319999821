"""`advise`: rank machines for a model and an amount of training, from one trace of its step."""

import math
import numbers
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psutil

from tpukit.display import format_bytes
from tpukit.errors import Error, Notice
from tpukit.hardware import CHIPS, Slice, find_slice, slices_of
from tpukit.hardware.prices import WITHOUT_HOST, usd_per_hour
from tpukit.planning import cautions, findings, memory, timing
from tpukit.planning.advice import Advice, Option, middle
from tpukit.planning.checking import estimate_time
from tpukit.planning.demands import Demands, demands_of
from tpukit.planning.program import Blocked, Finding, Program
from tpukit.planning.question import Question
from tpukit.planning.report import BOUNDS, format_time
from tpukit.planning.samples import Samples
from tpukit.planning.waiting import waiting
from tpukit.runtime import detect
from tpukit.runtime.connection import connected
from tpukit.training.fitting import make_recipe
from tpukit.training.schedule import make_schedule

_DEFAULT_STEPS = 10_000
_START_SECONDS = 180  # Getting a machine, installing and compiling.
_PORTED = "once the op has a GPU kernel"


def advise(
    model: Any,
    data: Any,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    optimizer: Any = None,
    learning_rate: Any = None,
    loss: Any = None,
    precision: str = "auto",
    targets: Sequence[str] | None = None,
    prices: Mapping[str, float | tuple[float | None, float | None]] | None = None,
    waiting_usd_per_hour: float = 10,
) -> Advice:
    """Rank this machine's CPU, GPUs and TPUs for training a model, by time and by cost.

    It analyses the step that `fit` would run, and compiles nothing: follow it with `preflight`.

    Args:
        model: This, `data` and the options up to `precision` are as for `fit`.
        steps: How much training; 10,000 steps if neither this nor `epochs` is given.
        targets: The machines to compare, such as `["CPU", "T4", "v5e-8"]`. By default, the
            smallest size of each chip that the model fits, and eight devices of it.
        prices: US dollars for a chip-hour, on demand or as `(on_demand, spot)`, in place of the
            list prices: `{"A100": 3.67, "T4": 0}`.
        waiting_usd_per_hour: What an hour saved is worth to you. `.options` is ranked by this
            and the rent together, so 0 ranks by cost alone.
    """
    recipe = make_recipe(
        optimizer=optimizer,
        learning_rate=learning_rate,
        loss=loss,
        precision=precision,
        sharding="data",
        accumulate=1,
        seed=0,
    )
    worth = _amount("waiting_usd_per_hour", waiting_usd_per_hour)
    chosen = None if targets is None else _targets(targets)
    rates = _prices(prices or {})
    samples = Samples.of(data)
    schedule = make_schedule(
        samples.data,
        batch_size=batch_size,
        epochs=epochs,
        steps=_DEFAULT_STEPS if steps is None and epochs is None else steps,
        replicas=1,
    )
    question = Question(
        subject=model,
        target=find_slice("v5e-1"),
        samples=samples,
        recipe=recipe,
        batch_size=schedule.batch_size,
        mesh={"data": 1} | dict.fromkeys(_other_axes(), 1),
    )
    with waiting("Analysing the step"):
        ranking = _Ranking(_Analysis.of(question), schedule.total_steps, rates)
        options = list(ranking.options(chosen))

    def burden(option: Option) -> tuple[bool, float, float]:
        seconds = middle(option.seconds_range)
        total = middle(option.usd_range) + worth * seconds / 3600 if option.possible else 0
        return not option.possible, total, seconds

    options.sort(key=burden)
    step = ranking.step
    lookups = cautions.lookups(step.program, step.demands)
    return Advice(
        options=tuple(options),
        verdict=_verdict(options, outside=bool(lookups)),
        warnings=(*lookups, *step.warnings, *step.program.notes),
        steps=schedule.total_steps,
        batch_size=schedule.batch_size,
        flops=step.demands.flops,
    )


def _other_axes() -> list[str]:
    """A model may name the axes of the mesh that it was made for."""
    return [
        name for name in getattr(getattr(connected(), "mesh", None), "shape", ()) if name != "data"
    ]


def _amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
        raise Error(f"{name}={value!r} must be a number of US dollars, 0 or more.")
    return float(value)


def _targets(names: Sequence[str]) -> list[Slice | None]:
    """None is the CPU."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise Error('targets= is empty. Name machines, as in ["CPU", "T4", "v5e-8"], or omit it.')
    return list(dict.fromkeys(None if str(n).lower() == "cpu" else find_slice(n) for n in names))


def _prices(given: Mapping[str, Any]) -> dict[str, tuple[float | None, float | None]]:
    """For a chip-hour of each chip: on demand, and spot."""
    rates: dict[str, tuple[float | None, float | None]] = {"CPU": (0, 0)}
    for chip in CHIPS.values():
        one = Slice(chip, (1,))
        rates[chip.name] = usd_per_hour(one), usd_per_hour(one, spot=True)
    if not isinstance(given, Mapping):
        raise Error(f'prices={given!r} must name chips and their prices, as in {{"A100": 3.67}}.')
    for name, price in given.items():
        found = None if str(name).lower() == "cpu" else find_slice(name)
        if found is not None and found.chips > 1 and re.search(r"[-:]\d+$|^\d+\s*x.", str(name)):
            raise Error(f"Prices are for one chip, so name {found.chip.name!r}, not {name!r}.")
        key = "CPU" if found is None else found.chip.name
        pair = price if isinstance(price, tuple | list) and len(price) == 2 else (price, None)
        first, spot = (
            None if each is None else _amount(f"prices[{name!r}]", each) for each in pair
        )
        if pair is not price and first is not None:  # Nobody pays more for spot than on demand.
            listed = rates[key][1]
            spot = first if key == "CPU" or not first else listed and min(listed, first)
        rates[key] = first, spot
    return rates


@dataclass(frozen=True)
class _Analysis:
    question: Question
    program: Program
    demands: Demands
    blockers: dict[str, list[Finding]]
    """By accelerator."""
    warnings: list[Finding]

    @classmethod
    def of(cls, question: Question) -> "_Analysis":
        try:
            program = question.trace()
        except Blocked as blocked:
            raise Error(
                f"fit could not run this step on any machine. {blocked.findings[0]}"
            ) from None
        demands = demands_of(program)
        blockers, cautioned = {}, {}
        for accelerator in ("gpu", "tpu"):
            found, warned = findings.check(
                program.operations, accelerator, timing.custom_share(demands)
            )
            try:
                if not found:
                    program.lower(accelerator)
            except Blocked as blocked:
                found = [each for each in blocked.findings if each.code != "needs-devices"]
            blockers[accelerator] = found
            cautioned |= dict.fromkeys(warned)
        return cls(question, program, demands, blockers, list(cautioned))


@dataclass(frozen=True)
class _Ranking:
    step: _Analysis
    steps: int
    rates: dict[str, tuple[float | None, float | None]]

    def options(self, chosen: list[Slice | None] | None) -> Iterator[Option]:
        if chosen is not None:
            yield from (self._cpu() if each is None else self._option(each) for each in chosen)
            return
        yield self._cpu()
        for chip in CHIPS.values():
            sizes = slices_of(chip)
            first = next((each for each in sizes if self._setup(each)), sizes[0])
            eights = [each for each in sizes if each.devices == 8 and each.chips > first.chips]
            yield self._option(first)
            # Several GPUs that only PCIe joins are seldom worth renting.
            if chip.name not in ("T4", "L4", "H100 PCIe"):
                yield from (self._option(each) for each in eights if self._setup(each))

    def _setup(self, target: Slice) -> memory.Setup | None:
        """The least intrusive way to fit on this target, if there is one."""
        program, rows = self.step.program, self.step.question.batch_size or 0
        if rows % target.devices or (program.framework == "tensorflow" and target.hosts > 1):
            return None
        ways = memory.setups(program, memory.Setup(target, target.devices), rows)
        plain = sorted((way for way in ways if not way.halved), key=lambda way: way.parts)
        return next(
            (way for way in plain if memory.estimate(program, self.step.demands, way).fits), None
        )

    @cached_property
    def _in_float16(self) -> tuple[Program, Demands]:
        """The step for GPUs that lack bfloat16, where "auto" means another precision."""
        if (
            self.step.question.recipe.precision != "auto"
            or self.step.program.precision == "float32"
        ):
            return self.step.program, self.step.demands
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)  # They are about a GPU that may not be chosen.
            program = replace(self.step.question, target=find_slice("T4")).trace()
        return program, demands_of(program)

    def _option(self, target: Slice) -> Option:
        program, demands = self.step.program, self.step.demands
        blockers = [
            *self.step.blockers[target.accelerator],
            *cautions.framework_blockers(program, target),
        ]
        unported = [each for each in blockers if each.code == "no-gpu-kernel"]
        setup = self._setup(target)
        if setup is None or len(blockers) > len(unported):
            reasons = [str(each) for each in blockers if each not in unported] or [
                self._why_not(target)
            ]
            return Option(
                target=target.name,
                accelerator=target.accelerator,
                possible=False,
                reasons=tuple(reasons),
            )
        if target.chip.precision == "float16":
            program, demands = self._in_float16
        _, estimated = estimate_time(program, demands, setup, 1, ported=bool(unported))
        changes = {"sharding": setup.fsdp and "fsdp", "accumulate": setup.parts > 1 and setup.parts}
        needed = {name: value for name, value in changes.items() if value}
        held = memory.estimate(program, demands, setup)
        reasons = [
            *(
                f"{each.message} These figures assume one as fast as a library's."
                for each in unported
            ),
            self._speed(estimated, target),
            f"It needs about {format_bytes(held.peak_bytes)} of a device's {format_bytes(held.limit_bytes)}"
            + (f", with {memory.Remedy(needed, 0)}." if needed else "."),
        ]
        if self.steps * estimated.central < _START_SECONDS:
            reasons.append("Starting the machine, about 3 min, takes longer than the training.")
        if self.rates[target.chip.name][0] is None:
            reasons.append("No price is on record, so it is ranked last: give one with prices=.")
        elif target.chip.name in WITHOUT_HOST:
            reasons.append("The list price leaves out the machine that the GPU is in.")
        option = self._priced(target.name, target, estimated, _START_SECONDS, reasons)
        return replace(option, condition=_PORTED if unported else None, fit_options=needed)

    def _why_not(self, target: Slice) -> str:
        rows = self.step.question.batch_size or 0
        if rows % target.devices:
            return f"A batch of {rows} does not divide among {target.devices} devices."
        if self.step.program.framework == "tensorflow" and target.hosts > 1:
            return "tpukit runs TensorFlow on one host only."
        return "The model does not fit in its memory, however the batch is cut."

    def _speed(self, estimated: timing.Timing, target: Slice) -> str:
        peak = target.chips * target.chip.peak_flops
        used = self.step.demands.flops / peak / middle(estimated.range)
        return (
            f"A step takes about {format_time(middle(estimated.range))}, bound by "
            f"{BOUNDS[estimated.bound]}, and uses {f'{used:.0%}' if used >= 0.01 else 'under 1%'} of the peak rate."
        )

    def _cpu(self) -> Option:
        program, demands = self.step.program, self.step.demands
        widened = program.precision != "float32" and self.step.question.recipe.precision == "auto"
        one = memory.Setup(self.step.question.target, 1)
        needed, has = (
            memory.estimate(program, demands, one).peak_bytes,
            psutil.virtual_memory().total,
        )
        if needed > has:
            reason = (
                f"It needs about {format_bytes(needed)}, and this machine has {format_bytes(has)}."
            )
            return Option(target="CPU", accelerator="cpu", possible=False, reasons=(reason,))
        cores = detect().cpu_cores
        dispatch = timing.dispatch_seconds(program.framework, program.block_steps)
        estimated = timing.on_cpu(demands, cores, dispatch, widened=widened)
        seconds = middle(estimated.range)
        reasons = [f"A step takes about {format_time(seconds)} on this machine's {cores} cores."]
        if self.steps * seconds < _START_SECONDS:
            reasons.append("The training would be over before a rented machine had started.")
        if (share := timing.custom_share(demands)) >= 0.01:
            reasons.append(f"Custom ops take about {share:.0%} of it, judging by their shapes.")
        return self._priced("CPU", None, estimated, 0, reasons)

    def _priced(
        self, name: str, target: Slice | None, step: timing.Timing, start: float, reasons: list[str]
    ) -> Option:
        low, high = (start + self.steps * seconds for seconds in step.range)
        hours = (target.chips if target else 1) / 3600
        usd, spot = (
            None if rate is None else (low * hours * rate, high * hours * rate)
            for rate in self.rates[target.chip.name if target else "CPU"]
        )
        return Option(
            target=name,
            accelerator=target.accelerator if target else "cpu",
            possible=True,
            reasons=tuple(reasons),
            seconds_range=(low, high),
            usd_range=usd,
            spot_usd_range=spot,
        )


def _verdict(options: Sequence[Option], *, outside: bool) -> str:
    best = options[0]
    if not best.possible:
        return "None of these machines can train this model"
    kind = best.accelerator.upper()
    verdict = kind if best.target == "CPU" else f"{kind}: {best.target}"
    if best.condition:
        verdict = f"{kind}, {best.condition}"
    elif best.target == "CPU" and any(option.condition for option in options):
        verdict = f"CPU, for this little training. For more: GPU, {_PORTED}"
    tpus = [option for option in options if option.accelerator == "tpu"]
    if tpus and not any(option.possible for option in tpus):
        verdict += "; not TPU"
    return f"Outside the estimates. A first guess is {verdict}" if outside else verdict
