"""The base class for layers written in NumPy or Numba."""

import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError
from jitnet.core.options import options_of
from jitnet.engine.parameters import Parameter as Held
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer, require_fixed
from jitnet.layers.custom_parameter import Parameter
from jitnet.primitives.custom import CallPython

_LONG = 1 << 16  # what `output_shape` is given for a length that is not known yet
LayerClass = TypeVar("LayerClass", bound=type[Layer])
_KEYS_OF_SPECS = {"type", "defined_in", "reuse"}


def _as_json(what: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return [_as_json(what, member) for member in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(what, member) for key, member in value.items()}
    if not isinstance(value, str | int | float | None):
        raise ArgumentTypeError(
            f"{what} cannot be saved: a file holds numbers, text, None, and lists and dicts by text of those, but "
            f"not {value!r}. Keep an array in a jn.Parameter."
        )
    return value


def _noting_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Its signature does not tell what went into a constructor's `**kwargs`."""

    @functools.wraps(init)
    def noting(self: "CustomLayer", *values: Any, **named: Any) -> None:
        if "_parameters" not in vars(self):  # the outermost call
            Layer.__init__(self)
            self._positional_count, self._keywords = len(values), tuple(named)
        init(self, *values, **named)

    return noting


class CustomLayer(Layer):
    """A layer whose passes are Python functions of whole batches.

    Write `forward` and `backward`; `output_shape` if the shape changes; and `make_parameters` if the layer learns.
    Read parameters as `self.parameters[name].value`. Keep nothing from a pass on `self`: a layer may be shared, or
    used by several threads. A layer that treats each step of a sequence alike says so with `axes_mixed = 1`.
    """

    _positional_count = 0
    _keywords: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _noting_arguments(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)  # its passes read its options afresh, so they may change

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Those from `make_parameters`, once the layer is in a network."""
        return {name: Parameter._of(held) for name, held in self._parameters.items()}

    def output_shape(self, shape: Shape, /) -> int | Sequence[int]:
        """The shape of one sample's output."""
        return shape

    def make_parameters(self, shape: Shape, /) -> Mapping[str, Parameter]:
        """For inputs of this shape."""
        return {}

    @abstractmethod
    def forward(self, x: np.ndarray, training: bool) -> tuple[np.ndarray, Any]:
        """The output, and whatever `backward` will need. `x` is read-only, and stays as it is until then."""

    @abstractmethod
    def backward(self, saved: Any, dy: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The gradient of the input, and that of each learned parameter by name, summed over the batch."""

    def _options(self) -> dict[str, Any]:
        kind, declared = type(self).__name__, inspect.signature(type(self)).parameters.values()
        if self._positional_count > sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in declared):
            raise ArgumentTypeError(f"{kind} was given arguments that have no name, so it cannot be saved. Name them.")
        options = {key: value for key, value in options_of(self, self._keywords).items() if key != "name"}
        for key in options.keys() & _KEYS_OF_SPECS:
            raise ArgumentTypeError(f"{kind} cannot be saved with an option called {key!r}: files use that word.")
        return {key: _as_json(f"The option {key!r} of {kind}", value) for key, value in options.items()}

    @classmethod
    def _from_options(cls, kind: str, options: dict[str, Any]) -> Layer:
        if "name" not in options or "name" in inspect.signature(cls).parameters:
            return super()._from_options(kind, options)
        # A graph names every layer, whether or not its constructor takes a name.
        layer = super()._from_options(kind, {key: value for key, value in options.items() if key != "name"})
        layer.name = options["name"]
        return layer

    def _check(self, *inputs: Node) -> None:
        if self.axes_mixed is None:
            require_fixed(inputs[0].shape)
        super()._check(*inputs)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Held]:
        made = self.make_parameters(shapes[0])
        if not (isinstance(made, Mapping) and all(isinstance(each, Parameter) for each in made.values())):
            raise ArgumentTypeError(
                f"{type(self).__name__}.make_parameters must map names to jn.Parameter, got {made!r}."
            )
        # Copies, since the same declaration may serve several layers
        return {name: dataclasses.replace(each._held) for name, each in made.items()}

    def _forward(self, x: Node, /, **parameters: Node) -> Node:
        shape = tuple(size or _LONG for size in x.shape)
        output = checks.sizes(f"the output shape of {type(self).__name__}", self.output_shape(shape))
        alike = 0 if self.axes_mixed is None else max(0, len(shape) - self.axes_mixed)
        if output[:alike] != shape[:alike]:
            require_fixed(x.shape)
            alike = 0
        held = {name: node.op.parameter for name, node in parameters.items()}
        return CallPython(self, held, 1 + alike, output[alike:])(x, *parameters.values())


def register_layer(name: str) -> Callable[[LayerClass], LayerClass]:
    """A class decorator that lets configs, model files and `create_layer` know a layer as `name`."""
    if not isinstance(name, str):
        raise ArgumentTypeError('register_layer takes the name to save the layer under: @jn.register_layer("a_name").')
    return LAYERS.register(name)
