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
from jitnet.core.errors import ArgumentTypeError, ShapeError
from jitnet.core.options import options_of
from jitnet.engine.mirrors import keep_on_host, on_host
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter as Held
from jitnet.engine.plan import Plan
from jitnet.layers.base import LAYERS, Backward, Layer
from jitnet.layers.custom_parameter import Parameter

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

    _differs_in_training = True  # for all that jitnet can tell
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

    def _output_shape(self, *shapes: Shape) -> Shape:
        return checks.sizes(f"the output shape of {type(self).__name__}", self.output_shape(shapes[0]))

    def _make_parameters(self, *shapes: Shape) -> dict[str, Held]:
        made = self.make_parameters(shapes[0])
        if not (isinstance(made, Mapping) and all(isinstance(each, Parameter) for each in made.values())):
            raise ArgumentTypeError(
                f"{type(self).__name__}.make_parameters must map names to jn.Parameter, got {made!r}."
            )
        # Copies, since the same declaration may serve several layers
        return {name: dataclasses.replace(each._held) for name, each in made.items()}

    @property
    def _statistics(self) -> list[Held]:
        return [each for each in self._parameters.values() if not each.learned]

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        y = plan.tensor(self._output_shape(x.shape))
        for each in self._parameters.values():
            keep_on_host(each.value)
        statistics = self._statistics if plan.training else []
        saved: Any = None
        is_data: np.ndarray | None = None  # for each step of each sample, where statistics must not see padding

        def taken(array: np.ndarray) -> np.ndarray:
            array = array if is_data is None else array[is_data][:, None]
            array.flags.writeable = False
            return array

        def put(what: str, result: Any, output: np.ndarray) -> None:
            if is_data is None:
                output[...] = self._checked(what, result, output.shape)
            else:
                output[~is_data] = 0
                output[is_data] = self._checked(what, result, (int(is_data.sum()), 1, *output.shape[2:]))[:, 0]

        def run_forward(given: np.ndarray, output: np.ndarray, lengths: np.ndarray | None = None) -> None:
            nonlocal saved, is_data
            is_data = None if lengths is None else np.arange(x.shape[0]) < lengths
            before = [each.value.copy() for each in statistics]
            result, saved = self._pair("forward", self.forward(taken(given), plan.training))
            put("The output", result, output)
            for each, old in zip(statistics, before, strict=True):
                np.copyto(each.value, old, where=~np.isfinite(each.value))  # as BatchNorm does

        def backward(dy: Tensor) -> list[Tensor]:
            dx = plan.tensor(x.shape)
            sums = {name: plan.gradient_sums(each) for name, each in self._parameters.items() if each.trainable}

            def run_backward(given: np.ndarray, output: np.ndarray) -> None:
                result, gradients = self._pair("backward", self.backward(saved, taken(given)))
                put("The input's gradient", result, output)
                for name, shards in sums.items():
                    gradient = self._checked(f"The gradient of {name!r}", gradients.get(name), shards.shape)
                    on_host(shards.rows)[0, : gradient.size] += gradient.reshape(-1)

            plan.on_host(run_backward, dy, dx)
            return [dx]

        plan.on_host(run_forward, x, y, *([x.lengths] if statistics and x.lengths else []))
        return y, backward

    def _pair(self, method: str, result: Any) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ShapeError(f"{type(self).__name__}.{method} must return a pair, got {type(result).__name__}.")
        return result

    def _checked(self, what: str, array: Any, shape: tuple[int, ...]) -> np.ndarray:
        if array is None or np.shape(array) != shape:
            got = "nothing" if array is None else np.shape(array)
            raise ShapeError(f"{what} of {type(self).__name__} must have shape {shape}, got {got}.")
        return np.asarray(array)


def register_layer(name: str) -> Callable[[LayerClass], LayerClass]:
    """A class decorator that lets configs, model files and `create_layer` know a layer as `name`."""
    if not isinstance(name, str):
        raise ArgumentTypeError('register_layer takes the name to save the layer under: @jn.register_layer("a_name").')
    return LAYERS.register(name)
