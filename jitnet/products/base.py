"""What every method of multiplying by a weight offers."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.formulas.activations import ActivationFormula
from jitnet.kernels import reductions
from jitnet.kernels.finishing import ACTIVATIONS, Finish, Finishing
from jitnet.kernels.tiles.base import ADD_BIAS, RECTIFY


class Epilogue(NamedTuple):
    """What a kernel applies to its result as it writes it, in this order. Only a dense product takes the last two."""

    bias: Parameter | None = None
    has_relu: bool = False
    activation: ActivationFormula | None = None
    residual: Tensor | None = None

    @property
    def floor(self) -> float:
        """The least value of the result."""
        return 0.0 if self.has_relu else -math.inf

    def for_tile(self, dtype: np.dtype) -> tuple[np.ndarray, int]:
        """The bias, which may be empty, and the tile's flags."""
        flags = (ADD_BIAS if self.bias else 0) | (RECTIFY if self.has_relu else 0)
        return self.bias.value.reshape(-1) if self.bias else np.zeros(0, dtype), flags

    def finishing(self, plan: Plan) -> Finishing:
        options = ACTIVATIONS.index(self.activation), int(self.residual is not None)
        return Finishing(
            Finish.address(plan.dtype, *options) if any(options) else 0, self.residual or plan.tensor((0,))
        )


NO_EPILOGUE = Epilogue()


class Product(ABC):
    """`Y = X W`, where x holds X's rows and W is the weight as (depth, filters). Methods add calls to the plan."""

    def __init__(self, plan: Plan, weight: Parameter) -> None:
        self.plan, self.weight, self.filters = plan, weight, weight.value.shape[-1]
        self.matrix = weight.value.reshape(-1, self.filters)

    @abstractmethod
    def forward(self, x: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor: ...

    @abstractmethod
    def input_gradient(self, dy: Tensor) -> Tensor:
        """The adjoint of `forward`, and so a transposed convolution's forward pass."""

    @abstractmethod
    def weight_gradient(self, x: Tensor, dy: Tensor, into: Parameter) -> None:
        """Add a term to the gradient of `into`. It is complete after the plan's deferred calls."""

    def backward(self, x: Tensor, dy: Tensor, into: Parameter | None, needs_dx: bool) -> Tensor | None:
        """Both gradients, as far as they are needed, after `forward`."""
        if into:
            self.weight_gradient(x, dy, into)
        return self.input_gradient(dy) if needs_dx else None


def bias_gradient(plan: Plan, dy: Tensor, *biases: Parameter | None) -> None:
    """Biases that are always added together share their sums."""
    if needed := [bias for bias in biases if bias is not None]:
        plan.each(reductions.add_column_sums, dy, plan.gradient_sums(needed[0], (needed[0].size,), needed[1:]))
