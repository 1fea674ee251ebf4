"""The symbolic values that a graph is made of."""

import enum
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError
from jitnet.ir.operators import Operators
from jitnet.ir.sizes import BATCH, OPEN, Dims, describe, follows_batch, is_known, shown

_SERIALS = itertools.count()


class DType(enum.IntEnum):
    """The type of a node's values. Mixing two gives the later one.

    Only INT64 is stored as integers. The others are stored in the network's float type, which holds truth values and
    small integers exactly, so that a mask or a position can meet a float without a conversion.
    """

    BOOL = 0
    SMALL_INT = 1  # such as a position, a count of truth values, or a short literal
    INT64 = 2
    FLOAT = 3


def dtype_named(name: Any) -> DType:
    """The type that a user means by "int64", "bool", or None for the network's float type."""
    names = {"int64": DType.INT64, "int": DType.INT64, "bool": DType.BOOL}
    names |= dict.fromkeys(("float", "float32", "float64"), DType.FLOAT)
    text = "float" if name is None else getattr(name, "__name__", str(name))
    return names[checks.choice("dtype", text, tuple(names))]


class Node(Operators):
    """A value in a graph.

    In the graph that a user builds, `op` is a layer or a call of a function of `jn.ops`. A network expands that graph
    into one whose every `op` is a `Primitive`. An input's `op` is None.

    Attributes:
        dims: The sizes of all axes, including the batch.
        shape: The shape of one sample, with None for a sequence's length. Without a batch, it has all the axes.
        origin: The layer or the call that a primitive came from, for messages and profiles.
    """

    __match_args__ = ("op", "inputs")

    def __init__(
        self, op: Any, inputs: Sequence["Node"], dims: Dims, dtype: DType = DType.FLOAT, origin: str | None = None
    ) -> None:
        self.op: Any = op
        self.inputs, self.dtype, self.origin, self._serial = tuple(inputs), dtype, origin, next(_SERIALS)
        self.dims: Dims = tuple(size if is_known(size) or follows_batch(size) else OPEN for size in dims)
        self.shape: Shape = tuple(map(shown, self.dims[1:] if self.has_batch else self.dims))

    @property
    def layer(self) -> Any:
        return self.op

    @property
    def has_batch(self) -> bool:
        return self.dims[:1] == (BATCH,)

    def with_inputs(self, inputs: Sequence["Node"]) -> "Node":
        """The same operation on other inputs of the same sizes and types."""
        return self if tuple(inputs) == self.inputs else Node(self.op, inputs, self.dims, self.dtype, self.origin)

    def described(self) -> str:
        return self.origin or repr(self.op)

    def __bool__(self) -> bool:
        raise ArgumentTypeError(
            "A node has no value while the graph is built, so Python's if, and, or, max and min cannot decide by it. "
            "Use ops.where(condition, a, b), & and |, or ops.maximum and ops.minimum. To tell a node from None, "
            "write `is not None`."
        )

    def __float__(self) -> float:
        raise ArgumentTypeError("A node has no value while the graph is built. Use jn.ops, not Python's math.")

    def __repr__(self) -> str:
        size = f"shape {self.shape}" if self.has_batch else f"shape {describe(self.dims)} in all"
        return f"<output of {self.op or 'Input'}, {size}>"


def made_from_now_on() -> Callable[[Node], bool]:
    """A test for the nodes that are yet to be made, by which a loop knows the calls of its own step function."""
    first = next(_SERIALS)
    return lambda node: node._serial > first


def dims_of(shape: Sequence[int | None]) -> Dims:
    """The sizes of a batch of samples of this shape."""
    return (BATCH, *(OPEN if size is None else size for size in shape))


def placeholder(shape: Sequence[int | None], dtype: DType = DType.FLOAT) -> Node:
    """An input for jitnet's own graphs, whose samples may have no axes."""
    return Node(None, (), dims_of(shape), dtype)


class Input(Node):
    """An input of a `Graph`, given the shape of one sample. A first size of None allows sequences of any length.

    `dtype` is "int64", "bool", or None for the network's float type.
    """

    def __init__(self, shape: int | Sequence[int | None], dtype: Any = None) -> None:
        super().__init__(None, (), dims_of(checks.open_shape("the input shape", shape)), dtype_named(dtype))


def in_order(
    outputs: Sequence[Node], known: Container[Node] = (), sources: Callable[[Node], Sequence[Node]] | None = None
) -> list[Node]:
    """The outputs and all the nodes that they depend on, in topological order. The walk ends at `known` nodes."""
    ordered: dict[Node, None] = {}
    pending = [node for node in reversed(outputs) if node not in known]
    while pending:
        inputs = sources(pending[-1]) if sources else pending[-1].inputs
        if waiting := [node for node in inputs if node not in ordered and node not in known]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
