"""The linear recurrent unit of Orvieto et al. (2023)."""

import functools
import math

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.engine.carry import ParameterJacobian, StepJacobians
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, lru
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS, Backward, Composite
from jitnet.layers.linear import Dense
from jitnet.layers.recurrent import Recurrent
from jitnet.ops.nodes import Node
from jitnet.products.matmul import by_weight

_MODE_KEYS = ("weight_ih", "nu_log", "theta_log", "gamma_log")


class Modes(Recurrent):
    """An LRU without its read-out: it gives the real parts of the state and then the imaginary ones."""

    _parts, _state_jacobian = 2, "diagonal"

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (*super()._output_shape(*shapes)[:-1], 2 * self.units)

    def _operations(self, *shapes: Shape) -> int:
        return math.prod(shapes[0]) * 2 * self.units

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        weight, *rates = self._parameters.values()
        table = plan.array((lru.TABLE_ROWS, self.units), resident=True)
        lengths = plan.lengths_of(x)
        plan.prepare(lru.fill_table, 1, *(each.value for each in rates), table)
        product = by_weight(plan, weight, x.shape)
        given = product.forward(x)
        state = self._first_state(plan, x)
        nothing = plan.tensor((0,))
        before = plan.tensor(given.shape)
        y = plan.tensor(self._output_shape(x.shape))
        plan.each(
            lru.scan, given, lengths, table, self._reverse, *state, before, y if self.return_sequences else nothing
        )
        if not self.return_sequences:
            plan.each(copies.join_rows, *state, 1, y)

        def trace_jacobians() -> StepJacobians:
            within_unit = plan.tensor((2, 2, self.units))
            by_given = plan.tensor((2, 2 * self.units))
            uses = [ParameterJacobian(each, plan.tensor((2, self.units))) for each in rates]
            plan.each(lru.step_jacobians, table, given, before, within_unit, by_given, *(use.jacobian for use in uses))
            return StepJacobians(within_unit, ParameterJacobian(weight, by_given, x), None, uses)

        d_state = self._note_recurrence(plan, x, trace_jacobians)

        def backward(dy: Tensor) -> list[Tensor | None]:
            d_state[:], d_given = [plan.zeros(part.shape) for part in state], plan.tensor(given.shape)
            if not self.return_sequences:
                plan.each(copies.split_rows, dy, 1, *d_state)
            arguments = (dy if self.return_sequences else nothing, lengths, table, self._reverse, given, before)
            plan.each(lru.scan_backward, *arguments, *d_state, d_given, *map(plan.sums_or_discard, rates))
            if weight.trainable:
                product.weight_gradient(x, d_given)
            return [product.input_gradient(d_given) if x.needs_gradient else None]

        return y, backward


def _squared_radii(r_min: float, r_max: float, units: int) -> np.ndarray:
    return r_min**2 + (r_max**2 - r_min**2) * (np.arange(units) + 0.5) / units


def _first_nu_log(r_min: float, r_max: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(-0.5 * np.log(_squared_radii(r_min, r_max, *shape)))


def _first_gamma_log(r_min: float, r_max: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 0.5 * np.log1p(-_squared_radii(r_min, r_max, *shape))


def _first_theta_log(max_phase: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(max_phase * (1 - rng.random(shape)))


@LAYERS.register("lru")
class LRU(Composite, Recurrent):
    """s = λ s + γ B x and y = Re(C s) + b, for `units` complex modes that do not mix. It has no activation.

    λ = exp(−exp(nu_log) + i exp(theta_log)) always lies inside the unit circle, and γ = exp(gamma_log). At first the
    λ are spread over the ring from `r_min` to `r_max`, at angles up to `max_phase`, and γ = √(1 − |λ|²).
    """

    def __init__(
        self,
        units: int,
        *,
        return_sequences: bool = False,
        r_min: float = 0.5,
        r_max: float = 0.999,
        max_phase: float = math.pi,
        name: str | None = None,
    ) -> None:
        super().__init__(units, return_sequences=return_sequences, name=name)
        self.r_max = checks.number("r_max", r_max, above=0, maximum=1)
        self.r_min = checks.number("r_min", r_min, minimum=0, maximum=self.r_max, below=1)
        self.max_phase = checks.number("max_phase", max_phase, above=0)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        features, n, ring = shapes[0][-1], self.units, (self.r_min, self.r_max)
        rate = functools.partial(Parameter, (n,), is_weight=False)
        return {
            "weight_ih": Parameter((2 * n, features), initializers.Named("lecun", 2 * features, n), axes=(1, 0)),
            "nu_log": rate(functools.partial(_first_nu_log, *ring)),
            "theta_log": rate(functools.partial(_first_theta_log, self.max_phase)),
            "gamma_log": rate(functools.partial(_first_gamma_log, *ring)),
            "weight_ho": Parameter((n, 2 * n), initializers.Named("lecun", n, n), axes=(1, 0)),
            "bias_ho": rate(initializers.zeros),
        }

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        modes = self._part(Modes(self.units, return_sequences=self.return_sequences), {key: key for key in _MODE_KEYS})
        modes._reverse = self._reverse
        read_out = self._part(Dense(self.units), {"weight": "weight_ho", "bias": "bias_ho"})
        return Node(read_out, (Node(modes, inputs, (*shape[:-1], 2 * self.units)),), shape)
