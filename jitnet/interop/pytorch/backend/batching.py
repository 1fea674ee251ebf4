"""Which axes of a region's tensors hold its samples, and how each tensor is laid out for a plan.

jitnet takes samples one by one through a chain of operations, with the batch as the first axis. PyTorch has no such
notion: any axis may serve whose positions the region treats independently.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from jitnet.interop.pytorch.backend.nodes import example, shape_of
from jitnet.interop.pytorch.reading import arguments_of, name_of

Sizes = tuple[sympy.Expr, ...]
_ELEMENTWISE = "hardswish log_sigmoid to type_as detach alias contiguous"  # which lack PyTorch's tag
RESHAPES = "view view_as reshape reshape_as unsafe_view flatten unflatten squeeze unsqueeze"


def is_elementwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or name_of(node.target) in _ELEMENTWISE.split()


class Batching(NamedTuple):
    """The batch is an axis of this size; or, if there are several sizes, the leading axes together.

    The second kind makes each token a sample, so that one plan serves every batch size and length. It suits only
    operations that work along the last axes.
    """

    sizes: Sizes
    first_axis: int = 0  # where the region's first operand has the batch

    @property
    def count(self) -> sympy.Expr:
        return sympy.Mul(*self.sizes)

    @property
    def merges_axes(self) -> bool:
        return len(self.sizes) > 1

    def merged(self, shape: Sizes) -> Sizes:
        """The shape with the whole batch on its first axis, and ones in place of the other leading sizes."""
        if self.merges_axes and shape[: len(self.sizes)] == self.sizes:
            return (self.count, *[sympy.Integer(1)] * (len(self.sizes) - 1), *shape[len(self.sizes) :])
        return shape

    def axes_in(self, shape: Sizes) -> list[int]:
        """Those of a tensor that could hold the batch. The first may hold it times a number, such as that of heads."""
        shape, count = self.merged(shape), self.count
        if self.merges_axes:
            return [0] if shape[:1] == (count,) else []
        return [axis for axis, size in enumerate(shape) if size == count or (not axis and (size / count).is_Integer)]

    def allows(self, node: fx.Node) -> bool:
        """With merged axes, an operation must not tell the leading ones apart."""
        name = name_of(node.target)
        if not self.merges_axes or is_elementwise(node) or name in ("linear", "getitem", *RESHAPES.split()):
            return True
        given, shape = arguments_of(node), shape_of(example(node.all_input_nodes[0]))
        leading = len(self.sizes) if shape[: len(self.sizes)] == self.sizes else 1
        if name in ("layer_norm", "rms_norm"):
            return len(shape) - len(given["normalized_shape"]) >= leading
        axes = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or []
        return bool(axes) and all(isinstance(axis, int) and axis % len(shape) >= leading for axis in axes)


def batchings_of(product: fx.Node) -> list[Batching]:
    """The choices for a region that begins with this product, the preferred first."""
    operand = next(x for x in product.all_input_nodes if isinstance(example(x), Tensor))
    leading, name = shape_of(example(operand))[:-1], name_of(product.target)
    choices = [Batching(leading)] if name == "linear" and len(leading) > 1 else []
    choices.append(Batching(leading[:1] or (sympy.Integer(1),)))
    if len(leading) > 1 and not name.startswith("conv"):  # as in (time, batch, features)
        choices.append(Batching(leading[1:2], first_axis=1))
    return choices


@dataclass(frozen=True)
class Layout:
    """How a tensor becomes the contiguous array that a plan reads or writes."""

    sizes: tuple[int, ...]  # what it is reshaped to, with -1 for the batch
    order: tuple[int, ...]  # of those axes in the array

    @classmethod
    def by_strides(cls, sizes: Sequence[int], strides: Sequence[float]) -> "Layout":
        """The batch comes first, and the other axes follow as they lie in memory."""
        order = sorted(range(len(sizes)), key=lambda axis: (sizes[axis] != -1, -strides[axis]))
        return cls(tuple(sizes), tuple(order))

    @functools.cached_property
    def keeps_order(self) -> bool:
        moved = [axis for axis in self.order if self.sizes[axis] != 1]
        return moved == sorted(moved)

    @functools.cached_property
    def _inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]

    def stored_shape(self, batch: int) -> list[int]:
        return [batch if self.sizes[axis] == -1 else self.sizes[axis] for axis in self.order]

    def pack(self, x: Tensor) -> Tensor:
        if x.is_neg() or not x.data_ptr():  # PyTorch has left its sign, or all its zeros, to be worked out later
            x = x.clone()
        return (x if self.keeps_order else x.reshape(self.sizes).permute(self.order)).contiguous()

    def unpack(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        unpacked = array.permute(self._inverse)
        return unpacked if unpacked.shape == shape else unpacked.reshape(shape)

    def matches(self, shape: Sequence[int], strides: Sequence[int]) -> bool:
        """Whether a tensor with these strides already lies as the array does."""
        x: Any = torch.empty_strided(shape, strides, device="meta")
        in_memory = torch.empty(self.stored_shape(x.numel() // abs(math.prod(self.sizes))), device="meta")
        wanted = self.unpack(in_memory, shape)
        is_view = wanted.untyped_storage()._cdata == in_memory.untyped_storage()._cdata
        return is_view and all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted.stride(), strict=True))
