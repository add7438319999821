"""Reading a compiled TPU program's text: its cycles, its collectives and its padding."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tpukit.hardware import Chip
from tpukit.hardware.details import details_of

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,<=]*)\](?:\{([\d,]*)(?::([^}]*))?\})?")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
# For a plain sum of two arrays, the compiler's cycles imply half of a v3's bandwidth, but a quarter
# of a v6e's. Such work is given half on every chip, within limits, as it may also be arithmetic.
_STREAMING_SHARE, _MOST_DISCOUNT = 0.5, 0.45
_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "while", "conditional"}


@dataclass(frozen=True)
class Laid:
    """An array as the compiler has laid it out."""

    shape: tuple[int, ...]
    text: str
    plain_bytes: int
    padded_bytes: int
    on_chip: bool
    """In the fast memory beside the cores, and so no traffic."""


@dataclass(frozen=True)
class Collective:
    """All of one kind in a step."""

    kind: str
    count: int
    payload_bytes: int
    """Their arrays' whole sizes, added up."""


@dataclass(frozen=True)
class Compiled:
    """One device's part of one step."""

    seconds: float
    """The compiler's own estimate of each piece, added up."""
    traffic_bytes: float
    collectives: tuple[Collective, ...]
    padding_bytes: int
    """Of the program's arguments."""
    most_padded: Laid | None
    """The array in the main memory that loses most bytes to padding."""


@dataclass(frozen=True)
class _Instruction:
    name: str
    arrays: tuple[Laid, ...]
    opcode: str
    rest: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    def attribute(self, name: str) -> str | None:
        found = re.search(rf"\b{name}=%?([\w.-]+)", self.rest)
        return found[1] if found else None


def arrays_in(text: str) -> Iterator[Laid]:
    for dtype, sizes, order, layout in _ARRAY.findall(text):
        shape = tuple(map(int, re.findall(r"\d+", sizes)))
        bits = 8 if dtype == "pred" else int(re.search(r"\d+", dtype)[0])  # type: ignore[index]
        # The last axes in the layout's order, not the array's, are rounded up to the tile.
        axes = [shape[int(axis)] for axis in order.split(",") if axis][::-1] or list(shape)
        if tiles := re.search(r"T((?:\([\d,*]+\))+)", layout):
            for tile in re.findall(r"\(([\d,*]+)\)", tiles[1]):
                sides = [int(side) if side != "*" else 1 for side in tile.split(",")]
                axes = [1] * (len(sides) - len(axes)) + axes
                for back, side in enumerate(sides[::-1], 1):
                    axes[-back] = math.ceil(axes[-back] / side) * side
        stored = re.search(r"E\((\d+)\)", layout)
        yield Laid(
            shape,
            f"{dtype}[{sizes}]",
            math.prod(shape) * bits // 8,
            math.prod(axes) * (int(stored[1]) if stored else bits) // 8,
            "S(" in layout,
        )


def _parse(text: str) -> tuple[dict[str, list[_Instruction]], str]:
    computations: dict[str, list[_Instruction]] = {}
    entry, current = "", []
    for line in text.splitlines():
        if line.endswith("{") and (head := re.match(r"(ENTRY )?%?([\w.-]+) \(", line)):
            current = computations[head[2]] = []
            entry = head[2] if head[1] else entry
        elif found := _INSTRUCTION.match(line):
            current.append(_Instruction(found[1], tuple(arrays_in(found[2])), found[3], found[4]))
    return computations, entry


@dataclass
class _Reader:
    computations: dict[str, list[_Instruction]]
    bytes_per_cycle: float
    cycles: float = 0
    traffic: float = 0
    counts: Counter[str] = field(default_factory=Counter)
    payloads: Counter[str] = field(default_factory=Counter)
    most_padded: Laid | None = None

    def read(self, name: str, times: float, unknown_trips: int) -> None:
        results = {each.name: each.arrays for each in self.computations[name]}
        channels: set[str] = set()
        for each in self.computations[name]:
            if each.opcode == "while":
                trips = self._trips(each)
                self.read(str(each.attribute("body")), times * (trips or unknown_trips), 1)
            elif each.opcode == "conditional":
                self.read(max(self._branches(each), key=self._own_cycles), times, 1)
            elif each.opcode == "call":
                self.read(str(each.attribute("to_apply")), times, unknown_trips)
            elif each.opcode not in _FREE:
                self._count_collectives(each, name, results, times, channels)
                self._count_time(each, results, times)

    def _count_time(
        self, each: _Instruction, results: dict[str, tuple[Laid, ...]], times: float
    ) -> None:
        if not (cycles := _cycles(each)):
            return
        read = [array for operand in each.operands for array in results.get(operand, ())]
        moved = sum(array.padded_bytes for array in (*read, *each.arrays) if not array.on_chip)
        streaming = moved / self.bytes_per_cycle
        if not self._multiplies(each):
            cycles = min(cycles, max(streaming / _STREAMING_SHARE, cycles * _MOST_DISCOUNT))
        self.cycles += times * cycles
        # A slice names its whole operand, but can move no more than its time allows.
        self.traffic += times * min(streaming, cycles) * self.bytes_per_cycle
        stored = [array for array in each.arrays if not array.on_chip]
        self.most_padded = max(
            filter(None, [self.most_padded, *stored]),
            key=lambda array: array.padded_bytes - array.plain_bytes,
            default=None,
        )

    def _multiplies(self, each: _Instruction) -> bool:
        """A TPU's matrix products are all written as convolutions."""
        body = self.computations.get(str(each.attribute("calls")), [])
        return each.opcode == "convolution" or any(map(self._multiplies, body))

    def _count_collectives(
        self,
        each: _Instruction,
        within: str,
        results: dict[str, tuple[Laid, ...]],
        times: float,
        channels: set[str],
    ) -> None:
        if (called := each.attribute("calls")) in self.computations:
            body = self.computations[str(called)]
            inner = {part.name: part.arrays for part in body}
            for part in body:
                self._count_collectives(part, str(called), inner, times, channels)
        kind = each.opcode.removesuffix("-start")
        # One that overlaps other work is written out in each fusion that it overlaps.
        channel = f"{kind} {each.attribute('channel_id')} {[a.text for a in each.arrays]}"
        if kind not in _COLLECTIVES or ("chain_id" in each.rest and channel in channels):
            return
        channels.add(channel)
        given = sum(a.plain_bytes for operand in each.operands for a in results.get(operand, ()))
        made = sum(array.plain_bytes for array in each.arrays)
        if kind == "all-gather":
            given = made - given if each.opcode != kind else made
        kind = "reduce-scatter" if within.startswith("all-reduce-scatter") else kind
        self.counts[kind] += times  # type: ignore[assignment]
        self.payloads[kind] += times * given  # type: ignore[assignment]

    def _trips(self, loop: _Instruction) -> int | None:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        condition = self.computations[str(loop.attribute("condition"))]
        constants = {each.name: each.rest for each in condition if each.opcode == "constant"}
        limits = [
            int(limit[0])
            for each in condition
            if each.opcode == "compare" and "direction=LT" in each.rest
            if (limit := re.match(r"\d+(?=\))", constants.get(each.operands[1], "")))
        ]
        return min(limits, default=None)

    def _branches(self, conditional: _Instruction) -> list[str]:
        listed = re.search(r"branch_computations=\{(.*?)\}", conditional.rest)
        if listed:
            return re.findall(r"[\w.-]+", listed[1])
        return [str(conditional.attribute(f"{side}_computation")) for side in ("true", "false")]

    def _own_cycles(self, name: str) -> float:
        reader = _Reader(self.computations, self.bytes_per_cycle)
        reader.read(name, 1, 1)
        return reader.cycles


def _cycles(instruction: _Instruction) -> float:
    found = re.search(r'"estimated_cycles":"(\d+)"', instruction.rest)
    return int(found[1]) if found and int(found[1]) < 2**62 else 0  # The largest means unknown.


def read_compiled(text: str, chip: Chip, block_steps: int) -> Compiled:
    """`block_steps` is the length of the outermost loop whose bounds are arguments."""
    computations, entry = _parse(text)
    hertz = details_of(chip).hertz
    reader = _Reader(computations, chip.memory_bytes_per_second / chip.devices / hertz)
    reader.read(entry, 1 / block_steps, block_steps)
    given = [a for each in computations[entry] if each.opcode == "parameter" for a in each.arrays]
    return Compiled(
        seconds=reader.cycles / hertz,
        traffic_bytes=reader.traffic,
        collectives=tuple(
            Collective(kind, math.ceil(count - 1e-9), round(reader.payloads[kind]))
            for kind, count in reader.counts.most_common()
        ),
        padding_bytes=sum(array.padded_bytes - array.plain_bytes for array in given),
        most_padded=reader.most_padded,
    )
