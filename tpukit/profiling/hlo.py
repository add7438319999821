"""What a compiled XLA program says of its ops: their source, their FLOPs and their bytes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpukit.profiling.schema import message
from tpukit.profiling.sources import Frame, layer_of, source_of
from tpukit.profiling.trace import Site, kind_of

# By XLA's PrimitiveType. The rest take a byte, or less.
_TYPES = dict(
    enumerate(
        ["pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64"], 1
    )
)
_TYPES |= {15: "c64", 16: "bf16", 18: "c128"}
_ELEMENT_BYTES = {key: int(name.lstrip("subfc")) // 8 for key, name in _TYPES.items() if key > 1}
_MOVES = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "reshape", "broadcast"),
    *("copy", "transpose", "slice", "dynamic-slice", "dynamic-update-slice", "gather", "iota"),
    *("concatenate", "pad", "reverse", "convert", "bitcast-convert"),
}
_UNCOUNTED = {"custom-call", "fft", "sort", "cholesky", "triangular-solve", "ragged-dot"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}


class Program:
    def __init__(self, serialized: bytes) -> None:
        self._proto = message("HloProto").FromString(serialized)
        self._computations = {
            each.id: {instruction.id: instruction for instruction in each.instructions}
            for each in self._proto.hlo_module.computations
        }
        self._named = {
            instruction.name: (instruction, peers)
            for peers in self._computations.values()
            for instruction in peers.values()
        }
        self._users = {
            peers[number].name: instruction
            for instruction, peers in self._named.values()
            for number in instruction.operand_ids
            if number in peers
        }
        self.op_names = self._named.keys()

    def argument_shapes(self) -> list[tuple[int, ...]]:
        entry = self._computations[self._proto.hlo_module.entry_computation_id].values()
        return [tuple(each.shape.dimensions) for each in entry if each.opcode == "parameter"]

    def planned_bytes(self) -> dict[str, int]:
        """The buffers of one device. An output that reuses a donated argument counts once."""
        parts = dict.fromkeys(("arguments", "temporaries", "outputs"), 0)
        for buffer in self._proto.buffer_assignment.buffer_allocations:
            if not buffer.color and not buffer.is_thread_local:  # A colour is another memory.
                result = "outputs" if buffer.maybe_live_out else "temporaries"
                parts["arguments" if buffer.is_entry_computation_parameter else result] += (
                    buffer.size
                )
        return parts if any(parts.values()) else {}

    def explained(self, site: Site) -> Site:
        """Fill in what the program knows of the op with this name."""
        if site.name not in self._named:
            return site
        outer, peers = self._named[site.name]
        parts = list(self._parts(outer, peers))
        kinds = [kind_of(part.custom_call_target or part.opcode) for part, _ in parts]
        # A fusion is known by its costliest part.
        main = next((kind for kind in ("collective", "matrix") if kind in kinds), None)
        site.kind = main or kind_of(outer.opcode)
        leading = [part for (part, _), kind in zip(parts, kinds, strict=True) if kind == main]
        for part in (*leading, outer, *(part for part, _ in reversed(parts)), *self._heirs(outer)):
            if part.metadata.op_name:
                stack = self._stack(part.metadata)
                site.path, site.source = part.metadata.op_name, source_of(stack)
                site.layer = layer_of(site.path, stack)
                break
        result = (outer.shape.tuple_shapes or [outer.shape])[0]
        site.shape = (
            f"{_TYPES.get(result.element_type, '')}[{','.join(map(str, result.dimensions))}]"
        )
        flops = [_flops(part, _operands(part, its_peers)) for part, its_peers in parts]
        site.flops = None if None in flops else sum(filter(None, flops))
        site.bytes_accessed = _bytes_accessed(outer, _operands(outer, peers), parts)
        return site

    def _heirs(self, instruction: Any) -> Iterator[Any]:
        """An op that the compiler added has no source, and takes that of the op that it feeds."""
        for _ in range(3):
            instruction = self._users.get(instruction.name)
            if instruction is None or instruction.opcode in ("tuple", "while", "call"):
                return
            yield instruction

    def _parts(self, instruction: Any, peers: dict[int, Any]) -> Iterator[tuple[Any, Any]]:
        if instruction.opcode not in ("fusion", "async-start", "async-done"):
            yield instruction, peers
            return
        for number in instruction.called_computation_ids:
            for inner in self._computations[number].values():
                yield from self._parts(inner, self._computations[number])

    def _stack(self, metadata: Any) -> list[Frame]:
        index, stack = self._proto.hlo_module.stack_frame_index, list[Frame]()
        number = metadata.stack_frame_id  # All of these count from 1.
        while 0 < number <= len(index.stack_frames) and len(stack) < len(index.stack_frames):
            frame = index.stack_frames[number - 1]
            place = index.file_locations[frame.file_location_id - 1]
            function = index.function_names[place.function_name_id - 1]
            file = index.file_names[place.file_name_id - 1]
            stack.append(Frame(file, place.line, function, (place.end_line, place.end_column)))
            number = frame.parent_frame_id
        if not stack and metadata.source_file:
            end = metadata.source_end_line, metadata.source_end_column
            stack.append(Frame(metadata.source_file, metadata.source_line, end=end))
        return stack


def _operands(instruction: Any, peers: dict[int, Any]) -> list[Any]:
    return [peers[number].shape for number in instruction.operand_ids if number in peers]


def _elements(shape: Any) -> int:
    return math.prod((shape.tuple_shapes[0] if shape.tuple_shapes else shape).dimensions)


def _bytes(shape: Any) -> int:
    if shape.tuple_shapes:
        return sum(map(_bytes, shape.tuple_shapes))
    return _elements(shape) * _ELEMENT_BYTES.get(shape.element_type, 1)


def _bytes_accessed(outer: Any, operands: list[Any], parts: list[tuple[Any, Any]]) -> int:
    """Operands and results, less the parts of them that a slice leaves untouched."""
    total = _bytes(outer.shape) + sum(map(_bytes, operands))
    least = 0
    for part, peers in parts:
        shapes = _operands(part, peers)
        if part.opcode in _PARTIAL_READS and shapes and shapes[0] in operands:
            total -= _bytes(shapes[0]) - _bytes(part.shape)
            least = max(least, 2 * _bytes(part.shape))
        elif part.opcode == "dynamic-update-slice" and shapes[1:] and shapes[0] in operands:
            total -= 2 * _bytes(shapes[0]) - _bytes(shapes[1])
            least = max(least, _bytes(shapes[1]))
    return max(total, least)


def _flops(instruction: Any, operands: list[Any]) -> float | None:
    opcode, written = instruction.opcode, _elements(instruction.shape)
    if opcode in _MOVES:
        return 0
    if len(operands) < len(instruction.operand_ids):
        return None
    if opcode == "dot":
        contracted = instruction.dot_dimension_numbers.lhs_contracting_dimensions
        return 2 * written * math.prod(operands[0].dimensions[axis] for axis in contracted)
    if opcode == "convolution":
        return _convolution_flops(instruction, *operands)
    if instruction.custom_call_target.startswith("__cublas$"):
        result = (instruction.shape.tuple_shapes or [instruction.shape])[0]
        batch = max(1, math.prod(result.dimensions[:-2]))
        # Whatever is transposed, the three sizes multiply to batch³ (m n k)².
        return 2 * math.sqrt(_elements(operands[0]) * _elements(operands[1]) * written / batch)
    if opcode in _UNCOUNTED:
        return None
    if opcode == "scatter":
        return _elements(operands[-1])
    return max([written, *map(_elements, operands[:1])])


def _convolution_flops(instruction: Any, image: Any, kernel: Any) -> float:
    """Taps that fall on padding or between dilated inputs are left out, as XLA leaves them."""
    axes, result = instruction.convolution_dimension_numbers, instruction.shape.dimensions
    flops = 2.0 * math.prod(result) * kernel.dimensions[axes.kernel_input_feature_dimension]
    spatial = axes.input_spatial_dimensions, axes.output_spatial_dimensions
    for window, read, written in zip(instruction.window.dimensions, *spatial, strict=True):
        starts = np.arange(result[written]) * window.stride - window.padding_low
        gap, taps = window.base_dilation, 0
        for tap in range(window.size):
            at = starts + tap * window.window_dilation
            taps += int(((at >= 0) & (at < image.dimensions[read] * gap) & (at % gap == 0)).sum())
        flops *= taps / max(1, result[written])
    return flops
