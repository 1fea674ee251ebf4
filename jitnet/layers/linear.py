"""Dense layers, and what they share with convolutions."""

from typing import Any

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.layers import initializers
from jitnet.layers.activations import ActivationLike, as_activation
from jitnet.layers.base import LAYERS, Layer
from jitnet.layers.specs import to_spec
from jitnet.ops.functions.convolution import stored_axes


class Linear(Layer):
    """What dense layers and both kinds of convolution share: a weight, an optional bias and an optional activation."""

    def __init__(self, bias: bool, activation: ActivationLike, init: str, name: str | None) -> None:
        super().__init__(name=name)
        self.bias = checks.flag("bias", bias)
        self.activation = as_activation(activation)
        self.init = initializers.check_name(init)

    def _finished(self, product: Node, bias: Node | None) -> Node:
        y = product if bias is None else product + bias
        return y if self.activation is None else self.activation._forward(y)

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "activation": self.activation and to_spec(self.activation)}

    def _weight_and_bias(self, shape: Shape, fan_in: float, fan_out: float, outputs: int) -> dict[str, Parameter]:
        first = initializers.Named(self.init, fan_in, fan_out)
        weight = {"weight": Parameter(shape, first, axes=stored_axes(len(shape)))}
        return weight | ({"bias": Parameter((outputs,), initializers.zeros, is_weight=False)} if self.bias else {})


@LAYERS.register("dense")
class Dense(Linear):
    """y = x Wᵀ + b along the last axis: (..., features) to (..., units)."""

    axes_mixed = 1

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        activation: ActivationLike = None,
        init: str = "glorot",
        name: str | None = None,
    ) -> None:
        super().__init__(bias, activation, init, name)
        self.units = checks.integer("units", units)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        features = shapes[0][-1]
        return self._weight_and_bias((self.units, features), features, self.units, self.units)

    def _forward(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        return self._finished(x @ weight, bias)
