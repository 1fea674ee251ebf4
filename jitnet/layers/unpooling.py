"""Layers that make a sample larger: the adjoints of pooling."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.layers.base import LAYERS, Backward, InOps, Layer, require_spatial
from jitnet.layers.pooling import AvgPool, AvgPool1D, AvgPool2D, AvgPool3D, MaxPool, Pool
from jitnet.ops.nodes import Node, in_order
from jitnet.ops.primitives.resampling import Resample, Taps
from jitnet.products.pooling import Windows


def _find_pool(inputs: tuple[Node, ...], kind: type[Pool], axes: int, wanted: Layer | str | None) -> Node:
    """The node of the wanted layer, or else of the latest pooling of that kind that no unpooling has undone."""
    earlier = in_order(inputs)
    pools = [node for node in earlier if isinstance(node.layer, kind) and node.layer._axes == axes]
    if wanted is None:
        undone = [getattr(node.layer, "_partner", None) for node in earlier]
        wanted = next((node.layer for node in reversed(pools) if node.layer not in undone), None)
    found = [node for node in pools if node.layer and wanted is not None and wanted in (node.layer, node.layer.name)]
    if len(found) != 1:
        which = f"{kind.__name__}{axes}D" + (f" named {wanted!r}" if isinstance(wanted, str) else "")
        raise ShapeError(f"it needs a {which} before it that is used once, and found {len(found)} such uses.")
    return found[0]


class Unpool(Layer):
    """Undoes `pool`, which is a pooling layer or its name, and restores the size that it was given."""

    _axes: ClassVar[int]
    _kind: ClassVar[type[Pool]]

    def __init__(self, size: PerAxis | Pool | str | None, pool: Pool | str | None, name: str | None) -> None:
        super().__init__(name=name)
        if isinstance(size, Layer | str):
            size, pool = None, size
        if not isinstance(pool, self._kind | str | None):
            raise ArgumentTypeError(f"pool must be a {self._kind.__name__}{self._axes}D or its name, got {pool!r}.")
        self.size = None if size is None else checks.per_axis("size", size, self._axes)
        self._wanted = pool
        self._partner: Pool | None = None
        self._restored: Shape = ()

    @property
    def pool(self) -> str | None:
        pool = self._partner or self._wanted
        return pool.name if isinstance(pool, Layer) else pool

    def _connect(self, inputs: tuple[Node, ...]) -> None:
        node = _find_pool(inputs, self._kind, self._axes, self._wanted)
        assert isinstance(node.layer, Pool)
        if self._partner not in (None, node.layer) and self._in_network:
            raise ShapeError("it already undoes another pooling layer.")
        if self.size not in (None, node.layer.size):
            raise ShapeError(f"the pooling that it undoes is {node.layer!r}, which has another size.")
        if inputs[0].shape[:-1] != node.shape[:-1] or (self._kind is MaxPool and inputs[0].shape != node.shape):
            raise ShapeError(f"the pooling that it undoes gives {node.shape}.")
        self._partner, self._restored = node.layer, node.inputs[0].shape[:-1]

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*self._restored, shapes[0][-1])


class MaxUnpool(Unpool):
    """Puts each value where its pooling layer found the maximum, and zeros elsewhere. Where windows overlap, it adds.

    The first argument or `pool` is that layer or its name. By default it is the latest one not yet undone.
    """

    _kind = MaxPool

    def __init__(
        self, size: PerAxis | Pool | str | None = None, *, pool: Pool | str | None = None, name: str | None = None
    ) -> None:
        super().__init__(size, pool, name)

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        windows, winners = plan.notes[self._partner]
        return windows.to_winners(x, winners), lambda dy: [windows.from_winners(dy, winners)]


class AvgUnpool(Unpool):
    """Spreads value / window size over each window. Where windows overlap, it adds.

    Given a `size`, it stands alone, and `output_size` can restore cells that pooling dropped. Otherwise it takes its
    windows and its output size from a pooling layer, as `MaxUnpool` does.
    """

    _kind = AvgPool

    def __init__(
        self,
        size: PerAxis | Pool | str | None = None,
        *,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        output_size: PerAxis | None = None,
        pool: Pool | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(size, pool, name)
        self.output_size = None if output_size is None else checks.per_axis("output_size", output_size, self._axes)
        self._own_pool: Any = None
        if self.size is not None and self._wanted is None:
            self._own_pool = (AvgPool1D, AvgPool2D, AvgPool3D)[self._axes - 1](
                self.size, stride=stride, padding=padding
            )
            stride, padding = self._own_pool.stride, self._own_pool.padding
        elif stride is not None or padding != 0 or output_size is not None:
            raise ArgumentError("stride, padding and output_size go with a size, not with a pooling layer.")
        self.stride, self.padding = stride, padding

    @property
    def _undone(self) -> Any:
        """The pooling whose adjoint this is."""
        return self._own_pool or self._partner

    def _connect(self, inputs: tuple[Node, ...]) -> None:
        if self._own_pool is None:
            super()._connect(inputs)

    def _output_shape(self, *shapes: Shape) -> Shape:
        if self._own_pool is None:
            return super()._output_shape(*shapes)
        require_spatial(shapes[0], self._axes)
        window = self._own_pool._window
        axes = zip(shapes[0], window.stride, window.kernel, window.before, strict=False)
        size = self.output_size or tuple((n - 1) * stride + kernel - 2 * pad for n, stride, kernel, pad in axes)
        if min(size) < 1 or window.positions(size) != shapes[0][:-1]:
            raise ShapeError(f"pooling an output of size {size} would give {window.positions(size)}.")
        return (*size, shapes[0][-1])

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        pool = self._undone
        windows = Windows(plan, pool._window, self._output_shape(x.shape))
        scale = 1 / math.prod(pool.size)
        return windows.spread(x, scale), lambda dy: [windows.sums(dy, scale)]


@LAYERS.register("upsample")
class Upsample(InOps):
    """Makes every axis but the channels `scale` times as long.

    `mode` is "nearest", which repeats each cell, or "linear" (also "bilinear" and "trilinear"), which interpolates
    between the cells' centres, as PyTorch does without `align_corners`.
    """

    def __init__(self, scale: PerAxis = 2, *, mode: str = "nearest", name: str | None = None) -> None:
        super().__init__(name=name)
        self.scale = checks.sizes("scale", scale) if isinstance(scale, Sequence) else checks.integer("scale", scale)
        self.mode = checks.choice("mode", mode, ("nearest", "linear", "bilinear", "trilinear"))

    def _scales(self, shape: Shape) -> Shape:
        scales = (self.scale,) * (len(shape) - 1) if isinstance(self.scale, int) else self.scale
        if not scales or len(scales) != len(shape) - 1:
            raise ShapeError(f"it needs {len(scales) or 'one or more'} axes before the channels.")
        return scales

    def _output_shape(self, *shapes: Shape) -> Shape:
        return tuple(n * scale for n, scale in zip(shapes[0], (*self._scales(shapes[0]), 1), strict=True))

    def _equivalent(self, x: Node) -> Node:
        return Resample(list(map(self._taps, x.shape, self._scales(x.shape))))(x)

    def _taps(self, size: int, scale: int) -> Taps:
        if self.mode == "nearest":
            return Taps(size, np.arange(size * scale)[:, None] // scale, np.ones((size * scale, 1)))
        places = np.clip((np.arange(size * scale) + 0.5) / scale - 0.5, 0, size - 1)
        return Taps(size, np.c_[np.floor(places), np.ceil(places)].astype(int), np.c_[1 - places % 1, places % 1])


@LAYERS.register("max_unpool1d")
class MaxUnpool1D(MaxUnpool):
    __doc__ = MaxUnpool.__doc__
    _axes = 1


@LAYERS.register("max_unpool2d")
class MaxUnpool2D(MaxUnpool):
    __doc__ = MaxUnpool.__doc__
    _axes = 2


@LAYERS.register("max_unpool3d")
class MaxUnpool3D(MaxUnpool):
    __doc__ = MaxUnpool.__doc__
    _axes = 3


@LAYERS.register("avg_unpool1d")
class AvgUnpool1D(AvgUnpool):
    __doc__ = AvgUnpool.__doc__
    _axes = 1


@LAYERS.register("avg_unpool2d")
class AvgUnpool2D(AvgUnpool):
    __doc__ = AvgUnpool.__doc__
    _axes = 2


@LAYERS.register("avg_unpool3d")
class AvgUnpool3D(AvgUnpool):
    __doc__ = AvgUnpool.__doc__
    _axes = 3
