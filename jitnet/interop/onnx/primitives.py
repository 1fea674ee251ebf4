"""Each primitive in ONNX's operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import ConversionError
from jitnet.interop.onnx.elementwise import write_elementwise
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import Cast
from jitnet.ir.sizes import is_known
from jitnet.primitives import arrangement, indices, maps, ordering, products, reductions, sources
from jitnet.primitives.loops.body import Span

_FAR = 2**62  # as the bound of a slice: beyond that end


def write_primitive(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> str:
    primitive, x = node.op, inputs[0] if inputs else ""
    match primitive:
        case sources.Constant():
            return g.constant(primitive.value if node.dtype is DType.INT64 else primitive.value.astype(float))
        case sources.Read():
            return g.constant(primitive.parameter.value)
        case sources.Uniform():
            return g("RandomUniformLike", x, low=2.0**-24)
        case sources.Count():
            return g.as_floats(
                g("ReduceProd", g("Gather", g("Shape", x), np.array(primitive.counted, int)), keepdims=0)
            )
        case sources.Leading() | sources.Spanning() | Span() | indices.Resized():
            return g.zeros(g.constant(_shape(g, node, inputs)))
        case sources.Positions():
            return g("Expand", g.as_floats(_positions(g, x, primitive.axis, len(node.dims))), _shape(g, node, inputs))
        case maps.Map() | maps.Activate():
            return write_elementwise(g, node, *inputs)
        case maps.StopGradient() | reductions.SharedAmongLargest():
            return x
        case indices.CheckedIndices():
            return _checked_indices(g, node, *inputs)
        case Cast():
            stays = (node.dtype is DType.INT64) == (node.inputs[0].dtype is DType.INT64)
            return x if stays else g.as_integers(x) if node.dtype is DType.INT64 else g.as_floats(x)
        case arrangement.ZeroPadding():
            lengths = g("Reshape", inputs[1], [-1, *[1] * (len(node.dims) - 1)])
            return g("Where", g("Less", _positions(g, x, 1, len(node.dims)), lengths), x, 0.0)
        case reductions.Sum():
            return g("ReduceSum", x, list(range(primitive.first, primitive.last)))
        case reductions.Maximum():
            axes = list(range(primitive.first, primitive.last))
            return g("ReduceMax", x, axes) if node.dtype is DType.INT64 else g.maximum(x, axes)
        case reductions.RunningSum():
            return g("CumSum", x, primitive.axis, reverse=int(primitive.backwards))
        case reductions.Softmax():
            return g("LogSoftmax" if primitive.gives_logarithm else "Softmax", x, axis=-1)
        case ordering.Order():
            count = [primitive.count] if primitive.count else g.size(x, len(node.dims) - 1)
            return g.as_floats(g.several(2, "TopK", x, count, largest=int(primitive.descending))[1])
        case ordering.ScatterMax():
            lowest = g("Expand", -np.inf, g("Shape", inputs[2]))
            return g("ScatterElements", lowest, g.as_integers(inputs[1]), x, axis=primitive.axis, reduction="max")
        case products.MatMul():
            sides = zip(inputs, node.inputs, (primitive.swaps_left, primitive.swaps_right), strict=True)
            return g("MatMul", *(_swapped(g, each, len(own.dims)) if swaps else each for each, own, swaps in sides))
        case products.Outer():
            left, right = (g("Flatten", each, axis=-1) for each in inputs)
            return g("MatMul", _swapped(g, left, 2), right)
    return _rearranged(g, node, inputs)


def _rearranged(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> str:
    primitive, x, rank = node.op, inputs[0], len(node.dims)
    match primitive:
        case arrangement.Reshape():
            return g("Reshape", x, _shape(g, node, inputs))
        case arrangement.Broadcast():
            return g("Expand", x, _shape(g, node, inputs))
        case arrangement.Transpose():
            return g("Transpose", x, perm=primitive.order)
        case arrangement.Slice() | arrangement.Piece():
            return _part(g, primitive, x, inputs[1:])
        case arrangement.Pad():
            return g.padded(x, primitive.axis, primitive.before, primitive.after)
        case arrangement.Concatenate():
            return g("Concat", *inputs, axis=primitive.axis)
        case arrangement.Unslice():
            axis = primitive.part.axis
            places = _part(g, primitive.part, _positions(g, inputs[1], axis, rank), inputs[2:])
            return _scattered(g, x, _cells(g, inputs[1], places, axis), inputs[1])
        case indices.Take():
            return g("Gather", g("Reshape", x, [-1]), _cells(g, x, g.as_integers(inputs[1]), primitive.axis))
    if not isinstance(primitive, indices.Scatter):
        raise ConversionError(f"There is no way to write {node.described()} in ONNX.")
    return _scattered(g, x, _cells(g, inputs[2], g.as_integers(inputs[1]), primitive.axis), inputs[2])


def _checked_indices(g: OnnxGraph, node: Node, given: str, table: str) -> str:
    check, is_integer = node.op, node.dtype is DType.INT64
    x = g.as_floats(given) if is_integer else given
    size = g.as_floats(g("Squeeze", g.size(table, check.axis)))
    is_inside = g("And", g("GreaterOrEqual", x, g("Neg", size) if check.from_end else 0.0), g("Less", x, size))
    message = check.message.replace("{range}", "within range").replace(", got {found}", "")
    return g.checked(given, g("And", is_inside, g("Equal", g("Floor", x), x)), message, 0 if is_integer else 0.0)


def _shape(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> Any:
    """For a result whose sizes are known, or else those of its operands."""
    if all(map(is_known, node.dims)):
        return np.array(node.dims, int)
    sizes: list[Any] = []
    for axis in node.op.axes(*(source.dims for source in node.inputs)):
        unknown = [
            (inputs[operand], own) for operand, own in axis.sources if not is_known(node.inputs[operand].dims[own])
        ]
        sizes.append(g.size(*unknown[0]) if unknown else [axis.size])
    return g("Concat", *sizes, axis=0)


def _swapped(g: OnnxGraph, x: str, rank: int) -> str:
    return g("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _positions(g: OnnxGraph, x: str, axis: int, rank: int) -> str:
    line = g("Range", 0, g("Squeeze", g.size(x, axis)), 1)
    return g("Reshape", line, [-1 if each == axis else 1 for each in range(rank)])


def _part(g: OnnxGraph, part: arrangement.Slice | arrangement.Piece, x: str, neighbours: Sequence[str]) -> str:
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
