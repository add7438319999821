"""Two profiles side by side: did the change help, and where?"""

from dataclasses import dataclass

from tpukit.display import Card, Displayable, format_duration, format_number
from tpukit.profiling.result import PARTS, Profile

_NOISE = 1.1  # Two profiles of one step often differ by this much.


@dataclass(frozen=True)
class Comparison(Displayable):
    """See `Profile.compare`."""

    _view = "profile_panel"

    before: Profile
    after: Profile

    @property
    def per_example(self) -> bool:
        """Whether the batch sizes are known and differ, so that steps are not alike."""
        sizes = self.before.batch_size, self.after.batch_size
        return None not in sizes and sizes[0] != sizes[1]

    def cost(self, profile: Profile) -> dict[str, float] | None:
        """The seconds of a step, or of an example, by part, and with any recompiling."""
        if not profile.step_seconds:
            return None
        seconds = profile.step_seconds / self._examples(profile)
        parts = {part: seconds * share for part, share in profile.shares.items() if share}
        if (rest := seconds - sum(parts.values())) > seconds * 1e-6:
            parts["unknown"] = rest
        # A run's clock keeps compiling apart from its steps, and a fix for it must still show.
        if profile.bottleneck == "recompilation" and profile.validation_seconds is not None:
            parts["compile"] = seconds * profile.recompile_share / (1 - profile.recompile_share)
        return parts

    def _examples(self, profile: Profile) -> int:
        return (profile.batch_size or 1) if self.per_example else 1

    @property
    def speedup(self) -> float | None:
        """How many times faster `after` is; by the example, if batch sizes differ."""
        before, after = self.cost(self.before), self.cost(self.after)
        return sum(before.values()) / sum(after.values()) if before and after else None

    @property
    def layers(self) -> tuple[tuple[str, float, float], ...]:
        """Each layer's seconds before and after, the largest change first.

        Not by op: the compiler names those anew. A layer that did not run has 0.
        """
        if not all(each.steps and each.layers for each in (self.before, self.after)):
            return ()
        old, new = (
            {layer.name: layer.seconds / self._examples(each) for layer in each.layers}
            for each in (self.before, self.after)
        )
        rows = [(name, old.get(name, 0.0), new.get(name, 0.0)) for name in old | new]
        return tuple(sorted(rows, key=lambda row: -abs(row[1] - row[2])))

    @property
    def title(self) -> str:
        if (speedup := self.speedup) is None:
            return "Before and after: a step's time is unknown"
        if 1 / _NOISE < speedup < _NOISE:
            return "Before and after: about as fast"
        factor = max(speedup, 1 / speedup)
        times = f"{factor:.1f}" if factor < 20 else f"{factor:,.0f}"
        change = f"{times} times {'faster' if speedup > 1 else 'slower'}"
        return f"Before and after: {change}{', by the example' if self.per_example else ''}"

    def card(self) -> Card:
        def described(profile: Profile) -> dict[str, str]:
            return {
                "Limited by": profile.bottleneck or "unknown",
                "Device": profile.device,
                **dict(profile._facts()),
                "Step": format_duration(profile.step_seconds),
                "Examples/s": format_number(profile.examples_per_second),
                **{part.capitalize(): profile._part(part) for part in PARTS},
            }

        old, new = described(self.before), described(self.after)
        rows = [
            (label, old[label] if old[label] == new[label] else f"{old[label]} → {new[label]}")
            for label in old
            if {old[label], new[label]} != {"unknown"}
        ]
        return Card(self.title, tuple(rows))
