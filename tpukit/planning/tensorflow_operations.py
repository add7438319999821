"""A TensorFlow graph as a list of operations. Private TensorFlow names stay in this file."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels

from tpukit.planning.program import Array, Kind, Oddity, Operation
from tpukit.planning.sources import source_of

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("GatherV2", "GatherNd", "ResourceGather", "TensorListGetItem"), "lookup"),
    **dict.fromkeys(("TensorScatterAdd", "TensorScatterUpdate", "TensorListSetItem"), "update"),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "ArgMax"), "reduction"),
    **dict.fromkeys(("BiasAddGrad", "MaxPool", "AvgPool", "MaxPoolGrad"), "reduction"),
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2", "UnsortedSegmentSum", "Cumsum"), "other"),
    **dict.fromkeys(("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"), "other"),
}
_ODDITIES: dict[str, Oddity] = {
    **dict.fromkeys(("EagerPyFunc", "PyFunc", "PyFuncStateless"), "python"),
    **dict.fromkeys(("Where", "Unique", "UniqueV2", "UniqueWithCounts"), "dynamic"),
    "DynamicPartition": "dynamic",
}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PLUMBING = ("Const", "Placeholder", "NoOp")


def operations_of(graph: Any) -> tuple[Operation, ...]:
    return tuple(_inline(graph, {}))


def _array(arrays: dict[str, Array], tensor: Any) -> Array:
    if tensor.name not in arrays:
        sizes = tensor.shape.as_list() if tensor.shape.rank is not None else []
        numeric = tensor.dtype.is_numeric or tensor.dtype.is_bool
        shape = tuple(1 if size is None else size for size in sizes)
        arrays[tensor.name] = Array(shape, tensor.dtype.name, tensor.dtype.size if numeric else 0)
    return arrays[tensor.name]


def _graph_of(op: Any, attribute: str) -> Any:
    return op.graph._get_function(op.get_attr(attribute).name).graph


def _live(graph: Any) -> list[Any]:
    """Gradients are built for every input of an op, and those that nothing uses are never run."""
    needed = {tensor.op for tensor in graph.outputs}
    for op in graph.get_operations()[::-1]:
        if op in needed or op.op_def.is_stateful:
            needed |= {op, *op.control_inputs, *(tensor.op for tensor in op.inputs)}
    return [op for op in graph.get_operations() if op in needed and op.type not in _PLUMBING]


def _inline(graph: Any, arrays: dict[str, Array]) -> Iterator[Operation]:
    for op in _live(graph):
        reads = tuple(_array(arrays, tensor) for tensor in op.inputs)
        if op.type in _CALLS:
            body = _graph_of(op, "f")
            own = {tensor.name: read for tensor, read in zip(body.inputs, reads, strict=False)}
            yield from _inline(body, own)
            for tensor, result in zip(op.outputs, body.outputs, strict=False):
                arrays[tensor.name] = _array(own, result)
        else:
            yield _operation(op, reads, tuple(_array(arrays, tensor) for tensor in op.outputs))


def _operation(op: Any, reads: tuple[Array, ...], writes: tuple[Array, ...]) -> Operation:
    make = partial(Operation, op.type, reads=reads, writes=writes, source=partial(_source, op))
    if op.type in ("While", "StatelessWhile"):
        return make("nest", inner=operations_of(_graph_of(op, "body")), repeats=_trips(op))
    if op.type in ("If", "StatelessIf", "Case", "StatelessCase"):
        return make("nest", inner=_branches(op))
    if is_custom(op.type):
        flops, sides = _guess_product(reads, writes)
        gpu = bool({"GPU", "DEFAULT"} & _devices(op.type))
        kind: Kind = "matrix" if flops else "other"
        return make(
            kind, flops=flops, sides=sides, oddity="custom", runs_on_gpu=gpu, falls_back=True
        )
    if product := _product(op, reads, writes):
        return make("matrix", flops=product[0], sides=product[1])
    if op.type == "ResourceGather":  # Its first input is a handle, which hides the table's shape.
        table = _variable(op)
        return make("lookup", reads=(table, *reads[1:]))
    oddity = _ODDITIES.get(op.type)
    strings = any(array.dtype == "string" for array in reads + writes)
    if oddity is None and strings and op.type not in ("Assert", "Identity"):
        oddity = "string"
    return make(_KINDS.get(op.type, "other" if oddity else "elementwise"), oddity=oddity)


def _variable(op: Any) -> Array:
    handle = op.inputs[0]._handle_data
    shape = tf.TensorShape(handle.shape_and_type[0].shape) if handle else []
    dtype = op.outputs[0].dtype
    return Array(tuple(size or 1 for size in shape), dtype.name, dtype.size)


def _branches(op: Any) -> tuple[Operation, ...]:
    """The heaviest counts. The others are there for the op check."""
    if "If" in op.type:
        graphs = [_graph_of(op, name) for name in ("then_branch", "else_branch")]
    else:
        graphs = [op.graph._get_function(each.name).graph for each in op.get_attr("branches")]
    bodies = sorted(map(operations_of, graphs), key=lambda ops: -sum(each.flops for each in ops))
    source = partial(_source, op)
    skipped = (Operation(op.type, "nest", (), (), source, inner=b, repeats=0) for b in bodies[1:])
    return (*bodies[0], *skipped)


def _constant(tensor: Any) -> int | None:
    op = tensor.op
    if op.type in ("While", "StatelessWhile") and tensor.value_index == 0:  # Its count of trips.
        return _trips(op)
    if op.type in ("While", "StatelessWhile") and tensor.value_index == 1:  # Its most trips.
        return _constant(op.inputs[1])
    value = tf.get_static_value(tensor)
    return int(value) if value is not None and not value.shape else None


def _trips(loop: Any) -> int | None:
    """The least of the limits in a loop's condition, for counters that rise by one."""
    condition = _graph_of(loop, "cond")
    given = dict(zip((each.name for each in condition.inputs), loop.inputs, strict=False))
    limits = []
    for op in condition.get_operations():
        if op.type == "Less" and op.inputs[0].dtype.is_integer:
            start, stop = (_constant(given.get(each.name, each)) for each in op.inputs)
            if start is not None and stop is not None and stop >= start:
                limits.append(stop - start)
    return min(limits, default=None)


def _product(op: Any, reads: Any, writes: Any) -> tuple[float, tuple[int, int]] | None:
    if "MatMul" in op.type and len(reads) == 2 and len(reads[0].shape) >= 2:
        turned = op.get_attr("transpose_a" if "transpose_a" in op.node_def.attr else "adj_x")
        summed = reads[0].shape[-2 if turned else -1]
        return 2 * writes[0].size * summed, (summed, min(writes[0].shape[-2:], default=1))
    if op.type == "Einsum" and len(reads) == 2:
        given, result = op.get_attr("equation").decode().split("->")
        before, _, after = given.split(",")[0].partition("...")
        sizes = dict(zip(before, reads[0].shape, strict=False))
        sizes |= dict(zip(after[::-1], reads[0].shape[::-1], strict=False))
        summed = math.prod(size for letter, size in sizes.items() if letter not in result)
        side = min(array.size for array in reads) // summed
        return 2 * writes[0].size * summed, (summed, max(1, side))
    if op.type.startswith(("Conv2D", "Conv3D", "DepthwiseConv2d")) or op.type == "Conv":
        kernel = writes[0] if "BackpropFilter" in op.type else reads[1]
        image = reads[2] if "Backprop" in op.type else writes[0]
        features = math.prod(kernel.shape[-2 if "Depthwise" in op.type else -1 :])
        summed = kernel.size // features
        return 2 * image.size * summed, (summed, 1 if "Depthwise" in op.type else features)
    return None


def _guess_product(reads: Any, writes: Any) -> tuple[float, tuple[int, int]]:
    """An unknown op whose shapes are those of a matrix product is taken to work as hard as one."""
    matrices = [array for array in reads if len(array.shape) >= 2]
    if len(matrices) < 2:
        return 0, (1, 1)
    left, right = sorted(matrices, key=lambda array: -array.size)[:2]
    result = writes[0] if writes and writes[0].shape else None
    for summed in set(left.shape[-2:]) & set(right.shape[-2:]):
        sides = left.size // summed, right.size // summed
        stacked = math.prod(left.shape[:-2]) if left.shape[:-2] == right.shape[:-2] else 1
        size = sides[0] * sides[1] // stacked
        if summed > 1 and (result is None or (result.size in (size, 1) and len(result.shape) > 1)):
            return 2 * size * summed, (summed, min(sides))
    return 0, (1, 1)


def is_custom(name: str) -> bool:
    """Whether a library that the user loaded defines this op."""
    return not hasattr(tf.raw_ops, name) and not name.startswith(("_", "Xla"))


def _devices(name: str) -> set[str]:
    return {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(name).kernel}


def lacks_xla_kernel(operation: Operation) -> bool:
    """Known only once XLA has been asked for something, which registers its kernels."""
    return operation.kind != "nest" and "XLA_CPU_JIT" not in _devices(operation.name)


def _source(op: Any) -> str | None:
    return source_of((frame.filename, frame.lineno) for frame in list(op.traceback or ())[::-1])


def pipeline_oddities(dataset: Any) -> list[str]:
    """The custom ops and the Python in a `tf.data` pipeline."""
    found: dict[str, None] = {}
    pending = [dataset]
    while pending:
        stage = pending.pop()
        pending += stage._inputs()
        for function in stage._functions():
            operations = operations_of(function.function.graph)
            found |= {each.name: None for each in operations if each.oddity in ("custom", "python")}
    return list(found)
