"""Layers that rearrange a sample or join several."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer, require_fixed, require_positions
from jitnet.primitives import arrangement
from jitnet.primitives.arrangement import reshaped


class FlattenChannelsLast(arrangement.Reshape):
    """The reshape of a `Flatten` in the default order, which `load_state_dict` looks for."""


class _NewShape(Layer):
    def _check(self, *inputs: Node) -> None:
        require_fixed(inputs[0].shape)


@LAYERS.register("flatten")
class Flatten(_NewShape):
    """All of a sample's values in one row. `channels_first=True` gives PyTorch's order, for weights made there."""

    def __init__(self, *, channels_first: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.channels_first = checks.flag("channels_first", channels_first)

    def _forward(self, x: Node) -> Node:
        dims = (x.dims[0], math.prod(x.shape))
        return reshaped(ops.moveaxis(x, -1, 1), dims) if self.channels_first else reshaped(x, dims, FlattenChannelsLast)


@LAYERS.register("reshape")
class Reshape(_NewShape):
    """The same values in the same order, in another shape. One size may be -1, for whatever is left."""

    def __init__(self, shape: int | Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        sizes = shape if isinstance(shape, list | tuple) else [shape]
        self.shape = tuple(checks.integer("Each size in shape", size, minimum=-1) for size in sizes)
        if not self.shape or 0 in self.shape or self.shape.count(-1) > 1:
            raise ArgumentError(f"shape must hold positive sizes and at most one -1, got {shape!r}.")

    def _forward(self, x: Node) -> Node:
        values = math.prod(x.shape)
        shape = tuple(values // -math.prod(self.shape) if size == -1 else size for size in self.shape)
        if math.prod(shape) != values:
            raise ShapeError(f"{values} values do not fill that shape.")
        return reshaped(x, (x.dims[0], *shape))


@LAYERS.register("last_step")
class LastStep(Layer):
    """Each sequence's last step: (steps, ...) to (...)."""

    def _check(self, *inputs: Node) -> None:
        if len(inputs[0].shape) < 2:
            raise ShapeError("it needs (steps, features).")

    def _forward(self, x: Node) -> Node:
        return x[:, -1]


class _SameShapes(Layer):
    _input_count, axes_mixed = None, 0

    def _check(self, *inputs: Node) -> None:
        if len({x.shape for x in inputs}) > 1:
            raise ShapeError("its inputs must all have one shape.")


@LAYERS.register("add")
class Add(_SameShapes):
    """The sum of two or more inputs of one shape."""

    def _forward(self, *inputs: Node) -> Node:
        return functools.reduce(ops.add, inputs)


@LAYERS.register("multiply")
class Multiply(_SameShapes):
    """The element-wise product of two or more inputs of one shape."""

    def _forward(self, *inputs: Node) -> Node:
        return functools.reduce(ops.multiply, inputs)


@LAYERS.register("concat", "concatenate")
class Concat(Layer):
    """Two or more inputs side by side along `axis`. As in NumPy, axis 0 is the batch; the default is the channels."""

    _input_count = None

    def __init__(self, *, axis: int = -1, name: str | None = None) -> None:
        super().__init__(name=name)
        self.axis = checks.integer("axis", axis, minimum=-64)

    def _check(self, *inputs: Node) -> None:
        shapes, rank = [x.shape for x in inputs], len(inputs[0].shape)
        if not 0 < abs(self.axis) <= rank:
            raise ShapeError(f"axis must be from 1 to {rank} or from {-rank} to -1.")
        axis = self.axis - 1 if self.axis > 0 else self.axis + rank
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ShapeError("its inputs must agree on all the other axes.")
        require_fixed(tuple(shape[axis] for shape in shapes))

    def _forward(self, *inputs: Node) -> Node:
        return ops.concatenate(inputs, self.axis)


@LAYERS.register("pad")
class Pad(Layer):
    """Widens each axis but the channels by a number of cells, or by a pair of them: (before, after).

    `padding` is one number for all those axes, or a list with an entry for each. `mode` is "constant", for zeros,
    "reflect" or "edge".
    """

    def __init__(self, padding: int | Sequence[Any], *, mode: str = "constant", name: str | None = None) -> None:
        super().__init__(name=name)
        self.mode = checks.choice("mode", mode, ("constant", "reflect", "edge"))
        self.padding: Any = (
            tuple(checks.per_axis("each entry of padding", each, 2, minimum=0) for each in padding)
            if isinstance(padding, Sequence)
            else checks.integer("padding", padding, 0)
        )

    def _check(self, *inputs: Node) -> None:
        require_positions(inputs[0].shape)
        if isinstance(self.padding, tuple) and len(self.padding) != len(inputs[0].shape) - 1:
            raise ShapeError("padding needs an entry for each axis before the channels, as in [(2, 0)] for one.")

    def _forward(self, x: Node) -> Node:
        widths = np.broadcast_to(self.padding, (len(x.shape) - 1, 2)).tolist()
        return ops.pad(x, [(0, 0), *widths, (0, 0)], self.mode)

    def __repr__(self) -> str:
        return f"Pad({self.padding})" if self.mode == "constant" else f"Pad({self.padding}, mode={self.mode!r})"
