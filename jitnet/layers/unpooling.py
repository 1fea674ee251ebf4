"""Layers that make a sample larger: the adjoints of pooling."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from jitnet.ir.nodes import Node, in_order, placeholder
from jitnet.layers.base import LAYERS, Layer, require_fixed
from jitnet.layers.pooling import AvgPool, AvgPool1D, AvgPool2D, AvgPool3D, MaxPool, Pool
from jitnet.ops.functions.convolution import require_spatial
from jitnet.primitives import pooling
from jitnet.primitives.resampling import Resample, Taps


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
    _partner_option = "pool"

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

    def _check(self, *inputs: Node) -> None:
        require_spatial(inputs[0], self._axes, takes_any_length=False)


class MaxUnpool(Unpool):
    """Puts each value where its pooling layer found the maximum, and zeros elsewhere. Where windows overlap, it adds.

    The first argument or `pool` is that layer or its name. By default it is the latest one not yet undone.
    """

    _kind = MaxPool

    def __init__(
        self, size: PerAxis | Pool | str | None = None, *, pool: Pool | str | None = None, name: str | None = None
    ) -> None:
        super().__init__(size, pool, name)

    def _output_like(self, inputs: Sequence[Node]) -> Node:
        return placeholder((*self._restored, inputs[0].shape[-1]))

    def _forward(self, x: Node) -> Node:
        pools = [
            node for node in in_order([x]) if isinstance(node.op, pooling.MaxPool) and node.op.layer is self._partner
        ]
        return pooling.ToWinners(pools[-1].op.window, self._restored)(x, pooling.winners_of(pools[-1]))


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

    def _connect(self, inputs: tuple[Node, ...]) -> None:
        if self._own_pool is None:
            super()._connect(inputs)

    def _forward(self, x: Node) -> Node:
        if self._partner is not None:
            return pooling.AvgUnpool(self._partner._window, self._restored)(x)
        window = self._own_pool._window
        axes = zip(x.shape, window.stride, window.kernel, window.before, strict=False)
        size = self.output_size or tuple((n - 1) * stride + kernel - 2 * pad for n, stride, kernel, pad in axes)
        if min(size) < 1 or window.positions(size) != x.shape[:-1]:
            raise ShapeError(f"pooling an output of size {size} would give {window.positions(size)}.")
        return pooling.AvgUnpool(window, size)(x)


@LAYERS.register("upsample")
class Upsample(Layer):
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

    def _check(self, *inputs: Node) -> None:
        require_fixed(shape := inputs[0].shape)
        checks.shape(
            "its output's shape", [n * scale for n, scale in zip(shape, (*self._scales(shape), 1), strict=True)]
        )

    def _forward(self, x: Node) -> Node:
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
