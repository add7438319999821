"""The parts of a profile. None means unknown."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Op:
    """An operation, or all those of a layer.

    Figures are for one device and one step, or for the whole trace if it has no steps.
    """

    name: str
    seconds: float
    share: float
    """Of the time of all ops."""
    calls: float
    kind: str
    """One of "matrix", "collective", "copy", "input" and "other"."""
    operation: str | None = None
    """What the framework calls it, as in "dot_general, backward"."""
    shape: str | None = None
    """Of its result, as in "f32[32,128]"."""
    layer: str | None = None
    source: str | None = None
    """As "file:line", or "In[3]:line" for a cell."""
    code: str | None = None
    """That line, if the op was profiled in this process."""
    flops: float | None = None
    bytes_accessed: float | None = None

    @property
    def place(self) -> str:
        """Its layer and its line, in few words."""
        line = self.source and self.source.replace("\\", "/").rpartition("/")[2]
        return ", ".join(filter(None, (self.layer, line)))


@dataclass(frozen=True)
class Roofline:
    """The most that one device can do."""

    flops_per_second: float
    bytes_per_second: float
    estimated: bool = False
    """A CPU's is, by timing NumPy's matrix product and copy."""

    def limit(self, op: Op) -> str | None:
        """Which of "arithmetic" and "memory" would hold this op back at best."""
        if op.flops is None or not op.bytes_accessed:
            return None
        computing = op.flops / self.flops_per_second
        return "arithmetic" if computing >= op.bytes_accessed / self.bytes_per_second else "memory"


@dataclass(frozen=True)
class Memory:
    """Of the fullest device."""

    peak_bytes: int | None = None
    """As its allocator reported it, or else the sum of `planned`."""
    limit_bytes: int | None = None
    planned: tuple[tuple[str, int], ...] = ()
    """What the compiler set aside for the largest program: arguments, temporaries, outputs."""
    curve: tuple[tuple[float, int], ...] = ()
    """Seconds, and the bytes in use then."""


@dataclass(frozen=True)
class Span:
    """A stretch of the timeline, in seconds from its start."""

    lane: str
    start: float
    end: float
    kind: str
    """An op's kind, or "step" or "compile"."""
    name: str
