"""First values for parameters. Shapes are as in the state dict: (outputs, inputs, *kernel)."""

import math
from dataclasses import dataclass

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape

_GAINS = {"glorot": 1.0, "he": 2.0, "lecun": 1.0}
NAMES = (*(family + kind for family in _GAINS for kind in ("", "_uniform", "_normal")), "orthogonal", "zeros")


def zeros(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.zeros(shape, np.float32)


def ones(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.ones(shape, np.float32)


def constant(value: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.full(shape, value)


def standard_normal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def orthogonal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # without which the distribution is not uniform
    return (q if rows >= columns else q.T).reshape(shape)


@dataclass(frozen=True)
class Named:
    """The initializer called `name`, for a weight with `fan_in` terms in each sum and `fan_out` uses of each input."""

    name: str
    fan_in: float
    fan_out: float

    def __call__(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        family, _, distribution = self.name.partition("_")
        if family not in _GAINS:
            return {"orthogonal": orthogonal, "zeros": zeros}[family](rng, shape)
        variance = _GAINS[family] / ((self.fan_in + self.fan_out) / 2 if family == "glorot" else self.fan_in)
        if distribution == "normal":
            return standard_normal(rng, shape) * math.sqrt(variance)
        return (rng.random(shape, np.float32) - 0.5) * math.sqrt(12 * variance)


def check_name(name: str) -> str:
    return checks.choice("init", name, NAMES)
