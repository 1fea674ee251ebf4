"""Primitives that prepare inputs or perturb values: standardizing, one-hot columns, dropout and augmentation."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.engine.operands import HERE
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, Gradients, Primitive, along, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import elementwise, norms, preparing
from jitnet.primitives.arrangement import Concatenate, Slice
from jitnet.primitives.maps import equal
from jitnet.primitives.site import Site


@dataclass(frozen=True)
class Standardize(Primitive):
    """(x − mean) / std, with one number or one for each channel. Its kernel is fast even with few channels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), len(dims[0]) - 1)

    def decompose(self, inputs: Sequence[Node]) -> Node:
        return (inputs[0] - self.mean) / self.std

    def lower(self, at: Site) -> Any:
        table = at.plan.array((norms.TABLE_ROWS, at.shape[-1]), resident=True)
        table[norms.CENTER], table[norms.SCALE] = self.mean, np.reciprocal(self.std)
        table[norms.SHIFT] = (table[norms.CENTER] - np.array(self.mean)) / self.std  # what rounding took from the mean
        return at.result_of(norms.scale_channels, at.operands[0], table, -math.inf)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [Standardize((0.0,), self.std)(dy)]


@dataclass(frozen=True)
class ExpandCodes(Primitive):
    """Replaces each of the last values along the last axis, which are codes, with indicator columns."""

    sizes: tuple[int, ...]

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), len(dims[0]) - 1, dims[0][-1] - len(self.sizes) + sum(self.sizes))

    def decompose(self, inputs: Sequence[Node]) -> Node:
        (x,), last = inputs, len(inputs[0].dims) - 1
        plain = x.dims[-1] - len(self.sizes)
        codes = [Slice(last, place, place + 1)(x) // 1.0 for place in range(plain, x.dims[-1])]
        columns = [equal(code, np.arange(size)) for code, size in zip(codes, self.sizes, strict=True)]
        return Concatenate(last)(*([Slice(last, 0, plain)(x)] if plain else []), *columns)

    def lower(self, at: Site) -> Any:
        plain = at.shapes[0][-1] - len(self.sizes)
        return at.result_of(preparing.expand_codes, at.operands[0], plain, np.cumsum([plain, *self.sizes]))


@dataclass(frozen=True, eq=False)
class Dropout(Primitive):
    """One instance drops the same positions of every operand that it is called on, so it is its own derivative."""

    rate: float
    differs_in_training = True

    def lower(self, at: Site) -> Any:
        given = (HERE, at.plan.random_state, at.plan.random_stream(self), int(self.rate * 2**32), 1 / (1 - self.rate))
        return at.result_of(elementwise.dropout, *given, at.operands[0])

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [self(dy)]


@dataclass(frozen=True)
class Augment(Primitive):
    """Flips, shifts and cuts out parts of images at random.

    Attributes:
        layer: The one that it comes from.
        options: Its flip, shift and cutout.
        draws: Uses with equal keys change their images alike (see `compiler.draws`).
    """

    layer: Any
    options: tuple[bool, int, int]
    draws: Hashable
    is_adjoint: bool = False
    differs_in_training = True

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(along(kept(dims[0]), 1), 2)

    def lower(self, at: Site) -> Any:
        given = (HERE, at.plan.random_state, at.plan.random_stream(self.draws), at.shape[1:], self.options)
        return at.result_of(preparing.augment, *given, self.is_adjoint, at.operands[0])

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [replace(self, is_adjoint=not self.is_adjoint)(dy)]
