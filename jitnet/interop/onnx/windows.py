"""Convolution, pooling and batch norm in ONNX's operations.

Those want the channels first, so each is wrapped in transposes, which runtimes cancel.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import ConversionError
from jitnet.interop.onnx.graph import OnnxGraph
from jitnet.ir.nodes import Node
from jitnet.primitives.convolution import Conv, ConvTranspose
from jitnet.primitives.epilogues import WithEpilogue
from jitnet.primitives.norms import BatchNorm
from jitnet.primitives.pooling import AvgPool, AvgUnpool, FromWinners, MaxPool, ToWinners
from jitnet.primitives.resampling import Taps
from jitnet.products.geometry import Window

CHANNELS_FIRST = (
    Conv | ConvTranspose | WithEpilogue | BatchNorm | MaxPool | AvgPool | AvgUnpool | ToWinners | FromWinners
)


def write_channels_first(g: OnnxGraph, node: Node, inputs: Sequence[str]) -> str:
    rank = len(node.dims)
    return _channels_last(g, _write(g, node, _channels_first(g, inputs[0], rank), inputs[1:]), rank)


def write_with_winners(g: OnnxGraph, pooled: Node, x: str) -> tuple[str, str]:
    """Winners count the cells of the whole batch, with the channels first. Without them, runtimes pool much faster."""
    if not (isinstance(pooled.op, MaxPool) and isinstance(pooled.op.window, Window)):
        raise ConversionError(f"There is no way to write the gradient of {pooled.described()} in ONNX.")
    rank = len(pooled.dims)
    y, winners = g.several(2, "MaxPool", _channels_first(g, x, rank), **_geometry(pooled.op.window))
    return _channels_last(g, y, rank), winners


def _channels_last(g: OnnxGraph, x: str, rank: int) -> str:
    return g("Transpose", x, perm=[0, *range(2, rank), 1])


def _channels_first(g: OnnxGraph, x: str, rank: int) -> str:
    return g("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])


def _as_in_pytorch(g: OnnxGraph, weight: str, rank: int) -> str:
    return g("Transpose", weight, perm=[rank - 1, rank - 2, *range(rank - 2)])


def _geometry(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": [*window.before, *window.after]}


def _write(g: OnnxGraph, node: Node, x: str, others: Sequence[str]) -> str:
    shape, rank = node.inputs[0].shape, len(node.dims)
    match node.op:
        case BatchNorm(eps):
            return g("BatchNormalization", x, *others[:4], epsilon=eps)
        case Conv(window, groups, positions) | WithEpilogue(Conv(window, groups, positions)):
            weight, *bias = others
            y = g(
                "Conv",
                x,
                _as_in_pytorch(g, weight, rank),
                *bias,
                group=groups,
                dilations=window.dilation,
                **_geometry(window),
            )
            return g("Slice", y, [0] * len(positions), positions, list(range(2, rank))) if positions else y
        case ConvTranspose(window, groups):
            return _spread(g, x, _as_in_pytorch(g, others[0], rank), groups, window, shape, node.shape)
        case MaxPool(Window() as window):
            return g("MaxPool", x, **_geometry(window))
        case MaxPool(window):
            for axis, (size, spans) in enumerate(zip(shape, window.spans(shape[:-1]), strict=False), 2):
                x = g.maximum(g("Gather", x, Taps.of_means(size, spans).cells, axis=axis), [axis + 1], keepdims=0)
            return x
        case AvgPool(window):
            return g("AveragePool", x, count_include_pad=1, **_geometry(window))
        case AvgUnpool(window):
            shares = np.full((shape[-1], 1, *window.kernel), 1 / math.prod(window.kernel))
            return _spread(g, x, g.constant(shares), shape[-1], window, shape, node.shape)
        case FromWinners():
            return g("Gather", g("Reshape", x, [-1]), others[0])
    # ONNX's own MaxUnpool would not add where windows overlap.
    cells = g.zeros(g("Mul", g("Shape", x, end=1), math.prod(node.shape)))
    winners, values = (g("Reshape", each, [-1]) for each in (others[0], x))
    return g(
        "Reshape", g("ScatterElements", cells, winners, values, reduction="add"), [-1, shape[-1], *node.shape[:-1]]
    )


def _spread(g: OnnxGraph, x: str, weight: str, groups: int, window: Window, shape: Shape, output_shape: Shape) -> str:
    """A transposed convolution without padding, which is then cut, or filled with zeros, to the output's size."""
    whole = g("ConvTranspose", x, weight, group=groups, strides=window.stride, dilations=window.dilation)
    ends = np.add(window.before, output_shape[:-1])
    lacking = np.maximum(0, ends - (np.subtract(shape[:-1], 1) * window.stride + window.span))
    for axis, count in enumerate(lacking, 2):
        whole = g.padded(whole, axis, 0, count)
    return g("Slice", whole, window.before, ends, list(range(2, len(shape) + 1)))
