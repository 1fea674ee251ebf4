"""A parameter as the author of a `CustomLayer` sees it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError, ShapeError
from jitnet.engine.parameters import Initializer
from jitnet.engine.parameters import Parameter as Held


def _first_value(initializer: Initializer, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    try:
        return np.broadcast_to(initializer(rng, shape), shape)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"A parameter's initializer must take (rng, shape) and return an array of that shape, {shape}: {error}"
        ) from error


class Parameter:
    """An array that a `CustomLayer` learns or keeps.

    Args:
        initializer: Takes a random generator and the shape, and returns the first value.
        is_weight: False for a bias, which penalties and decay can leave out.
        learned: False for a statistic, which gets no gradient.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        initializer: Initializer,
        *,
        is_weight: bool = True,
        learned: bool = True,
    ) -> None:
        self._held = Held(
            () if shape == () else checks.sizes("shape", shape),
            functools.partial(_first_value, initializer),
            is_weight=checks.flag("is_weight", is_weight),
            learned=checks.flag("learned", learned),
        )

    @classmethod
    def _of(cls, held: Held) -> "Parameter":
        parameter = cls.__new__(cls)
        parameter._held = held
        return parameter

    @property
    def value(self) -> np.ndarray:
        """Assigning to it copies into the same array, which the network's plans point to."""
        return self._held.value

    @value.setter
    def value(self, new: Any) -> None:
        if np.shape(new) != self._held.shape:
            raise ShapeError(f"This parameter's value must have shape {self._held.shape}, got {np.shape(new)}.")
        self._held.value[...] = new

    @property
    def frozen(self) -> bool:
        return self._held.frozen
