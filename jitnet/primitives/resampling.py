"""Fixed weighted sums of a sample's positions, as in resizing an image."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Axis, Primitive, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import strided
from jitnet.primitives.arrangement import with_ones
from jitnet.primitives.indices import Take
from jitnet.primitives.site import Site
from jitnet.primitives.sources import Constant


class Taps(NamedTuple):
    """Along one axis of `size` cells. Row i of the arrays has the cells that make cell i, and their weights."""

    size: int
    cells: np.ndarray
    weights: np.ndarray

    @classmethod
    def of_means(cls, size: int, spans: np.ndarray) -> "Taps":
        """For the mean of each (first, end) in `spans`. A window that is shorter than others repeats its last cell."""
        first, end = spans[:, :1], spans[:, 1:]
        cells = first + np.arange((end - first).max())
        return cls(size, np.minimum(cells, end - 1), (cells < end) / (end - first))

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

    def multiply_adds(self, node: Node) -> int:
        return math.prod(node.shape) * math.prod(each.cells.shape[1] for each in self.taps)

    def decompose(self, inputs: Sequence[Node]) -> Node:
        (x,) = inputs
        for axis, (_, cells, weights) in enumerate(self.taps, 1):
            shape = (*[1] * axis, *cells.shape, *[1] * (len(x.dims) - axis - 1))
            taken = Take(axis + 1)(with_ones(x, axis), Constant(cells.reshape(shape))())
            x = (taken * weights.reshape(shape)).sum(axis + 1)
        return x

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [Resample([each.transposed() for each in self.taps])(dy)]
