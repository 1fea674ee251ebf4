"""Each primitive in ONNX's operations. Truth is 1 or 0 there too."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.formulas import activations, arithmetic
from jitnet.formulas import math as own_math
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ops.dims import is_known
from jitnet.ops.nodes import Node
from jitnet.ops.primitives import arrangement, indices, maps, products, reductions, sources

_FAR = 2**62  # as the bound of a slice: beyond that end


def _named(kind: str) -> Callable[..., str]:
    return lambda g, *operands: g(kind, *operands)


def _truth(kind: str) -> Callable[..., str]:
    return lambda g, *operands: g.as_floats(g(kind, *operands))


def _remainder(g: OnnxGraph, a: str, b: str) -> str:
    """ONNX's has the sign of a, and NumPy's that of b."""
    rest = g("Mod", a, b, fmod=1)
    return g("Where", g("Less", g("Mul", g("Sign", rest), b), 0.0), g("Add", rest, b), rest)


def _floor_divide(g: OnnxGraph, a: str, b: str) -> str:
    quotient = g("Round", g("Div", g("Sub", a, _remainder(g, a, b)), b))
    return g("Where", g("Equal", b, 0.0), g("Div", a, b), quotient)


_MAPS: dict[Any, Callable[..., str]] = {
    arithmetic.add: _named("Add"),
    arithmetic.subtract: _named("Sub"),
    arithmetic.multiply: _named("Mul"),
    arithmetic.divide: _named("Div"),
    arithmetic.chain: lambda g, a, b: g("Where", g("Or", g("Equal", a, 0.0), g("Equal", b, 0.0)), 0.0, g("Mul", a, b)),
    arithmetic.power: _named("Pow"),
    arithmetic.maximum: _named("Max"),
    arithmetic.minimum: _named("Min"),
    arithmetic.less: _truth("Less"),
    arithmetic.less_equal: _truth("LessOrEqual"),
    arithmetic.equal: _truth("Equal"),
    arithmetic.where: lambda g, condition, a, b: g("Where", g("Equal", condition, 0.0), b, a),
    arithmetic.floor: _named("Floor"),
    arithmetic.floor_divide: _floor_divide,
    arithmetic.remainder: _remainder,
    own_math.erfc: lambda g, x: g("Sub", 1.0, g("Erf", x)),
    own_math.expm1: lambda g, x: g("Sub", g("Exp", x), 1.0),
    own_math.log1p: lambda g, x: g("Log", g("Add", x, 1.0)),
    **{getattr(own_math, name.lower()): _named(name) for name in ("Asinh", "Cos", "Erf", "Exp", "Log", "Sign", "Sqrt")},
}
# Those that runtimes have kernels for. Other formulas are traced into these and the maps.
ACTIVATIONS: dict[Any, Callable[..., str]] = {
    activations.absolute: _named("Abs"),
    activations.arctan: _named("Atan"),
    activations.elu: lambda g, x, alpha: g("Elu", x, alpha=alpha),
    activations.gelu: lambda g, x: g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0)), 0.5),
    activations.hard_sigmoid: lambda g, x: g("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    activations.hard_swish: _named("HardSwish"),
    activations.hard_tanh: lambda g, x: g("Clip", x, -1.0, 1.0),
    activations.hyperbolic_tangent: _named("Tanh"),
    activations.leaky_relu: lambda g, x, slope: g("LeakyRelu", x, alpha=slope),
    activations.logistic: _named("Sigmoid"),
    activations.relu: _named("Relu"),
    activations.relu6: lambda g, x: g("Clip", x, 0.0, 6.0),
    activations.scaled_softplus: lambda g, x, beta: g("Div", g("Softplus", g("Mul", x, beta)), beta),
    activations.selu: _named("Selu"),
    activations.sine: lambda g, x, frequency: g("Sin", g("Mul", x, frequency)),
}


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
        case maps.Map():
            return _MAPS[primitive.function](g, *inputs)
        case maps.Activate():
            return ACTIVATIONS[primitive.formula](g, x, *primitive.options)
        case maps.StopGradient() | maps.Shortcut() | indices.CheckedIndices() | reductions.SharedAmongLargest():
            return x
        case reductions.Sum() | reductions.Maximum():
            kind = "ReduceSum" if isinstance(primitive, reductions.Sum) else "ReduceMax"
            return g(kind, x, list(range(primitive.first, primitive.last)))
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
            return g("Pad", x, [primitive.before, primitive.after], "", [primitive.axis])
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


def _size(g: OnnxGraph, x: str, axis: int) -> str:
    return g("Shape", x, start=axis, end=axis + 1)


def _shape(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> Any:
    """For a result whose sizes are known, or else those of its operands."""
    if all(map(is_known, node._dims)):
        return np.array(node._dims, int)
    sizes: list[Any] = []
    for axis in node.layer.axes(*(source._dims for source in node.inputs)):
        unknown = [
            (inputs[operand], own) for operand, own in axis.sources if not is_known(node.inputs[operand]._dims[own])
        ]
        sizes.append(_size(g, *unknown[0]) if unknown else [axis.size])
    return g("Concat", *sizes, axis=0)


def _swapped(g: OnnxGraph, x: str, rank: int) -> str:
    return g("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _positions(g: OnnxGraph, x: str, axis: int, rank: int) -> str:
    line = g("Range", 0, g("Squeeze", _size(g, x, axis)), 1)
    return g("Reshape", line, [-1 if each == axis else 1 for each in range(rank)])


def _part(g: OnnxGraph, part: arrangement.Slice | arrangement.Part, x: str, neighbours: Sequence[str]) -> str:
    if isinstance(part, arrangement.Slice):
        end = _FAR if part.step > 0 else -_FAR
        bounds = -end if part.start is None else part.start, end if part.stop is None else part.stop
        return g("Slice", x, *([each] for each in (*bounds, part.axis, part.step)))
    stop: Any = [0]
    for each in neighbours:
        start, stop = stop, g("Add", stop, _size(g, each, part.axis))
    return g("Slice", x, start, stop, [part.axis])


def _cells(g: OnnxGraph, table: str, places: str, axis: int) -> str:
    """Where in the flat table lie the cells at these places along an axis. ONNX's own gathers do not broadcast."""
    every = g("Reshape", g("Range", 0, g("Size", table), 1), g("Shape", table))
    stride = g("ReduceProd", g("Concat", g("Shape", table, start=axis + 1), [1], axis=0))
    return g("Add", g("Slice", every, [0], [1], [axis]), g("Mul", g("Mod", places, _size(g, table, axis)), stride))


def _scattered(g: OnnxGraph, values: str, cells: str, like: str) -> str:
    flat = (
        g("Reshape", each, [-1]) for each in (g.zeros(g("Shape", like)), g("Expand", cells, g("Shape", values)), values)
    )
    return g("Reshape", g("ScatterElements", *flat, reduction="add"), g("Shape", like))
