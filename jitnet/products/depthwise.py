"""A convolution with one filter for each channel, whose vectors run along the channels."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.memory import round_up
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import depthwise
from jitnet.kernels.depthwise import GROUP, Stencil
from jitnet.products.base import NO_EPILOGUE, Epilogue, Product
from jitnet.products.geometry import Geometry


class _Alike(NamedTuple):
    """The positions along one axis that have the same terms."""

    results: np.ndarray
    origins: np.ndarray
    offsets: np.ndarray
    taps: np.ndarray


def _along_axis(sources: np.ndarray, origins: np.ndarray, is_used: np.ndarray) -> list[_Alike]:
    """`sources` and `is_used` are (positions, taps)."""
    patterns = np.ascontiguousarray(is_used).view(f"S{is_used.shape[1]}")[:, 0]  # far faster to sort than rows
    _, firsts, kinds = np.unique(patterns, return_index=True, return_inverse=True)
    members = (np.flatnonzero(kinds == kind) for kind in range(len(firsts)))
    return [
        _Alike(own, origins[own], (sources[first] - origins[first])[is_used[first]], np.flatnonzero(is_used[first]))
        for first, own in zip(firsts, members, strict=True)
    ]


def _flat(indices: Sequence[np.ndarray], size: Shape) -> np.ndarray:
    """Of all their combinations, which may lie outside."""
    strides = (math.prod(size[axis + 1 :]) for axis in range(len(size)))
    return functools.reduce(np.add.outer, map(np.multiply, indices, strides)).reshape(-1)


def _stencil(geometry: Geometry, *, is_adjoint: bool) -> Stencil:
    window, channels, axes = geometry.window, geometry.channels, []
    x_size, y_size = (geometry.shape[:-1], geometry.positions)[:: -1 if is_adjoint else 1]
    for length, count, kernel, stride, dilation, before in zip(
        x_size, y_size, window.kernel, window.stride, window.dilation, window.before, strict=True
    ):
        positions, reach = np.arange(count), np.arange(kernel) * dilation - before
        if is_adjoint:
            origins, (sources, rest) = positions // stride, np.divmod(positions[:, None] - reach, stride)
        else:
            origins, sources, rest = positions * stride, positions[:, None] * stride + reach, 0
        axes.append(_along_axis(sources, origins, (rest == 0) & (sources >= 0) & (sources < length)))
    parts, first_term = [], 0
    for kinds in itertools.product(*axes):
        sizes = y_size, x_size, x_size, window.kernel
        results, origins, offsets, taps = map(_flat, zip(*kinds, strict=True), sizes)
        members = np.arange(round_up(len(results), GROUP)).reshape(-1, GROUP)
        groups = np.broadcast_arrays(first_term, first_term + len(taps), (members < len(results)).sum(1))
        places = (each.take(members, mode="clip") * channels for each in (origins, results))
        parts.append((np.stack(groups, 1), *places, np.stack([offsets * channels, taps], 1)))
        first_term += len(taps)
    every = Stencil(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(every.results[:, 0])  # down the sample once, so that each row is still in cache for the next
    return Stencil(every.groups[order], every.origins[order], every.results[order], every.terms)


class Depthwise(Product):
    def __init__(self, plan: Plan, weight: Parameter, geometry: Geometry) -> None:
        super().__init__(plan, weight)
        self._geometry, self._stencil = geometry, _stencil(geometry, is_adjoint=False)
        self._work = plan.capacity * len(geometry.origins) * weight.size

    def _gather(self, x: Tensor, stencil: Stencil, size: Shape, epilogue: Epilogue) -> Tensor:
        y, given = (
            self.plan.tensor((*size, self.filters)),
            (self.matrix, epilogue.for_tile(self.plan.dtype)[0], epilogue.floor),
        )
        self.plan.each(depthwise.gather, x, stencil, *given, y, multiply_adds=self._work)
        return y

    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        return self._gather(x, self._stencil, self._geometry.positions, epilogue)

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self._gather(dy, _stencil(self._geometry, is_adjoint=True), self._geometry.shape[:-1], NO_EPILOGUE)

    def weight_gradient(self, x: Tensor, dy: Tensor, into: Parameter) -> None:
        plan, sums = self.plan, self.plan.gradient_sums(into, self.matrix.shape)
        partial = plan.scratch(len(self.matrix), round_up(self.filters, 2 * plan.float_tile.lanes))
        plan.each(depthwise.add_weight_gradient, x, self._stencil, dy, partial, sums, multiply_adds=self._work)
