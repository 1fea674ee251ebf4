"""What every method of multiplying by a weight offers."""

from abc import ABC, abstractmethod

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import reductions
from jitnet.kernels.tiles.base import ADD_BIAS, RECTIFY


class Product(ABC):
    """`Y = X W`, where x holds X's rows and W is the weight as (depth, filters). Methods add calls to the plan."""

    def __init__(self, plan: Plan, weight: Parameter) -> None:
        self.plan, self.weight, self.filters = plan, weight, weight.value.shape[-1]
        self.matrix = weight.value.reshape(-1, self.filters)

    @abstractmethod
    def forward(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor: ...

    @abstractmethod
    def input_gradient(self, dy: Tensor) -> Tensor:
        """The adjoint of `forward`, and so a transposed convolution's forward pass."""

    @abstractmethod
    def weight_gradient(self, x: Tensor, dy: Tensor) -> None: ...

    def backward(self, x: Tensor, dy: Tensor) -> Tensor | None:
        """Both gradients, as far as they are needed."""
        if self.weight.trainable:
            self.weight_gradient(x, dy)
        return self.input_gradient(dy) if x.needs_gradient else None

    def ending(self, bias: Parameter | None, rectify: bool) -> tuple[np.ndarray, int]:
        """The bias, which may be empty, and the tile's flags."""
        return bias.value if bias else np.zeros(0, self.plan.dtype), ADD_BIAS * (bias is not None) + RECTIFY * rectify


def bias_gradient(plan: Plan, dy: Tensor, *biases: Parameter | None) -> None:
    """Biases that are always added together share their sums."""
    if trainable := [bias for bias in biases if bias is not None and bias.trainable]:
        plan.each(reductions.add_column_sums, dy, plan.gradient_sums(trainable[0], twins=trainable[1:]))
