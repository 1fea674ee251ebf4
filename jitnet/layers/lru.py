"""The linear recurrent unit of Orvieto et al. (2023)."""

import functools
import math

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.layers import initializers
from jitnet.layers.base import LAYERS
from jitnet.layers.recurrent import Recurrent
from jitnet.primitives.recurrence import LinearRecurrence


def _squared_radii(r_min: float, r_max: float, units: int) -> np.ndarray:
    return r_min**2 + (r_max**2 - r_min**2) * (np.arange(units) + 0.5) / units


def _first_nu_log(r_min: float, r_max: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(-0.5 * np.log(_squared_radii(r_min, r_max, *shape)))


def _first_gamma_log(r_min: float, r_max: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 0.5 * np.log1p(-_squared_radii(r_min, r_max, *shape))


def _first_theta_log(max_phase: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.log(max_phase * (1 - rng.random(shape)))


@LAYERS.register("lru")
class LRU(Recurrent):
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

    def _forward(self, x: Node, weight_ho: Node, bias_ho: Node, reverse: bool = False, **of_modes: Node) -> Node:
        modes = LinearRecurrence(units=self.units, returns_sequence=self.return_sequences, reverse=reverse)
        return modes(x, *of_modes.values()) @ weight_ho + bias_ho
