"""Layers that prepare a network's input a batch at a time, so that the data can stay as it is stored."""

from collections.abc import Sequence

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.errors import ShapeError
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer
from jitnet.ops.functions.convolution import require_spatial
from jitnet.primitives import preparing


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

    def _forward(self, x: Node) -> Node:
        if not {len(self.mean), len(self.std)} <= {1, x.shape[-1]}:
            raise ShapeError(f"it has {len(self.mean)} means and {len(self.std)} deviations.")
        return preparing.Standardize(self.mean, self.std)(x)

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

    def _forward(self, x: Node) -> Node:
        if x.shape[-1] < len(self.sizes):
            raise ShapeError(f"it needs {len(self.sizes)} codes at the end of the last axis.")
        return preparing.ExpandCodes(self.sizes)(x)


@LAYERS.register("augment")
class Augment(Layer):
    """In training, changes each image at random. What is uncovered or cut out becomes zero.

    Used on several values, such as an image and its mask, it changes them alike.

    Args:
        flip: Mirror half of them left to right.
        shift: Move them by up to this many pixels along each axis.
        cutout: Blank a square of this side, whose centre may lie anywhere.
    """

    def __init__(self, *, flip: bool = False, shift: int = 0, cutout: int = 0, name: str | None = None) -> None:
        super().__init__(name=name)
        self.flip = checks.flag("flip", flip)
        self.shift = checks.integer("shift", shift, 0)
        self.cutout = checks.integer("cutout", cutout, 0)

    def _forward(self, x: Node) -> Node:
        require_spatial(x, 2, takes_any_length=False)
        if max(self.shift, self.cutout) > max(x.shape[:2]):
            raise ShapeError("its shift or cutout is larger than the image.")
        return ops.if_training(preparing.Augment(self, (self.flip, self.shift, self.cutout), draws=object())(x), x)
