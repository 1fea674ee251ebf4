"""What every layer is."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from jitnet.core.options import FixedOptions, options_of
from jitnet.core.registry import Registry, construct
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.ops.calls import expanding, label, users_line
from jitnet.ops.dims import describe, is_per_sample
from jitnet.ops.nodes import Node, Operation, TimeUse
from jitnet.ops.primitives.sources import Read

# Takes the output's gradient, adds the backward calls to the plan and returns one gradient for each input. That of
# an input which needs none may be None.
Backward = Callable[[Tensor], Sequence[Tensor | None]]

LAYERS: Registry["Layer"] = Registry("layer")
_LONG = 1 << 16  # stands in for a length that is not known yet
Part = TypeVar("Part", bound="Layer")


class Layer(Operation, FixedOptions, ABC):
    """A step of a network. To write one, derive from `Module`; or, in NumPy or Numba, from `CustomLayer`.

    A layer keeps each constructor argument in an attribute of the same name, which is how it is saved. The members
    with an underscore are what the rest of jitnet asks of a layer, and may change with the engine.
    """

    _input_count: ClassVar[int | None] = 1  # None for two or more
    # How many of the last axes it mixes, if it treats all positions along the others alike, as steps of a sequence need
    axes_mixed: ClassVar[int | None] = None

    _path: tuple[Any, str] | None = None  # the module that it is an attribute of, and the way there

    def __init__(self, *, name: str | None = None) -> None:
        self._parameters: dict[str, Parameter] = {}
        self._in_network = False
        self.name = name

    @property
    def name(self) -> str | None:
        """The one that it was given; or else, in a network, its position."""
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentTypeError(f"A layer's name must be text that is not empty, got {name!r}.")
        if self._in_network:
            raise StateError("A layer's name is fixed once it is in a network. Name it when you make it.")
        self._name, self._has_own_name = name, name is not None

    def _output_shape(self, *shapes: Shape) -> Shape:
        """The shape of one sample's output. Raises `ShapeError` if the input does not suit."""
        return shapes[0]

    def _open_output_shape(self, *shapes: Shape) -> Shape:
        """`_output_shape` for shapes whose first size may be None."""
        if all(None not in shape for shape in shapes):
            return self._output_shape(*shapes)
        if any(None in shape[1:] for shape in shapes):
            return self._with_time_inside(*shapes)
        if any(None not in shape for shape in shapes):
            raise ShapeError("either all of its inputs or none must be sequences of any length.")
        closed = closed_shapes(shapes)
        if self._time_use(*closed) is TimeUse.FIXED_LENGTH:
            raise ShapeError(
                "it needs a fixed length, not None. Sum up the sequence first, with a recurrent layer or "
                "GlobalAvgPool; or, in a strided convolution, give padding as a number."
            )
        shape = self._output_shape(*closed)
        return shape if self._output_steps(_LONG) is None else checks.opened(shape[1:])

    def _with_time_inside(self, *shapes: Shape) -> Shape:
        """As after a transpose. That suits a layer that treats all positions alike, along its leading axes."""
        first = shapes[0]
        alike = len(first) - (len(first) if self.axes_mixed is None or self._mixes_samples else self.axes_mixed)
        if None in first[alike:] or len(set(shapes)) > 1:
            raise ShapeError("the size of None must be its first. Move it there with ops.transpose.")
        return first[:alike] + self._output_shape(*closed_shapes(shapes))[alike:]

    def _time_use(self, *shapes: Shape) -> TimeUse:
        """If the first axis of each input is time."""
        is_per_step = self.axes_mixed is not None and self.axes_mixed < len(shapes[0])
        return TimeUse.OWN_STEP if is_per_step else TimeUse.FIXED_LENGTH

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {}

    def _operations(self, *shapes: Shape) -> int:
        """Multiply-adds, or the like, in one sample's forward pass, where there are several for each output."""
        return 0

    @abstractmethod
    def _trace(self, plan: Plan, *inputs: Any, **options: Any) -> tuple[Tensor, Backward]:
        """Add the forward calls to the plan."""

    def _trace_jacobians(self, plan: Plan, x: Tensor, jacobian: Tensor) -> list[ParameterJacobian]:
        """For RTRL: given the jacobian (rows, outputs) of some values by one step's output, those by the parameters."""
        raise ArgumentError(
            f"RTRL cannot follow the parameters of layer {self.name!r}, {self!r}, through a recurrent layer after it. "
            'Freeze that layer, or use algorithm="bptt".'
        )

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        """The nodes that run for this layer. Most layers are one; some stand for several."""
        return Node(self, inputs, shape)

    def _expanded(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        shapes = [source.shape for source in inputs]
        is_as_built = shapes == [source.shape for source in node.inputs]
        return self._expand(inputs, node.shape if is_as_built else self._open_output_shape(*shapes))

    def _multiply_adds(self, node: Node) -> int:
        return self._operations(*(source.shape for source in node.inputs))

    def _equivalent(self, *inputs: Any, **parameters: Any) -> Node | None:
        """The same in `jn.ops`, if it can be said so. Parameters have their axes as they lie in memory."""
        return None

    def _in_ops(self, inputs: Sequence[Node], parameters: Mapping[str, Parameter] | None = None) -> Node | None:
        with expanding():
            read = {key: Read(each)() for key, each in (parameters or self._parameters).items()}
            return self._equivalent(*inputs, **read)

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
        twin._in_network = False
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
            if not is_per_sample(node._dims) or not (node.shape or self.axes_mixed == 0):
                raise ShapeError(
                    f"{self!r}{users_line()} cannot take {describe(node._dims)}: a layer needs the batch first, and "
                    "then the axes of one sample. Add one with [:, None]; or, for other values, use jn.ops."
                )
        if wanted := self._takes(len(nodes)):
            raise ShapeError(f"{self!r} takes {wanted} input(s), got {len(nodes)}.")
        try:
            self._connect(nodes)
            shape = self._open_output_shape(*(node.shape for node in nodes))
        except ShapeError as error:
            where = f"Layer {self.name!r}, {self!r}," if self.name else repr(self)
            given = " and ".join(str(node.shape) for node in nodes)
            raise ShapeError(f"{where} cannot take samples of shape {given}: {error}{self._blame()}") from None
        if shape:
            checks.shape(f"the output shape of {type(self).__name__}", [1 if size is None else size for size in shape])
        return Node(self, nodes, tuple(shape))

    def _takes(self, count: int) -> str | None:
        """How many inputs it takes, if not that many."""
        return None if count == (self._input_count or max(count, 2)) else str(self._input_count or "two or more")

    def _blame(self) -> str:
        return f" It is called{line}." if (line := users_line()) else ""

    def _connect(self, inputs: tuple[Node, ...]) -> None:
        """Called when the layer joins a graph, for one that needs a partner among the nodes before it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe_options(self)})"


class Composite(Layer):
    """A layer that `_expand` replaces with others, which share its parameters."""

    def _trace(self, plan: Plan, *inputs: Any) -> tuple[Tensor, Backward]:
        raise StateError(f"{type(self).__name__} is expanded into its parts before it is traced.")

    def _part(self, layer: Part, keys: Mapping[str, str]) -> Part:
        """`keys` maps the names of the part's parameters to those that they have here."""
        layer._name = self.name
        layer._parameters = {own: self._parameters[key] for own, key in keys.items() if key in self._parameters}
        return layer


class InOps(Composite):
    """A layer that is nothing but its `_equivalent`, and so needs no kernels, no backward pass and no ONNX twin."""

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        return label(self._of(inputs), inputs, f"layer {self.name!r} ({type(self).__name__})")

    def _of(self, inputs: Sequence[Node], parameters: Mapping[str, Parameter] | None = None) -> Node:
        result = self._in_ops(inputs, parameters)
        assert result is not None
        return result


class Expression(InOps):
    """Its output's shape follows from its `_equivalent` too."""

    def _open_output_shape(self, *shapes: Shape) -> Shape:
        self._check(*shapes)
        return self._of([Node(None, (), shape) for shape in shapes], self._make_parameters(*shapes)).shape

    _output_shape = _open_output_shape

    def _check(self, *shapes: Shape) -> None:
        """Raise `ShapeError` if the input does not suit."""


def closed_shapes(shapes: Sequence[Shape]) -> list[Shape]:
    return [tuple(size or _LONG for size in shape) for shape in shapes]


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


def require_spatial(shape: Shape, axes: int) -> None:
    if len(shape) != axes + 1:
        names = {1: "length", 2: "height, width", 3: "depth, height, width"}[axes]
        raise ShapeError(f"it needs ({names}, channels).")


def require_positions(shape: Shape) -> None:
    if len(shape) < 2:
        raise ShapeError("it needs at least one axis before the channels.")


def position_axes(x: Node) -> tuple[int, ...]:
    """Those between the batch and the channels."""
    return tuple(range(1, len(x._dims) - 1))


def positions_in(shape: Shape) -> int:
    """The number of cells along all axes but the last."""
    return math.prod(shape[:-1])


def create_layer(name: str, /, **options: Any) -> Layer:
    """A layer from its registered name and its options, as in a config: `create_layer("dense", units=8)`."""
    return LAYERS[name]._from_options(name, options)
