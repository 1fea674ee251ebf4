"""The symbolic values that join layers and operations into a graph, and what a graph asks of their makers."""

import enum
from collections.abc import Callable, Container, Sequence
from typing import Any, ClassVar

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError
from jitnet.engine.parameters import Parameter
from jitnet.ops.dims import BATCH, OPEN, Dims, describe, follows_batch, is_known, shown
from jitnet.ops.operators import Operators


class TimeUse(enum.IntEnum):
    """Which steps of a sequence the output for one step depends on."""

    OWN_STEP = 0
    PAST = 1
    NEIGHBOURS = 2  # as in a convolution, which is given zeros for padding
    ALL_STEPS = 3
    FIXED_LENGTH = 4  # and it cannot tell padding from data


class Operation:
    """A layer, a call of a function of `jn.ops`, or one of the primitives that those calls stand for."""

    _can_rectify: ClassVar[bool] = False  # whether `_trace` takes `rectify=True`, to apply ReLU in the same pass
    _fewest_samples: ClassVar[int] = 1  # that a thread should take at a time
    _differs_in_training: ClassVar[bool] = False
    _mixes_samples: ClassVar[bool] = False  # by statistics of its own, in training, unless it is frozen
    _is_random_mask: ClassVar[bool] = False  # it multiplies by factors that do not depend on its input
    _shares_draws: ClassVar[bool] = False  # whether `_trace` takes `draws`, a key (see `networks.draws`)
    _only_rearranges: ClassVar[bool] = False
    _state_jacobian: ClassVar[str | None] = None  # "dense" or "diagonal", if it notes a `Recurrence` for RTRL
    _link: Any = None  # "softmax" or "sigmoid", if it gives probabilities
    _parameters: dict[str, Parameter] = {}  # noqa: RUF012

    @property
    def _state_shape(self) -> tuple[int, int] | None:
        """(parts, units) of what it takes from `plan.carry`. A layer that looks at the past cannot stream without."""
        return None

    @property
    def _index_limit(self) -> int | None:
        """If its input must be whole numbers below this."""
        return None

    def _output_steps(self, steps: Any) -> Any:
        """The output's length for an input's, or for an array of them. None if the output is not a sequence."""
        return steps

    def _in_step(self, operands: Sequence[int]) -> list[list[int]]:
        """Its operands that are sequences, in groups that must be equally long. The output follows the first group."""
        return [list(operands)]

    def _multiply_adds(self, node: "Node") -> int:
        """Or the like, in one sample's forward pass, where there are several for each output."""
        return 0

    def _expanded(self, node: "Node", inputs: tuple["Node", ...]) -> "Node":
        """What runs for its node, given what runs for that one's inputs, whose sequences may have other lengths."""
        return node._with(inputs)

    def _in_ops(self, inputs: Sequence["Node"]) -> "Node | None":
        """Of a layer with kernels of its own: the same in primitives, for `ops.grad` and for ONNX."""
        return None


class Node(Operators):
    """A value in a graph that is being put together. `shape` is that of one sample.

    Its first size is None for sequences of any length. A value that all samples share has its whole shape there.
    """

    _origin: str | None = None  # for messages: the call or the layer that a primitive is part of

    def __init__(self, layer: Any, inputs: tuple["Node", ...], shape: Shape) -> None:
        self.layer: Any = layer  # an `Operation`, or None for an input
        self.inputs, self.shape = inputs, shape
        self._dims: Dims = (BATCH, *(OPEN if size is None else size for size in shape))

    @staticmethod
    def _of(layer: Operation | None, inputs: Sequence["Node"], dims: Sequence[int]) -> "Node":
        node = Node(layer, tuple(inputs), ())
        node._dims = tuple(size if is_known(size) or follows_batch(size) else OPEN for size in dims)
        node.shape = tuple(map(shown, node._dims[node._dims[:1] == (BATCH,) :]))
        return node

    def _with(self, inputs: Sequence["Node"]) -> "Node":
        """The same, of other inputs that have the same sizes."""
        node = Node._of(self.layer, inputs, self._dims)
        node._origin = self._origin
        return node

    def _described(self) -> str:
        return self._origin or f"layer {self.layer.name!r} ({type(self.layer).__name__})"

    def __bool__(self) -> bool:
        raise ArgumentTypeError(
            "A node has no value while the graph is built, so Python's if, and, or, max and min cannot decide by it. "
            "Use ops.where(condition, a, b), & and |, or ops.maximum and ops.minimum. To tell a node from None, "
            "write `is not None`."
        )

    def __float__(self) -> float:
        raise ArgumentTypeError("A node has no value while the graph is built. Use jn.ops, not Python's math.")

    def __repr__(self) -> str:
        size = f"shape {self.shape}" if self._dims[:1] == (BATCH,) else f"shape {describe(self._dims)} in all"
        return f"<output of {self.layer or 'Input'}, {size}>"


class Input(Node):
    """An input of a `Graph`, given the shape of one sample. A first size of None allows sequences of any length."""

    def __init__(self, shape: int | Sequence[int | None]) -> None:
        super().__init__(None, (), checks.open_shape("the input shape", shape))


def in_order(
    outputs: Sequence[Node], known: Container[Node] = (), sources: Callable[[Node], Sequence[Node]] | None = None
) -> list[Node]:
    """The outputs and all the nodes that they depend on, each after its inputs. The walk ends at `known` ones."""
    ordered: dict[Node, None] = {}
    pending = [node for node in reversed(outputs) if node not in known]
    while pending:
        inputs = sources(pending[-1]) if sources else pending[-1].inputs
        if waiting := [node for node in inputs if node not in ordered and node not in known]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
