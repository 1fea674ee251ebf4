"""Each primitive in ONNX's operations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.interop.onnx.elementwise import write_elementwise
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ops.dims import is_known
from jitnet.ops.nodes import Node
from jitnet.ops.primitives import arrangement, indices, maps, products, reductions, sources

_FAR = 2**62  # as the bound of a slice: beyond that end


def write_primitive(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> str:
    primitive, x = node.layer, inputs[0] if inputs else ""
    match primitive:
        case sources.Constant():
            return g.constant(primitive.value)
        case sources.Read():
            return g.constant(primitive.parameter.value)
        case sources.Uniform():
            return g("RandomUniformLike", x, low=2.0**-24)
        case sources.Count():
            return g.as_floats(
                g("ReduceProd", g("Gather", g("Shape", x), np.array(primitive.counted, int)), keepdims=0)
            )
        case sources.Leading() | sources.Spanning():
            return g.zeros(g.constant(_shape(g, node, inputs)))
        case sources.Positions():
            return g("Expand", g.as_floats(_positions(g, x, primitive.axis, len(node._dims))), _shape(g, node, inputs))
        case maps.Map() | maps.Activate():
            return write_elementwise(g, primitive, *inputs)
        case maps.StopGradient() | maps.Shortcut() | reductions.SharedAmongLargest():
            return x
        case indices.CheckedIndices():
            return _checked_indices(g, primitive, *inputs)
        case reductions.Sum():
            return g("ReduceSum", x, list(range(primitive.first, primitive.last)))
        case reductions.Maximum():
            return _maximum(g, x, list(range(primitive.first, primitive.last)))
        case reductions.RunningSum():
            return g("CumSum", x, primitive.axis, reverse=int(primitive.backwards))
        case reductions.Softmax():
            return g("LogSoftmax" if primitive.gives_logarithm else "Softmax", x, axis=-1)
        case products.MatMul():
            sides = zip(inputs, node.inputs, (primitive.swaps_left, primitive.swaps_right), strict=True)
            return g("MatMul", *(_swapped(g, each, len(own._dims)) if swaps else each for each, own, swaps in sides))
        case products.Outer():
            left, right = (g("Flatten", each, axis=-1) for each in inputs)
            return g("MatMul", _swapped(g, left, 2), right)
    return _rearranged(g, node, inputs)


def _rearranged(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> str:
    primitive, x, rank = node.layer, inputs[0], len(node._dims)
    match primitive:
        case arrangement.Reshape():
            return g("Reshape", x, _shape(g, node, inputs))
        case arrangement.Broadcast():
            return g("Expand", x, _shape(g, node, inputs))
        case arrangement.Transpose():
            return g("Transpose", x, perm=primitive.order)
        case arrangement.Slice() | arrangement.Part():
            return _part(g, primitive, x, inputs[1:])
        case arrangement.Pad():
            return padded(g, x, primitive.axis, primitive.before, primitive.after)
        case arrangement.Concatenate():
            return g("Concat", *inputs, axis=primitive.axis)
        case arrangement.Unslice():
            axis = primitive.part.axis
            places = _part(g, primitive.part, _positions(g, inputs[1], axis, rank), inputs[2:])
            return _scattered(g, x, _cells(g, inputs[1], places, axis), inputs[1])
        case indices.Take():
            return g("Gather", g("Reshape", x, [-1]), _cells(g, x, g.as_integers(inputs[1]), primitive.axis))
    assert isinstance(primitive, indices.Scatter), primitive
    return _scattered(g, x, _cells(g, inputs[2], g.as_integers(inputs[1]), primitive.axis), inputs[2])


def padded(g: OnnxGraph, x: str, axis: int, before: int, after: int) -> str:
    """With zeros. onnxruntime's optimizer misreads the axes of ONNX's own Pad, and some releases fold it into pools."""

    def zeros(count: int) -> list[str]:
        if not count:
            return []
        return [g.zeros(g("Concat", g("Shape", x, end=axis), [count], g("Shape", x, start=axis + 1), axis=0))]

    return g("Concat", *zeros(before), x, *zeros(after), axis=axis) if before or after else x


def _maximum(g: OnnxGraph, x: str, axes: list[int]) -> str:
    """ReduceMax may pass over NaN. A sum of absolute values is NaN only if one of them is."""
    return g("Where", g("IsNaN", g("ReduceL1", x, axes)), math.nan, g("ReduceMax", x, axes))


def _checked_indices(g: OnnxGraph, check: indices.CheckedIndices, x: str, table: str) -> str:
    size = g.as_floats(g("Squeeze", g.size(table, check.axis)))
    is_inside = g("And", g("GreaterOrEqual", x, g("Neg", size) if check.from_end else 0.0), g("Less", x, size))
    message = check.message.replace("{range}", "within range").replace(", got {found}", "")
    return g.checked(x, g("And", is_inside, g("Equal", g("Floor", x), x)), message)


def _shape(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> Any:
    """For a result whose sizes are known, or else those of its operands."""
    if all(map(is_known, node._dims)):
        return np.array(node._dims, int)
    sizes: list[Any] = []
    for axis in node.layer.axes(*(source._dims for source in node.inputs)):
        unknown = [
            (inputs[operand], own) for operand, own in axis.sources if not is_known(node.inputs[operand]._dims[own])
        ]
        sizes.append(g.size(*unknown[0]) if unknown else [axis.size])
    return g("Concat", *sizes, axis=0)


def _swapped(g: OnnxGraph, x: str, rank: int) -> str:
    return g("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _positions(g: OnnxGraph, x: str, axis: int, rank: int) -> str:
    line = g("Range", 0, g("Squeeze", g.size(x, axis)), 1)
    return g("Reshape", line, [-1 if each == axis else 1 for each in range(rank)])


def _part(g: OnnxGraph, part: arrangement.Slice | arrangement.Part, x: str, neighbours: Sequence[str]) -> str:
    if isinstance(part, arrangement.Slice):
        end = _FAR if part.step > 0 else -_FAR
        bounds = -end if part.start is None else part.start, end if part.stop is None else part.stop
        return g("Slice", x, *([each] for each in (*bounds, part.axis, part.step)))
    stop: Any = [0]
    for each in neighbours:
        start, stop = stop, g("Add", stop, g.size(each, part.axis))
    return g("Slice", x, start, stop, [part.axis])


def _cells(g: OnnxGraph, table: str, places: str, axis: int) -> str:
    """Where in the flat table lie the cells at these places along an axis. ONNX's own gathers do not broadcast."""
    every = g("Reshape", g("Range", 0, g("Size", table), 1), g("Shape", table))
    stride = g("ReduceProd", g("Concat", g("Shape", table, start=axis + 1), [1], axis=0))
    return g("Add", g("Slice", every, [0], [1], [axis]), g("Mul", g("Mod", places, g.size(table, axis)), stride))


def _scattered(g: OnnxGraph, values: str, cells: str, like: str) -> str:
    flat = (
        g("Reshape", each, [-1]) for each in (g.zeros(g("Shape", like)), g("Expand", cells, g("Shape", values)), values)
    )
    return g("Reshape", g("ScatterElements", *flat, reduction="add"), g("Shape", like))
