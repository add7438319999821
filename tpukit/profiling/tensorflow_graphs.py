"""Source lines and FLOPs for TensorFlow's ops. Its traces lack them, and its live graphs do not."""

import gc
import math
import re
from typing import Any

from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from tpukit.profiling.sources import Frame, layer_of, source_of
from tpukit.profiling.trace import Site, Trace, kind_of


def explain(trace: Trace) -> None:
    nodes = _nodes(trace.functions)
    for site in {event.site for device in trace.devices for event in device.events}:
        if (node := _find(nodes, site.path)) is None:
            continue
        if site.bytes_accessed is None:
            _count(site, node)
        # An op's gradients and constants are named under it, and belong to its layer and line.
        scope = site.path.replace("gradient_tape/", "").rpartition("/")[0]
        if (owner := _find(nodes, scope)) is not None and not re.search(
            "Call|While|If", owner.type
        ):
            node, site.layer = owner, layer_of(scope)
        stack = [Frame(each.filename, each.lineno, each.name) for each in node.traceback or ()]
        site.source = source_of(stack[::-1]) or site.source


def _find(nodes: dict[str, Any], path: str) -> Any:
    """Inlining a function puts its caller's name before the name of each of its nodes."""
    scopes = path.split("/")
    endings = ("/".join(scopes[start:]) for start in range(len(scopes)))
    return next((nodes[name] for name in endings if name in nodes), None)


def _nodes(functions: set[str]) -> dict[str, Any]:
    """Of these functions and those that they call. TensorFlow keeps no list of their graphs."""
    waiting = [
        each
        for each in gc.get_objects()
        if type(each) is AtomicFunction and _name(each) in functions
    ]
    nodes: dict[str, Any] = {}
    seen = set()
    while waiting:
        if (name := _name(function := waiting.pop())) not in seen:
            seen.add(name)
            nodes |= {node.name: node for node in function.graph.get_operations()}
            waiting += function.graph._functions.values()
    return nodes


def _name(function: Any) -> str:
    return function.name.decode() if isinstance(function.name, bytes) else function.name


def _count(site: Site, node: Any) -> None:
    # A product that was fused with its bias and activation has the name of the last of them.
    while site.kind == "matrix" and kind_of(node.type) != "matrix" and node.inputs:
        node = node.inputs[0].op
    tensors = [each for each in (*node.inputs, *node.outputs) if each.dtype.is_floating]
    if not node.outputs or not tensors or None in (each.shape.num_elements() for each in tensors):
        return
    sizes = [each.shape.num_elements() for each in tensors]
    site.bytes_accessed = sum(n * each.dtype.size for n, each in zip(sizes, tensors, strict=True))
    if "MatMul" in node.type and len(sizes) == 3:
        transposed = node.get_attr("adj_x" if "Batch" in node.type else "transpose_a")
        site.flops = 2 * sizes[2] * tensors[0].shape[-2 if transposed else -1]
    elif node.type.startswith(("Conv2D", "Conv3D")) and len(sizes) == 3:
        # Where the filter and the forward result are, among the tensors of each pass.
        kernel, result = (
            (2, 1) if "Filter" in node.type else (0, 1) if "Input" in node.type else (1, 2)
        )
        site.flops = 2 * sizes[result] * math.prod(tensors[kernel].shape[:-1])
    elif site.kind != "matrix":
        site.flops = max(sizes)
