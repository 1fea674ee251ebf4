"""Convolution and pooling over (batch, *size, channels), with one to three axes of `size`."""

from dataclasses import dataclass

from jitnet.core import checks
from jitnet.core.checks import PerAxis, Shape
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import Dims, is_known, is_per_sample, shown
from jitnet.ops.calls import Operand, operation
from jitnet.ops.functions.arrangement import transpose
from jitnet.primitives.convolution import Conv, ConvTranspose
from jitnet.primitives.pooling import AvgPool, MaxPool
from jitnet.products.geometry import Window

NEEDS_FIXED_LENGTH = (
    "it needs a fixed length, not None. Sum up the sequence first, with a recurrent layer or GlobalAvgPool; or, in a "
    "strided convolution, give padding as a number."
)


def require_spatial(x: Node, axes: int, *, takes_any_length: bool) -> None:
    """Raise unless x is (batch, *size, channels) with that many axes of size. Only the first may be a sequence's."""
    if not is_per_sample(x.dims) or len(x.shape) != axes + 1:
        names = {1: "length", 2: "height, width", 3: "depth, height, width"}[axes]
        raise ShapeError(f"it needs ({names}, channels).")
    if None in x.shape[1:]:
        raise ShapeError("the size of None must be its first. Move it there with ops.transpose.")
    if x.shape[0] is None and not takes_any_length:
        raise ShapeError(NEEDS_FIXED_LENGTH)


@dataclass(frozen=True)
class Sliding:
    """A convolution's checked options. Its methods take the weight as (*kernel, channels / groups, filters)."""

    kernel: Shape
    stride: Shape
    padding: Shape | str
    dilation: Shape
    groups: int

    @classmethod
    def of(
        cls,
        kernel: Shape,
        stride: PerAxis,
        padding: PerAxis | str,
        dilation: PerAxis,
        groups: int,
        *,
        is_transposed: bool,
    ) -> "Sliding":
        axes, names = (
            len(kernel),
            ("same", "valid", "causal") if len(kernel) == 1 and not is_transposed else ("same", "valid"),
        )
        named = checks.choice("padding", padding, names) if isinstance(padding, str) else None
        widths = (
            named
            if named not in (None, "valid")
            else checks.per_axis("padding", 0 if named else padding, axes, minimum=0)
        )
        stride, dilation = checks.per_axis("stride", stride, axes), checks.per_axis("dilation", dilation, axes)
        return cls(kernel, stride, widths, dilation, checks.integer("groups", groups))

    def window(self, size: Dims) -> Window:
        """For the side with the larger `size`. With "same", an odd cell of padding goes at the end."""
        spans = [(k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True)]
        if not isinstance(self.padding, str):
            before = after = self.padding
        elif self.padding == "causal":
            before, after = tuple(spans), (0,)
        else:
            missing = [
                max(0, (n - 1) // s * s + span + 1 - n) for n, span, s in zip(size, spans, self.stride, strict=True)
            ]
            before, after = tuple(m // 2 for m in missing), tuple(m - m // 2 for m in missing)
        return Window(self.kernel, self.stride, self.dilation, before, after)

    def check_input(self, x: Node, *, is_transposed: bool) -> None:
        require_spatial(x, len(self.kernel), takes_any_length=not (is_transposed or self._pads_by_length))
        if x.dims[-1] % self.groups:
            raise ShapeError(f"its {x.dims[-1]} channels are not a multiple of groups ({self.groups}).")

    def checked_output_padding(self, given: PerAxis) -> Shape:
        extras = checks.per_axis("output_padding", given, len(self.kernel), minimum=0)
        if self.padding == "same" and any(extras):
            raise ArgumentError('output_padding cannot go with padding="same", which fixes the output size.')
        if any(extra >= max(s, d) for extra, s, d in zip(extras, self.stride, self.dilation, strict=True)):
            raise ArgumentError(f"output_padding must be less than the stride or the dilation, got {given}.")
        return extras

    @property
    def _pads_by_length(self) -> bool:
        return self.padding == "same" and self.stride[0] > 1

    def convolved(self, x: Node, weight: Node) -> Node:
        window = self.window(x.dims[1:-1])
        if min(window.positions(x.dims[1:-1])) < 1:
            raise ShapeError(f"its window spans {window.span}, which is more than the padded input.")
        size = tuple(each if is_known(each) else 1 for each in x.dims[1:-1])
        checks.shape("its padded input", (*window.padded(size), x.dims[-1]))
        return Conv(window, self.groups, pads_by_length=self._pads_by_length)(x, weight)

    def transposed(self, x: Node, weight: Node, output_padding: Shape) -> Node:
        """The adjoint of `convolved` with the same weight."""
        if isinstance(self.padding, str):
            size = tuple(n * s for n, s in zip(x.dims[1:-1], self.stride, strict=True))
        else:
            axes = zip(x.dims[1:-1], self.stride, self.padding, self.window(()).span, output_padding, strict=True)
            size = tuple((n - 1) * s - 2 * p + span + extra for n, s, p, span, extra in axes)
        if min(size) < 1:
            raise ShapeError("its padding leaves no output.")
        checks.shape("its padded output", (*self.window(size).padded(size), weight.dims[-2] * self.groups))
        return ConvTranspose(self.window(size), self.groups, size)(x, weight)


def stored_axes(rank: int) -> Shape:
    """The axes of a weight in PyTorch's layout, in the order in which the kernels want them."""
    return (*range(2, rank), 1, 0)


def _kernel_of(weight: Node) -> Shape:
    if not (3 <= len(weight.dims) <= 5 and all(map(is_known, weight.dims))):
        raise ShapeError("the weight needs two axes of channels and one to three of its kernel, and no batch.")
    return weight.dims[2:]


@operation()
def conv(
    x: Operand,
    weight: Operand,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Node:
    """Cross-correlation of (batch, *size, channels) with a weight of (filters, channels / groups, *kernel)."""
    sliding = Sliding.of(_kernel_of(weight), stride, padding, dilation, groups, is_transposed=False)
    sliding.check_input(x, is_transposed=False)
    if weight.dims[1] * groups != x.dims[-1] or weight.dims[0] % groups:
        raise ShapeError(
            f"the weight must be (filters, {x.dims[-1] // groups}, *kernel), with filters a multiple of groups."
        )
    return sliding.convolved(x, transpose(weight, stored_axes(len(weight.dims))))


@operation()
def conv_transpose(
    x: Operand, weight: Operand, *, stride: PerAxis = 1, padding: PerAxis | str = 0, output_padding: PerAxis = 0,
    dilation: PerAxis = 1, groups: int = 1,
) -> Node:  # fmt: skip
    """The adjoint of `conv`. The weight is (channels, filters / groups, *kernel)."""
    sliding = Sliding.of(_kernel_of(weight), stride, padding, dilation, groups, is_transposed=True)
    sliding.check_input(x, is_transposed=True)
    if weight.dims[0] != x.dims[-1]:
        raise ShapeError(f"the weight must be ({shown(x.dims[-1])}, filters / groups, *kernel).")
    stored = transpose(weight, stored_axes(len(weight.dims)))
    return sliding.transposed(x, stored, sliding.checked_output_padding(output_padding))


def pooling_window(size: PerAxis, stride: PerAxis | None, padding: PerAxis, axes: int) -> Window:
    kernel, widths = checks.per_axis("size", size, axes), checks.per_axis("padding", padding, axes, minimum=0)
    if any(2 * width > length for width, length in zip(widths, kernel, strict=True)):
        raise ArgumentError(f"padding can be at most half the window's size ({size}), got {padding}.")
    return Window(
        kernel, kernel if stride is None else checks.per_axis("stride", stride, axes), (1,) * axes, widths, widths
    )


def pooled(x: Node, pool: MaxPool | AvgPool) -> Node:
    require_spatial(x, len(pool.window.kernel), takes_any_length=not pool.window.before[0])
    if min(pool.window.positions(x.dims[1:-1])) < 1:
        raise ShapeError("its window is larger than the padded input.")
    return pool(x)


def _window_over(x: Node, *options: PerAxis | None) -> Window:
    if not 3 <= len(x.dims) <= 5:
        raise ShapeError("it needs (batch, *size, channels), with one to three axes of size.")
    return pooling_window(*options, len(x.dims) - 2)  # type: ignore[arg-type, call-arg]


@operation()
def max_pool(x: Operand, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0) -> Node:
    """The largest value in each window, for each channel. The stride defaults to the size."""
    return pooled(x, MaxPool(_window_over(x, size, stride, padding)))


@operation()
def avg_pool(x: Operand, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0) -> Node:
    """The mean of each window, for each channel. Padding counts as zeros."""
    return pooled(x, AvgPool(_window_over(x, size, stride, padding)))
