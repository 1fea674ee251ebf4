"""The base class for layers written in NumPy or Numba."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jitnet.core.errors import ShapeError
from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.layers.base import LAYERS, Backward, Layer

LayerClass = TypeVar("LayerClass", bound=type[Layer])


class CustomLayer(Layer):
    """A layer whose passes are Python functions of whole batches.

    Write `forward` and `backward`; `output_shape` if the shape changes; and `make_parameters` if the layer learns.
    Read parameters as `self.parameters[name].value`. Keep nothing from a pass on `self`: a layer may be shared, or
    used by several threads. A layer that treats each step of a sequence alike says so with `axes_mixed = 1`.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)  # its passes read its options afresh, so they may change

    @abstractmethod
    def forward(self, x: np.ndarray, training: bool) -> tuple[np.ndarray, Any]:
        """The output, and whatever `backward` will need. `x` is read-only, and stays as it is until then."""

    @abstractmethod
    def backward(self, saved: Any, dy: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The gradient of the input, and that of each learned parameter by name, summed over the batch."""

    def trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        y, saved = plan.tensor(tuple(self.output_shape(x.shape))), [None]

        def run_forward(given: np.ndarray, output: np.ndarray) -> None:
            given.flags.writeable = False
            result, saved[0] = self._pair("forward", self.forward(given, plan.training))
            output[...] = self._checked("The output", result, output.shape)

        def backward(dy: Tensor) -> list[Tensor]:
            dx = plan.tensor(x.shape)
            sums = {name: plan.gradient_sums(each) for name, each in self.parameters.items() if each.trainable}

            def run_backward(given: np.ndarray, output: np.ndarray) -> None:
                given.flags.writeable = False
                result, gradients = self._pair("backward", self.backward(saved[0], given))
                output[...] = self._checked("The input's gradient", result, output.shape)
                for name, lanes in sums.items():
                    gradient = self._checked(f"The gradient of {name!r}", gradients.get(name), lanes.shape)
                    lanes.rows[0, : gradient.size] += gradient.reshape(-1)

            plan.on_host(run_backward, dy, dx)
            return [dx]

        plan.on_host(run_forward, x, y)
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
    return LAYERS.register(name)
