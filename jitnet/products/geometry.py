"""Sliding windows in any number of dimensions, as tables of offsets into a channels-last sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import copies


def grid_offsets(counts: Sequence[int], steps: Sequence[int], size: Shape, channels: int) -> np.ndarray:
    """The offsets, in row-major order, of `counts` cells that are `steps` apart in a sample of (*size, channels)."""
    offsets = np.zeros(1, np.int64)
    for count, step, length in zip(counts, steps, size, strict=True):
        offsets = (offsets[:, None] * length + np.arange(count) * step).reshape(-1)
    return offsets * channels


@dataclass(frozen=True)
class Window:
    """One value for each spatial axis in every field. `before` and `after` are the padding."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @classmethod
    def pointwise(cls, axes: int) -> "Window":
        return cls((1,) * axes, (1,) * axes, (1,) * axes, (0,) * axes, (0,) * axes)

    @property
    def span(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def lies_edge_to_edge(self) -> bool:
        return self.kernel == self.span == self.stride and not any(self.before + self.after)

    def padded(self, size: Shape) -> Shape:
        return tuple(map(sum, zip(size, self.before, self.after, strict=True)))

    def positions(self, size: Shape) -> Shape:
        """How many windows fit along each axis. What is left over is dropped."""
        return tuple(self.count_along(axis, length) for axis, length in enumerate(size))

    def count_along(self, axis: int, length: Any) -> Any:
        """The same for one axis. The length may be a number, a symbol, an array or a node."""
        change, stride = self.before[axis] + self.after[axis] - self.span[axis], self.stride[axis]
        return length + (change + 1) if stride == 1 else (length + (change + stride)) // stride

    def spans(self, size: Shape) -> list[np.ndarray]:
        """For each axis, the first cell and the end of each window, without its padding."""
        axes = zip(self.positions(size), self.stride, self.before, self.kernel, size, strict=True)
        return [
            np.clip(np.arange(count)[:, None] * stride - before + [0, kernel], 0, length)
            for count, stride, before, kernel, length in axes
        ]


@dataclass(frozen=True)
class AdaptiveWindow:
    """As many windows along each axis as `counts` says. Window i of m spans ⌊i n / m⌋ to ⌈(i + 1) n / m⌉."""

    counts: Shape
    lies_edge_to_edge = False

    def positions(self, size: Shape) -> Shape:
        return self.counts

    def spans(self, size: Shape) -> list[np.ndarray]:
        axes = zip(self.counts, size, strict=True)
        return [np.c_[np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m)] for m, n in axes]


class Geometry:
    """Where a convolution's windows lie in a padded sample of (*size, channels).

    A transposed convolution gives the `positions` of its windows, since more might fit.
    """

    def __init__(self, shape: Shape, window: Window, groups: int = 1, positions: Shape | None = None) -> None:
        self.shape, self.window, self.groups, self.channels = shape, window, groups, shape[-1]
        self.is_transposed, self.positions = positions is not None, positions or window.positions(shape[:-1])
        size = window.padded(shape[:-1])
        self.padded_shape = (*size, self.channels)
        self.origins = grid_offsets(self.positions, window.stride, size, self.channels)
        self.taps = grid_offsets(window.kernel, window.dilation, size, self.channels)

    def row_offsets(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Where each row of x starts without padding and with it, and its length."""
        *outer, width, channels = self.shape
        counts, steps, padded_size = (*outer, 1), (1,) * (len(outer) + 1), self.padded_shape[:-1]
        corner = np.ravel_multi_index(self.window.before, padded_size) * channels
        plain = grid_offsets(counts, steps, self.shape[:-1], channels)
        return plain, grid_offsets(counts, steps, padded_size, channels) + corner, width * channels

    def pad(self, plan: Plan, x: Tensor, slack: int = 0) -> Tensor:
        """x with its padding, and with `slack` more zeros after each sample."""
        if self.padded_shape == self.shape and not slack:
            return x
        padded = plan.zeros((math.prod(self.padded_shape) + slack,))
        plain_rows, padded_rows, length = self.row_offsets()
        plan.each(copies.copy_rows, x, plain_rows, padded, padded_rows, length)
        return padded

    def crop(self, plan: Plan, padded: Tensor) -> Tensor:
        """The adjoint of `pad`."""
        if padded.size == math.prod(self.shape):
            return padded
        x = plan.tensor(self.shape)
        plain_rows, padded_rows, length = self.row_offsets()
        plan.each(copies.copy_rows, padded, padded_rows, x, plain_rows, length)
        return x
