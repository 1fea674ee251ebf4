"""Layers that prepare a network's input a batch at a time, so that the data can stay as it is stored."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import norms, preparing
from jitnet.layers.base import LAYERS, Backward, Layer, require_spatial
from jitnet.ops.nodes import Node


def _numbers(name: str, given: float | Sequence[float], **bounds: float) -> tuple[float, ...]:
    return tuple(checks.number(name, each, **bounds) for each in (given if np.iterable(given) else [given]))


@LAYERS.register("standardize")
class Standardize(Layer):
    """(x − mean) / std, with fixed numbers: one, or one for each channel."""

    axes_mixed = 1

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.mean = _numbers("mean", mean)
        self.std = _numbers("std", std, above=0)

    def _output_shape(self, *shapes: Shape) -> Shape:
        if not {len(self.mean), len(self.std)} <= {1, shapes[0][-1]}:
            raise ShapeError(f"it has {len(self.mean)} means and {len(self.std)} deviations.")
        return shapes[0]

    def _equivalent(self, x: Node) -> Node:
        return (x - self.mean) / self.std

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        def scaled(values: Tensor, mean: Sequence[float]) -> Tensor:
            table = plan.array((norms.TABLE_ROWS, x.shape[-1]), resident=True)
            result = plan.tensor(x.shape)
            table[norms.CENTER], table[norms.SCALE] = mean, np.reciprocal(self.std)
            table[norms.SHIFT] = (table[norms.CENTER] - np.array(mean)) / self.std
            plan.each(norms.scale_channels, values, table, -math.inf, result)
            return result

        return scaled(x, self.mean), lambda dy: [scaled(dy, (0.0,))]

    def __repr__(self) -> str:
        return super().__repr__() if len(self.mean) <= 4 else f"Standardize({len(self.mean)} channels)"


@LAYERS.register("one_hot")
class OneHot(Layer):
    """Replaces the last len(sizes) values, which are codes, with `size` indicator columns each.

    A code outside 0 to size − 1 gives zeros. The values before the codes pass unchanged.
    """

    axes_mixed = 1

    def __init__(self, sizes: int | Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.sizes = checks.sizes("sizes", sizes)

    def _output_shape(self, *shapes: Shape) -> Shape:
        if shapes[0][-1] < len(self.sizes):
            raise ShapeError(f"it needs {len(self.sizes)} codes at the end of the last axis.")
        return (*shapes[0][:-1], shapes[0][-1] - len(self.sizes) + sum(self.sizes))

    def _equivalent(self, x: Node) -> Node:
        plain = x.shape[-1] - len(self.sizes)
        columns = [ops.one_hot(ops.floor(x[..., plain + place]), size) for place, size in enumerate(self.sizes)]
        return ops.concatenate([x[..., :plain], *columns] if plain else columns, -1)

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        plain = x.shape[-1] - len(self.sizes)
        y = plan.tensor(self._output_shape(x.shape))
        starts = np.cumsum([plain, *self.sizes])
        plan.each(preparing.expand_codes, x, plain, starts, y)

        def backward(dy: Tensor) -> list[Tensor]:
            dx = plan.tensor(x.shape)
            plan.each(preparing.keep_plain, dy, plain, starts, dx)
            return [dx]

        return y, backward


@LAYERS.register("augment")
class Augment(Layer):
    """In training, changes each image at random. What is uncovered or cut out becomes zero.

    Used on several values, such as an image and its mask, it changes them alike.

    Args:
        flip: Mirror half of them left to right.
        shift: Move them by up to this many pixels along each axis.
        cutout: Blank a square of this side, whose centre may lie anywhere.
    """

    _differs_in_training = _shares_draws = True

    def __init__(self, *, flip: bool = False, shift: int = 0, cutout: int = 0, name: str | None = None) -> None:
        super().__init__(name=name)
        self.flip = checks.flag("flip", flip)
        self.shift = checks.integer("shift", shift, 0)
        self.cutout = checks.integer("cutout", cutout, 0)

    def _output_shape(self, *shapes: Shape) -> Shape:
        require_spatial(shapes[0], 2)
        if max(self.shift, self.cutout) > max(shapes[0][:2]):
            raise ShapeError("its shift or cutout is larger than the image.")
        return shapes[0]

    def _trace(self, plan: Plan, x: Tensor, *, draws: Hashable = None) -> tuple[Tensor, Backward]:
        if not plan.training:
            return x, lambda dy: [dy]
        stream, size = plan.notes.setdefault(draws, (plan.new_random_stream(), x.shape[:2]))
        if size != x.shape[:2] and (self.shift or self.cutout):
            raise ShapeError(
                f"Layer {self.name!r}, {self!r}, is used on images of {size} and of {x.shape[:2]} pixels. It "
                "cannot move them alike. Give it an image and its mask at one size, and unrelated images a layer each."
            )
        given = (HERE, plan.random_state, stream, x.shape, (self.flip, self.shift, self.cutout))

        def change(values: Tensor, adjoint: bool) -> Tensor:
            changed = plan.tensor(x.shape)
            plan.each(preparing.augment, *given, adjoint, values, changed)
            return changed

        return change(x, False), lambda dy: [change(dy, True)]
