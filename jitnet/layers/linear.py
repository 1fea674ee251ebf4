"""Dense layers, and what they share with convolutions."""

import math
from collections.abc import Callable
from typing import Any

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.layers import initializers
from jitnet.layers.activations import ActivationLike, ReLU, as_activation
from jitnet.layers.base import LAYERS, Backward, Layer
from jitnet.layers.norms import BatchNorm
from jitnet.layers.specs import to_spec
from jitnet.ops.nodes import Node
from jitnet.products.base import Product, bias_gradient
from jitnet.products.matmul import by_weight


class Linear(Layer):
    """What dense layers and both kinds of convolution share: a weight, an optional bias and an optional activation."""

    def __init__(self, bias: bool, activation: ActivationLike, init: str, name: str | None) -> None:
        super().__init__(name=name)
        self.bias = checks.flag("bias", bias)
        self.activation = as_activation(activation)
        self.init = initializers.check_name(init)

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        node = Node(self, inputs, shape)
        return node if self.activation is None else self.activation._expand((node,), shape)

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "activation": self.activation and to_spec(self.activation)}

    def _weight_and_bias(self, shape: Shape, fan_in: float, fan_out: float, outputs: int) -> dict[str, Parameter]:
        first = initializers.Named(self.init, fan_in, fan_out)
        weight = {"weight": Parameter(shape, first, axes=(*range(2, len(shape)), 1, 0))}
        return weight | ({"bias": Parameter((outputs,), initializers.zeros, is_weight=False)} if self.bias else {})

    def _trace_product(
        self, plan: Plan, choose: Callable[[Parameter], Product], x: Tensor, rectify: bool, norm: BatchNorm | None
    ) -> tuple[Tensor, Backward]:
        """`choose` gives the method for a weight. In prediction, a `norm` after the layer is folded into that."""
        own = self._parameters
        own = norm._fold(plan, own["weight"], own.get("bias")) if norm else own
        product, bias = choose(own["weight"]), own.get("bias")
        y = product.forward(x, bias, rectify)

        def backward(dy: Tensor) -> list[Tensor | None]:
            dy = ReLU()._chain(plan, None, y, dy) if rectify else dy
            bias_gradient(plan, dy, bias)
            return [product.backward(x, dy)]

        return y, backward


@LAYERS.register("dense")
class Dense(Linear):
    """y = x Wᵀ + b along the last axis: (..., features) to (..., units)."""

    axes_mixed, _can_rectify = 1, True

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

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:-1], self.units)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        features = shapes[0][-1]
        return self._weight_and_bias((self.units, features), features, self.units, self.units)

    def _operations(self, *shapes: Shape) -> int:
        return math.prod(shapes[0]) * self.units

    def _equivalent(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        return x @ weight if bias is None else x @ weight + bias

    def _trace_jacobians(self, plan: Plan, x: Tensor, jacobian: Tensor) -> list[ParameterJacobian]:
        return [
            ParameterJacobian(parameter, jacobian, x if key == "weight" else None)
            for key, parameter in self._parameters.items()
        ]

    def _trace(
        self, plan: Plan, x: Tensor, *, rectify: bool = False, norm: BatchNorm | None = None
    ) -> tuple[Tensor, Backward]:
        return self._trace_product(plan, lambda weight: by_weight(plan, weight, x.shape), x, rectify, norm)
