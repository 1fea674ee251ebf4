"""The transforms of Winograd's convolution.

A patch of the input and a filter are each transformed to n × n *points*. These are multiplied in pairs and summed over
the channels, and the inverse transform of the sums is a patch of the output. F(4 × 4, 3 × 3) needs 36 such products
where a plain convolution needs 144. Each transform is `M P Mᵀ` for a small matrix M, and the backward pass is made of
the same ones transposed.
"""

import functools
from typing import Any

import numpy as np

from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.routine import Routine
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, RECTIFY

OUTSIDE = -1  # in a table of cells: padding, which reads as zero and is not written
INPUT, FILTER, OUTPUT = range(3)
# Where the polynomials are evaluated, besides infinity. The usual 0, ±1, ±2 would give twice the error.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}


def transform_matrix(outputs: int, kernel: int, role: int) -> np.ndarray:
    """Toom and Cook's method: evaluate two polynomials at some points, multiply, and interpolate."""
    points = np.array(_POINTS[outputs + kernel - 1], float)
    # For each point the polynomial whose roots are the other points, and for infinity the one with all of them
    roots = [np.delete(points, index) for index in range(len(points))]
    if role == INPUT:
        return np.array([*(np.append(np.poly(each)[::-1], 0) for each in roots), np.poly(points)[::-1]])
    length = kernel if role == FILTER else outputs
    scales = [np.prod(point - each) if role == FILTER else 1 for point, each in zip(points, roots, strict=True)]
    return np.vstack([points[:, None] ** np.arange(length) / np.c_[scales], np.eye(length)[-1]])


class Transform(Routine):
    """Transforms `patches` patches of `channels` channels, or does the inverse with the tile's flags.

    A cell of a patch is `image[cells[patch, cell] + c]`, and a point is `transformed[point × point_stride + patch ×
    panel width + c]`. On either side, each panel of channels lies its own stride after the one before. The transforms
    are filled up to whole vectors.
    """

    pointers, integers = "dtdd", 6

    def write(self, outputs: int, kernel: int, role: int, forward: bool) -> None:  # type: ignore[override]
        builder, matrix = self.builder, transform_matrix(outputs, kernel, role)
        image, cells, transformed, self.bias, patches, channels, *strides, self.flags = builder.function.args
        image_stride, panel_stride, self.point_stride = strides
        self.matrix, self.count, self.role = matrix if forward else matrix.T, matrix.shape[1] ** 2, role
        self.is_forward = forward
        self.padding = builder.alloca(self.vector, 1 if forward else self.count)
        builder.store(self.vector(None), self.padding)
        panel_width = I64(self.unit.tile_vectors * self.lanes)
        transform = self.forward if forward else self.inverse

        def one_vector(patch: Any, count: Any, channel: Any, _: Any) -> None:
            panel = builder.udiv(channel, panel_width)
            within = builder.urem(channel, panel_width)
            self.image = self.at(image, builder.add(builder.mul(panel, image_stride), within))
            row = builder.add(builder.mul(patch, panel_width), within)
            self.transformed = self.at(transformed, builder.add(builder.mul(panel, panel_stride), row))
            self.cells = self.at(cells, builder.mul(patch, I64(self.count)))
            transform(channel, count)

        def one_patch(patch: Any, _: Any) -> None:
            whole = builder.and_(channels, I64(-self.lanes))
            self.loop(I64(0), whole, self.lanes, [], functools.partial(one_vector, patch, None))
            with builder.if_then(builder.icmp_signed("<", whole, channels)):
                one_vector(patch, builder.sub(channels, whole), whole, None)

        self.loop(I64(0), patches, 1, [], one_patch)

    def cell(self, index: Any, stand_in: Any) -> Any:
        builder, offset = self.builder, self.look_up(self.cells, index)
        outside = builder.bitcast(self.at(self.padding, stand_in), self.image.type)
        return builder.select(
            builder.icmp_signed("==", offset, I64(OUTSIDE)), outside, builder.gep(self.image, [offset])
        )

    def point(self, index: int) -> Any:
        return self.at(self.transformed, self.builder.mul(self.point_stride, I64(index)))

    def forward(self, channel: Any, count: Any) -> None:
        self.apply(
            lambda index: emit.load(self.builder, self.cell(index, 0), self.vector, count),
            lambda index, value: emit.store(self.builder, self.point(index), value),
        )

    def inverse(self, channel: Any, count: Any) -> None:
        """Only the output takes a bias and ReLU. The others are gradients, and patches of the input overlap."""
        builder = self.builder
        if self.role == OUTPUT:
            width = builder.select(self.has(self.flags, ADD_BIAS), count or I64(self.lanes), I64(0))
            bias = emit.load(builder, self.at(self.bias, channel), self.vector, width)

        def finish(index: Any, value: Any) -> None:
            pointer = self.cell(index, index)
            if self.role == OUTPUT:
                value = self.rectified(builder.fadd(value, bias), self.has(self.flags, RECTIFY))
            else:
                old = emit.load(builder, pointer, self.vector, count)
                value = builder.fadd(value, builder.select(self.has(self.flags, ACCUMULATE), old, self.vector(None)))
            emit.store(builder, pointer, value, count)

        def read(index: int) -> Any:
            return emit.load(builder, self.point(index), self.vector)

        if count is None:
            self.apply(read, finish)
        else:  # part of a vector takes much code to store, so that is written once, in a loop
            self.apply(read, lambda index, value: builder.store(value, self.at(self.padding, index)))
            self.loop(I64(0), I64(self.count), 1, [], lambda index, _: finish(index, self.look_up(self.padding, index)))

    def apply(self, read: Any, write: Any) -> None:
        height, width = self.matrix.shape
        lines = [self.times_matrix([read(i * width + j) for j in range(width)]) for i in range(width)]
        for j in range(height):
            for i, value in enumerate(self.times_matrix([line[j] for line in lines])):
                write(i * height + j, value)

    def times_matrix(self, line: list[Any]) -> list[Any]:
        """Points come as ±p. So two neighbouring rows, or columns, differ only in every other sign, and share sums."""
        builder, matrix, line = self.builder, self.matrix.copy(), list(line)
        pairs = [(i, i + 1) for i in range(1, max(matrix.shape) - 1, 2)]
        for i, j in pairs:
            if self.is_forward:
                matrix[i], matrix[j] = (matrix[i] + matrix[j]) / 2, (matrix[i] - matrix[j]) / 2
            else:
                matrix.T[i], matrix.T[j] = (matrix.T[i] + matrix.T[j]) / 2, (matrix.T[i] - matrix.T[j]) / 2
                line[i], line[j] = builder.fadd(line[i], line[j]), builder.fsub(line[i], line[j])
        results = [self.combination(row, line) for row in matrix]
        for i, j in pairs if self.is_forward else ():
            results[i], results[j] = builder.fadd(results[i], results[j]), builder.fsub(results[i], results[j])
        return results

    def combination(self, factors: np.ndarray, values: list[Any]) -> Any:
        used = [(factor, value) for factor, value in zip(factors.tolist(), values, strict=True) if abs(factor) > 1e-12]
        (factor, total), *rest = sorted(used, key=lambda pair: pair[0] != 1)
        total = total if factor == 1 else self.builder.fmul(self.vector([factor] * self.lanes), total)
        for factor, value in rest:
            total = self.multiply_add(self.vector([factor] * self.lanes), value, total)
        return total
