"""What every layer is."""

import copy
import inspect
import math
from abc import ABC
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, ShapeError, StateError
from jitnet.core.options import FixedOptions, options_of
from jitnet.core.registry import Registry, construct
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.ir.operators import expanding
from jitnet.ir.sizes import describe, is_per_sample
from jitnet.ops.calls import expansion, users_line
from jitnet.ops.functions.convolution import NEEDS_FIXED_LENGTH
from jitnet.primitives.sources import Read

LAYERS: Registry["Layer"] = Registry("layer")


class Layer(FixedOptions, ABC):
    """A step of a network. To write one, derive from `Module`; or, in NumPy or Numba, from `CustomLayer`.

    A built-in layer is its options, its parameters and a `_forward` of operations. It keeps each constructor argument
    in an attribute of the same name, which is how it is saved. Members with an underscore may change with the engine.
    """

    _input_count: ClassVar[int | None] = 1  # None for two or more
    # How many of the last axes it mixes, if it treats all positions along the others alike, as steps of a sequence need
    axes_mixed: ClassVar[int | None] = None

    _path: tuple[Any, str] | None = None  # the module that it is an attribute of, and the way there
    _last_path: str | None = None  # the name that a network last made of that, for further graphs on the same nodes
    _partner_option: ClassVar[str | None] = None  # the option that names its `_partner`, an earlier layer

    def __init__(self, *, name: str | None = None) -> None:
        self._parameters: dict[str, Parameter] = {}
        self._in_network = False
        self.name = name

    @property
    def name(self) -> str | None:
        """The one that it was given; or else its position in the first network that it joined."""
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentTypeError(f"A layer's name must be text that is not empty, got {name!r}.")
        if self._in_network:
            raise StateError("A layer's name is fixed once it is in a network. Name it when you make it.")
        self._name, self._has_own_name = name, name is not None

    def _check(self, *inputs: Node) -> None:
        """Raise `ShapeError` if the inputs do not suit. It runs before the parameters are made."""
        if self.axes_mixed:
            require_fixed(inputs[0].shape[-self.axes_mixed :])

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {}

    def _forward(self, *inputs: Any, **parameters: Any) -> Node:
        """The output, from the inputs and from a node for each parameter, whose axes are as they lie in memory."""
        raise NotImplementedError

    def _applied(self, inputs: Sequence[Node], parameters: Mapping[str, Parameter]) -> Node:
        with expanding():
            return self._forward(*inputs, **{key: Read(each)() for key, each in parameters.items()})

    def _output_like(self, inputs: Sequence[Node]) -> Node:
        """A node with the sizes and the type of the output, while a user's graph is being built."""
        return self._applied(inputs, self._make_parameters(*(x.shape for x in inputs)))

    def _expanded(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The primitives that run for this layer, given those of its inputs, whose sequences may have other lengths."""
        origin = f"layer {self.name!r} ({type(self).__name__})"
        return expansion(self._applied(inputs, self._parameters), inputs, origin)

    def _named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return iter(self._parameters.items())

    def _options(self) -> dict[str, Any]:
        """The constructor arguments, other than the name, as JSON can hold them."""
        return {key: value for key, value in options_of(self).items() if key != "name"}

    @classmethod
    def _from_options(cls, kind: str, options: dict[str, Any]) -> "Layer":
        """The inverse of `_options`. `kind` is the registered name."""
        return construct(cls, kind, options)

    def copy(self) -> Self:
        """A layer with the same options and weights that belongs to no network."""
        twin = copy.deepcopy(self)
        twin._in_network, twin._last_path = False, None
        twin.name = self.name if self._has_own_name else None
        return twin

    def __copy__(self) -> Self:
        """A parameter lies in one network's buffer, so even a shallow copy needs its own."""
        return copy.deepcopy(self)

    def __call__(self, inputs: Node | Sequence[Node]) -> Node:
        """Apply the layer in a graph."""
        nodes = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        if not all(isinstance(node, Node) for node in nodes):
            raise ArgumentTypeError(
                f"Calling {type(self).__name__} joins it to a jn.Input or another layer's output, got "
                f"{type(inputs).__name__}. To run a network on data, use its predict or forward."
            )
        for node in nodes:
            if not is_per_sample(node.dims) or not (node.shape or self.axes_mixed == 0):
                raise ShapeError(
                    f"{self!r}{users_line()} cannot take {describe(node.dims)}: a layer needs the batch first, and "
                    "then the axes of one sample. Add one with [:, None]; or, for other values, use jn.ops."
                )
        if wanted := self._takes(len(nodes)):
            raise ShapeError(f"{self!r} takes {wanted} input(s), got {len(nodes)}.")
        try:
            self._connect(nodes)
            self._check(*nodes)
            output = self._output_like(nodes)
        except ShapeError as error:
            where = f"Layer {self.name!r}, {self!r}," if self.name else repr(self)
            given = " and ".join(str(node.shape) for node in nodes)
            raise ShapeError(f"{where} cannot take samples of shape {given}: {error}{self._blame()}") from None
        return Node(self, nodes, output.dims, output.dtype)

    def _takes(self, count: int) -> str | None:
        """How many inputs it takes, if not that many."""
        return None if count == (self._input_count or max(count, 2)) else str(self._input_count or "two or more")

    def _blame(self) -> str:
        return f" It is called{line}." if (line := users_line()) else ""

    def _connect(self, inputs: tuple[Node, ...]) -> None:
        """Called when the layer joins a graph, for one that needs a partner among the nodes before it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe_options(self)})"


def describe_options(layer: Layer) -> str:
    """The arguments that differ from their defaults."""
    shown = []
    for name, declared in inspect.signature(type(layer)).parameters.items():
        value = getattr(layer, name, declared.default)
        if isinstance(value, tuple) and len(set(value)) == 1 and name != "shape":
            value = value[0]
        if name != "name" and value is not declared.empty and value != declared.default:
            shown.append(repr(value) if declared.default is declared.empty else f"{name}={value!r}")
    return ", ".join(shown)


def require_fixed(shape: Shape) -> None:
    if None in shape:
        raise ShapeError(NEEDS_FIXED_LENGTH)


def require_positions(shape: Shape) -> None:
    if len(shape) < 2:
        raise ShapeError("it needs at least one axis before the channels.")


def position_axes(x: Node) -> tuple[int, ...]:
    """Those between the batch and the channels."""
    return tuple(range(1, len(x.dims) - 1))


def positions_in(shape: Shape) -> int:
    """The number of cells along all axes but the last."""
    return math.prod(shape[:-1])


def create_layer(name: str, /, **options: Any) -> Layer:
    """A layer from its registered name and its options, as in a config: `create_layer("dense", units=8)`."""
    return LAYERS[name]._from_options(name, options)
