"""`Profile`: a run's time, divided by cause, with a verdict."""

from dataclasses import dataclass

from tpukit.display import Card, Displayable, format_count, format_number, format_seconds


@dataclass(frozen=True)
class Profile(Displayable):
    """Where the time went. `input_seconds + host_seconds + device_seconds` is `step_seconds`."""

    device: str
    steps: int
    batch_size: int | None
    step_seconds: float
    """The run's mean step, leaving out compilation and validation."""
    input_seconds: float
    """Of each step, spent waiting for data with the device idle."""
    host_seconds: float
    """Of each step, spent in Python with the device idle."""
    device_seconds: float
    """Of each step, spent computing."""
    compile_seconds: float
    """In the whole run."""
    compilations: int
    """One for each shape of batch."""
    validation_seconds: float
    """In the whole run."""

    @property
    def bottleneck(self) -> str:
        """One of "recompilation", "input", "host" and "compute"."""
        if self.compilations > 2 and self.compile_seconds > self.step_seconds * self.steps:
            return "recompilation"
        # The device is the limit only while it is busy for most of the step.
        if self.device_seconds >= 0.7 * self.step_seconds:
            return "compute"
        return "input" if self.input_seconds >= self.host_seconds else "host"

    @property
    def advice(self) -> tuple[str, ...]:
        """What to change, the most useful first."""
        advice = [_ADVICE[self.bottleneck]]
        if self.bottleneck != "recompilation" and (
            self.compile_seconds > self.step_seconds * self.steps
        ):
            advice.append(
                "Compiling took longer than training. It is paid once a run, so it matters less "
                "as runs get longer."
            )
        if self.validation_seconds > self.step_seconds * self.steps:
            advice.append("Validating took longer than training. Raise validate_every.")
        return tuple(advice)

    def card(self) -> Card:
        def share(seconds: float) -> str:
            return f"{format_seconds(seconds)} ({seconds / self.step_seconds:.0%})"

        step = format_seconds(self.step_seconds)
        if self.batch_size:
            step += f", {format_number(self.batch_size / self.step_seconds)} examples/s"
        rows = (
            ("Step", step),
            ("Device", share(self.device_seconds)),
            ("Input wait", share(self.input_seconds)),
            ("Host", share(self.host_seconds)),
            (
                "Compile",
                f"{format_seconds(self.compile_seconds)} in all, for "
                f"{format_count(self.compilations, 'batch shape')}",
            ),
            *(("Advice", line) for line in self.advice),
        )
        return Card(f"Profile on {self.device}: limited by {self.bottleneck}", rows)


_ADVICE = {
    "compute": (
        "The device is busy for most of each step. Only a faster chip, lower precision or a "
        "smaller model will help."
    ),
    "input": (
        "The device waits for data. Do slow per-example work once, ahead of training, and pass "
        "the result as arrays."
    ),
    "host": (
        "The device waits for Python. Use a larger batch_size, and read no result, as with "
        "float(loss), inside the loop."
    ),
    "recompilation": "Each new batch shape compiles again. Pad your batches to a few fixed shapes.",
}


def divide_step(step: float, device: float, waited: float) -> dict[str, float]:
    """Share out a step's wall time, given the device's time alone and the wait for input.

    The device works while the host waits, so only a wait beyond the device's time is a cost.
    """
    device = min(device, step)
    waited = min(waited, step - device)
    return {
        "step_seconds": step,
        "device_seconds": device,
        "input_seconds": waited,
        "host_seconds": max(0.0, step - device - waited),
    }
