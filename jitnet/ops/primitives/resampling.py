"""Fixed weighted sums of a sample's positions, as in resizing an image."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.kernels import strided
from jitnet.ops.dims import Dims
from jitnet.ops.nodes import Node
from jitnet.ops.operators import FUNCTIONS
from jitnet.ops.primitives.base import Axis, Primitive, kept
from jitnet.ops.site import Site


class Taps(NamedTuple):
    """Along one axis of `size` cells. Row i of the arrays has the cells that make cell i, and their weights."""

    size: int
    cells: np.ndarray
    weights: np.ndarray

    def transposed(self) -> "Taps":
        rows, places = np.nonzero(self.weights)
        order = np.argsort(self.cells[rows, places], kind="stable")
        rows, places = rows[order], places[order]
        sources = self.cells[rows, places]
        turns = np.arange(len(sources)) - np.searchsorted(sources, sources)
        cells, weights = (np.zeros((self.size, turns.max() + 1), kind) for kind in (int, float))
        cells[sources, turns], weights[sources, turns] = rows, self.weights[rows, places]
        return Taps(len(self.cells), cells, weights)

    def joined(self, inner: "Taps") -> "Taps":
        """For this axis and the next as one."""
        cells = self.cells[:, None, :, None] * inner.size + inner.cells[:, None]
        weights = self.weights[:, None, :, None] * inner.weights[:, None]
        count = len(self.cells) * len(inner.cells)
        return Taps(self.size * inner.size, cells.reshape(count, -1), weights.reshape(count, -1))


class Resample(Primitive):
    """Of (batch, *positions, channels), with taps for each axis of positions."""

    def __init__(self, taps: Sequence[Taps]) -> None:
        self.taps = taps

    def axes(self, *dims: Dims) -> list[Axis]:
        batch, *_, channels = kept(dims[0])
        return [batch, *(Axis(len(each.cells)) for each in self.taps), channels]

    def lower(self, at: Site) -> Any:
        size, cells, weights = functools.reduce(Taps.joined, self.taps)
        counts, channels = np.count_nonzero(weights, 1), at.shape[-1]
        given = np.cumsum(np.r_[0, counts]), cells[weights != 0] * channels, weights[weights != 0].astype(at.plan.dtype)
        return at.result_of(strided.resample, at.operands[0], size * channels, *given, channels)

    def _multiply_adds(self, node: Node) -> int:
        return math.prod(node.shape) * math.prod(each.cells.shape[1] for each in self.taps)

    def _in_ops(self, inputs: Sequence[Node]) -> Node:
        (x,) = inputs
        for axis, (_, cells, weights) in enumerate(self.taps, 1):
            spread = weights.reshape(*weights.shape, *[1] * (len(x._dims) - axis - 1))
            x = (FUNCTIONS["take"](x, cells, axis) * spread).sum(axis + 1)
        return x

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Resample([each.transposed() for each in self.taps])(dy)]
