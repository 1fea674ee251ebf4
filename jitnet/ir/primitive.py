"""What the compiler asks of a primitive, and the rules that say where each axis of a result comes from."""

import enum
import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from jitnet.core import checks
from jitnet.core.errors import ShapeError
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.sizes import BATCH, Dims, Size, describe, follows_batch, is_known
from jitnet.kernels import copies

Source = tuple[int, int]  # an operand's position, and one of its axes
Gradients = Sequence[Node | None]
SAVED = "saved"  # the further output in which a primitive keeps what its backward pass needs


class TimeUse(enum.IntEnum):
    """Which steps of a sequence the output for one step depends on."""

    OWN_STEP = 0
    PAST = 1
    NEIGHBOURS = 2  # as in a convolution, which is given zeros for padding
    ALL_STEPS = 3
    FIXED_LENGTH = 4  # and it cannot tell padding from data


class Axis(NamedTuple):
    """An axis of a result, with the operands' axes that run along it. That tells where batch and time end up."""

    size: Size
    sources: tuple[Source, ...] = ()
    mixes: bool = False  # whether a position depends on other positions along it


class Padding(Protocol):
    """What a primitive may ask about the padded steps of its operands."""

    def time_axes(self, operand: int) -> Collection[int]: ...

    def lengths(self, operand: int) -> Node:
        """Each sample's number of real steps, as int64 of shape (batch,)."""

    def broadcast_lengths(self, operand: int) -> Node:
        """The lengths in a shape and a type that can be compared with the operand's positions."""

    def masked(self, operand: int, fill: float = 0.0) -> Node:
        """The operand with `fill` in its padding."""

    def finite(self, operand: int) -> Node:
        """The operand, masked only if its padding might hold NaN or infinity."""


class Primitive:
    """An operation of the compiler's graph. Calling it on nodes gives the node of its result.

    Most are frozen dataclasses, so that equal work is found and done once. One that draws random numbers or keeps state
    compares by identity. None holds the batch size or a sequence's length, so one graph serves them all.
    """

    reads: ClassVar[int | None] = None  # how many operands it reads; the rest are there for their shapes
    differentiable: ClassVar[slice] = slice(None)  # the operands that get a gradient
    exact: ClassVar[slice] = slice(0)  # the operands that may be int64; the others are converted to floats

    only_rearranges: ClassVar[bool] = False  # it keeps the values and their order
    differs_in_training: ClassVar[bool] = False
    fewest_samples: ClassVar[int] = 1  # that a thread should take at a time
    link: Any = None  # "softmax" or "sigmoid", if it gives probabilities
    state_shape: Any = None  # (parts, units) of the state that it carries from one window of a sequence to the next

    def axes(self, *dims: Dims) -> list[Axis]:
        """The shape rule. Raises `ShapeError` if the operands do not suit."""
        return kept(dims[0])

    def dtype(self, *dtypes: DType) -> DType:
        return DType.FLOAT

    def lower(self, at: Any) -> Any:
        """Add the kernel calls at a `Site`, and return the result."""
        raise NotImplementedError

    def can_lower(self, device: Any) -> bool:
        """Whether it has kernels for the device. If not, the compiler uses its decomposition."""
        return type(self).lower is not Primitive.lower

    def decompose(self, inputs: Sequence[Node]) -> Node | None:
        """The same result from simpler primitives. ONNX and, by default, the derivative follow from it."""
        return None

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients | None:
        """The gradient of each `differentiable` operand, in primitives that have derivatives themselves.

        Gradients that nothing needs cost nothing. None means that the decomposition is differentiated instead.
        """
        return None

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients | None:
        """Like `derivative`, for the pass that is not differentiated again, and so may use fused kernels."""
        return self.derivative(inputs, y, dy)

    def derivative_of_results(self, node: Node, seeds: Mapping[Any, Node], wanted: Container[Node]) -> Gradients:
        """Like `derivative`, where only further outputs have gradients. `seeds` has those by name."""
        return [None] * len(node.inputs[self.differentiable])

    def multiply_adds(self, node: Node) -> int:
        """The work for one sample, if there is much more of it than there are values in the result."""
        return 0

    def takes_bias(self, node: Node) -> bool:
        """Whether `lower` adds the bias of `Site.epilogue` along the last axis."""
        return False

    def takes_relu(self, node: Node) -> bool:
        """Whether `lower` applies the ReLU of `Site.epilogue`."""
        return False

    def sums_batch(self, *dims: Dims) -> bool:
        """Whether the result is a sum with one term for each sample."""
        return False

    # Sequences

    takes_padding: ClassVar[bool] = True  # if not, a graph with padding uses its decomposition
    keeps_finite: Any = True  # whether finite operands give a finite result

    def stepped_inputs(self, inputs: Sequence[Node]) -> Sequence[Node]:
        """Of a primitive with a `state_shape`: the operands whose steps it goes through."""
        return inputs[:1]

    def mixed(self, *dims: Dims) -> set[Source]:
        """The operands' axes along which it combines or moves values."""
        axes = self.axes(*dims)
        every = {(operand, axis) for operand, own in enumerate(dims[: self.reads]) for axis in range(len(own))}
        followed = {source for axis in axes for source in axis.sources}
        return (every - followed) | {source for axis in axes if axis.mixes for source in axis.sources}

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        """Which steps it looks at, if these of its `mixed` axes are time."""
        return TimeUse.FIXED_LENGTH

    def output_steps(self, steps: Any) -> Any:
        """The result's length for an operand's, which may be an array or a node. None if the result is no sequence."""
        return steps

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        """Groups of these operands (with their time axes) that must be equally long. The first leads the result."""
        return [list(operands)]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        """The result that each sequence would give alone. Its gradient must be zero at the operands' padding."""
        return self(*inputs)

    def __call__(self, *inputs: Node) -> Node:
        if any(x.dtype is DType.INT64 for x in inputs):
            converted = set(range(len(inputs))[: self.reads]) - set(range(len(inputs))[self.exact])
            inputs = tuple(stored_as(x, DType.FLOAT) if place in converted else x for place, x in enumerate(inputs))
        dims = tuple(axis.size for axis in self.axes(*(x.dims for x in inputs)))
        if len(dims) > 32 or math.prod(filter(is_known, dims)) > checks.MOST_VALUES:
            raise ShapeError(f"the result, {describe(dims)}, would be too large.")
        if min(dims, default=1) < 1:
            raise ShapeError("the result would be empty.")
        return Node(self, inputs, dims, self.dtype(*(x.dtype for x in inputs)))

    def _expanded(self, node: Node, inputs: Sequence[Node]) -> Node:
        return self(*inputs)


class KeepsType(Primitive):
    """A primitive that only moves the values of its first operand."""

    exact = slice(None)

    def dtype(self, *dtypes: DType) -> DType:
        return dtypes[0]


@dataclass(frozen=True)
class Alias(KeepsType):
    """Its operand under another name, so that a gradient can be taken by one and not the other."""

    only_rearranges = True

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [dy]


@dataclass(frozen=True)
class Cast(Primitive):
    """Its operand in another type. A float becomes an integer by dropping its fraction."""

    to: DType
    differentiable, exact = slice(0), slice(None)

    def dtype(self, *dtypes: DType) -> DType:
        return self.to

    def lower(self, at: Any) -> Any:
        return at.operands[0] if at.operand_dtypes[0] == at.dtype else at.result_of(copies.copy, at.operands[0])


def stored_as(x: Node, dtype: DType) -> Node:
    """x, converted if its type is not stored as `dtype` is."""
    return x if (x.dtype is DType.INT64) == (dtype is DType.INT64) else Cast(dtype)(x)


def promoted(inputs: Sequence[Node]) -> list[Node]:
    """The operands, all stored as their common type is."""
    common = max(x.dtype for x in inputs)
    return [stored_as(x, common) for x in inputs]


@dataclass(frozen=True)
class Output(Primitive):
    """A further result of its first operand's primitive, such as a pooling's winners or a weight's gradient.

    It has the shape of its last operand, which may be the first.
    """

    name: Any
    result: DType = DType.FLOAT
    reads, differentiable, exact = 1, slice(1), slice(None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return kept(dims[-1], len(dims) - 1)

    def dtype(self, *dtypes: DType) -> DType:
        return self.result


class FusedGradient(Primitive):
    """The kernels of another primitive's `backward`, which give the gradients of all its operands at once.

    Its operands are that primitive's, then the result's gradient, and last whatever its `lower` kept as the output
    SAVED. Its result is the first operand's gradient. Operand k's is the further output with the name `str(k)`.
    """

    exact = slice(None)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *kept(dims[0])[1:]]

    def of(self, inputs: Sequence[Node], y: Node, dy: Node, count: int) -> list[Node]:
        """The gradients of the first `count` operands."""
        first = self(*inputs, dy, Output(SAVED)(y))
        return [first, *(Output(str(place))(first, inputs[place]) for place in range(1, count))]


def read_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[: node.op.reads] if node.op else ()


def label(result: Node, inputs: Sequence[Node], origin: str | None) -> Node:
    """Set the `origin` of the new primitives between the inputs and the result."""
    for node in in_order([result], set(inputs), lambda node: () if node.origin else node.inputs) if origin else ():
        if isinstance(node.op, Primitive):
            node.origin = node.origin or origin
    return result


def before_reshaping(node: Node) -> Node:
    """The node that computed these values, which may since have been given another shape."""
    while isinstance(node.op, Primitive) and node.op.only_rearranges:
        node = node.inputs[0]
    return node


def kept(dims: Dims, operand: int = 0) -> list[Axis]:
    """The axes of an operand, each unchanged."""
    return [Axis(size, ((operand, axis),)) for axis, size in enumerate(dims)]


def along(axes: list[Axis], axis: int, size: Size | None = None) -> list[Axis]:
    """The axes of an operation that works along one of them, and may change its size."""
    return [*axes[:axis], Axis(axes[axis].size if size is None else size, axes[axis].sources, True), *axes[axis + 1 :]]


def batch_axis(*dims: Dims) -> Axis:
    """The first axis of an operation that takes each sample by itself, from every operand that has the batch."""
    return Axis(dims[0][0], tuple((operand, 0) for operand, own in enumerate(dims) if own))


def broadcast(*operands: Sequence[Axis]) -> list[Axis]:
    result = []
    for place in range(-max(map(len, operands)), 0):
        met = [axes[place] for axes in operands if len(axes) >= -place]
        if len(sizes := {axis.size for axis in met} - {1}) > 1:
            raise ShapeError(f"the sizes {describe(tuple(sorted(sizes)))} meet on axis {place}, and do not broadcast.")
        result.append(Axis(max(sizes, default=1), tuple(source for axis in met for source in axis.sources)))
    return result


def by_rows(node: Node) -> set[int] | None:
    """The operands that have a row for each sample, or None unless the result can be computed sample by sample."""
    dims = [source.dims for source in node.inputs]
    if not node.has_batch or (first := node.op.axes(*dims)[0]).mixes:
        return None
    sources = [(operand, axis) for operand, axis in first.sources if dims[operand][axis] == BATCH]
    return None if any(axis for _, axis in sources) or not sources else {operand for operand, _ in sources}


def looks_across_batch(node: Node) -> bool:
    """Whether a sample's result depends on the other samples in its batch, or on their number."""
    if not node.op:
        return False
    dims = [source.dims for source in node.inputs]
    if any(follows_batch(dims[operand][axis]) for operand, axis in node.op.mixed(*dims)):
        return True
    return any(map(follows_batch, node.dims[1:] if node.has_batch else node.dims))
