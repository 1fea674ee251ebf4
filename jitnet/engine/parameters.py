"""Parameters, and the two flat buffers that hold all their values and gradients."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.devices import CPU, Device
from jitnet.engine.memory import ALIGNMENT, round_up

Initializer = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclass(eq=False)
class Parameter:
    """An array that a layer learns or keeps.

    Args:
        shape: As the state dict and the initializer have it.
        initializer: Takes a random generator and the shape, and returns the first value.
        axes: The order of those axes in memory, and in `value` and `gradient`, if it is another.
        is_weight: False for biases and norm parameters, which penalties and decay can leave out.
        learned: False for statistics, which get no gradient.
    """

    shape: Shape
    initializer: Initializer = field(repr=False)
    axes: Shape | None = field(default=None, kw_only=True)
    is_weight: bool = field(default=True, kw_only=True)
    learned: bool = field(default=True, kw_only=True)
    frozen: bool = field(default=False, init=False)
    offset: int = field(default=0, init=False, repr=False)
    value: np.ndarray = field(init=False, repr=False)
    gradient: np.ndarray = field(init=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def trainable(self) -> bool:
        return self.learned and not self.frozen

    def initialize(self, rng: np.random.Generator) -> None:
        self.outside_view(self.value)[...] = self.initializer(rng, self.shape)
        del self.initializer  # which pickle may be unable to take

    def outside_view(self, array: np.ndarray) -> np.ndarray:
        """`value` or `gradient` with its axes as in the state dict."""
        return array if self.axes is None else array.transpose(np.argsort(self.axes))


class Stretch(NamedTuple):
    """One network's part of the flat buffers. A nested network shares those of the one around it."""

    values: np.ndarray
    gradients: np.ndarray
    offset: int


class ParameterStore:
    """The flat buffers. Each parameter starts on a cache line; the gaps stay zero."""

    def __init__(self, parameters: list[Parameter], dtype: np.dtype, device: Device = CPU) -> None:
        """Move the parameters in, with the values and gradients that they already have."""
        self.dtype, self.device = dtype, device
        size = 0
        for parameter in parameters:
            parameter.offset = size
            size += round_up(parameter.size, ALIGNMENT // dtype.itemsize)
        self.values = device.zeros(size, dtype)
        self.gradients = device.zeros(size, dtype)
        for parameter in parameters:
            shape = tuple(parameter.shape[axis] for axis in parameter.axes or range(len(parameter.shape)))
            for name, flat in (("value", self.values), ("gradient", self.gradients)):
                view = flat[parameter.offset : parameter.offset + parameter.size].reshape(shape)
                if hasattr(parameter, name):
                    view[...] = getattr(parameter, name)
                setattr(parameter, name, view)
        self.version = 0  # goes up whenever weights change
        self.training_passes = 0  # of `forward`, which change only running statistics
        self.has_gradients = False
        self.freezes = 0  # goes up whenever `frozen` flags change
        self._packed: dict[Hashable, np.ndarray] = {}

    @property
    def changes(self) -> int:
        """Goes up whenever anything that prediction depends on changes."""
        return self.version + self.training_passes

    def stretch_of(self, parameters: list[Parameter]) -> Stretch:
        start, stop = (parameters[0].offset, parameters[-1].offset + parameters[-1].size) if parameters else (0, 0)
        return Stretch(self.values[start:stop], self.gradients[start:stop], start)

    def packed(self, key: Any, shape: Shape) -> np.ndarray:
        """Room for a rearranged copy of a parameter, shared by all the plans that ask with the same key."""
        if key in self._packed:
            return self._packed[key]
        return self._packed.setdefault(key, self.device.zeros(shape, self.dtype))  # of two threads, both get the first
