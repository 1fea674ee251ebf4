"""What recurrent layers hand from one replay of a plan to the next, when a sequence is taken in parts."""

from typing import NamedTuple

import numpy as np

from jitnet.engine.device import Device
from jitnet.engine.operands import Buffer, Tensor
from jitnet.engine.parameters import Parameter


class ParameterJacobian(NamedTuple):
    """How a parameter of (inputs, columns) acts on some values within one step.

    The derivative of value r by the cell [i, q] is `jacobian[r, q] * factor[i]`. A parameter of one row has no factor.
    Nor has one that does not simply multiply an input: the jacobian then has a column for each of its cells, with each
    row of the parameter padded to whole vectors.
    """

    parameter: Parameter
    jacobian: Tensor
    factor: Tensor | None = None


class StepJacobians(NamedTuple):
    """The derivatives of one step of a recurrent layer, whose state has one or two parts of equally many units.

    Column q of a parameter acts on unit q mod units alone, so these uses have one row of jacobian for each part.
    """

    within_unit: Tensor  # (parts, parts, units): a unit's new state by its old one, other than through `from_state`
    from_input: ParameterJacobian
    from_state: ParameterJacobian | None
    others: list[ParameterJacobian]


class Carry:
    """The states of all the plan's recurrent layers, as they were before a replay and as they are after it."""

    def __init__(self, size: int, capacity: int, dtype: np.dtype, device: Device) -> None:
        self.before = device.zeros(size * capacity, dtype)
        self.after = device.zeros(size * capacity, dtype)
        self._capacity, self._taken = capacity, 0

    def take(self, units: int) -> tuple[Tensor, Tensor]:
        """Room for the next part of a state, before and after."""
        start, self._taken = self._taken, self._taken + units * self._capacity
        before, after = (flat[start : self._taken].reshape(-1, units) for flat in (self.before, self.after))
        return _tensor_of(before), _tensor_of(after)


def _tensor_of(matrix: np.ndarray) -> Tensor:
    return Tensor(Buffer(matrix.shape[1], matrix.dtype, matrix), matrix.shape[1:])
