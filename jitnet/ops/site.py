"""Where one primitive's kernels run, and on what."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.compile import Kernel
from jitnet.engine.operands import PerShard, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.kernels import copies
from jitnet.kernels.strided import Walk

Value = Tensor | np.ndarray | PerShard  # an array is a matrix; shards' sums are still to be added up


class Place(enum.Enum):
    ROWS = enum.auto()  # a few samples at a time, in a chain with its neighbours
    SUMS = enum.auto()  # likewise, but adding into each shard's sums
    FIXED = enum.auto()  # from parameters and constants alone, before all else
    WHOLE = enum.auto()  # on one thread, between barriers


@dataclass
class Site:
    """Shapes count the batch as the plan's capacity. Kernels are written so that they need not know the place."""

    plan: Plan
    place: Place
    operands: Sequence[Any]  # those that are read
    shapes: Sequence[Shape]
    shape: Shape
    parameters: Sequence[Parameter | None]  # for each operand that is one
    sums: PerShard | None = None  # to add into, if there are some already

    def call(self, kernel: Kernel, *arguments: Any, fewest_samples: int = 1, multiply_adds: int = 0) -> None:
        if self.place is Place.FIXED:
            self.plan.prepare(kernel, 1, *arguments, before_others=True)
        elif self.place is Place.WHOLE:
            self.plan.serially(kernel, *arguments)
        else:
            self.plan.each(kernel, *arguments, fewest_samples=fewest_samples, multiply_adds=multiply_adds)

    def empty(self) -> Any:
        """Room for the result."""
        if self.place is Place.ROWS:
            return self.plan.tensor(self.shape[1:])
        # Python may come to read a value that has a row for each sample.
        return self.plan.array((1, math.prod(self.shape)), resident=self.shape[:1] != (self.plan.capacity,))

    def zeros(self) -> Any:
        """The same, to add into."""
        if self.place is Place.SUMS:
            return PerShard((self.sums or self.plan.shard_sums(self.shape)).rows, (1, math.prod(self.shape)))
        result = self.empty()
        self.call(copies.clear, result)
        return result

    def result_of(self, kernel: Kernel, *arguments: Any) -> Any:
        """Of a kernel that fills its last argument."""
        result = self.empty()
        self.call(kernel, *arguments, result)
        return result


def walks(shape: Shape, *strides: Sequence[int], offset: int = 0) -> list[Walk]:
    """How to go through the cells of `shape` in arrays with these strides. All have rows of the same length."""
    axes: list[tuple[int, list[int]]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if axes and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    *outer, (length, last_steps) = axes or [(1, [1] * len(strides))]
    result = []
    for index, step in enumerate(last_steps):
        rows = np.array([offset])
        for size, steps in outer[1:]:
            rows = np.add.outer(rows, np.arange(size) * steps[index]).reshape(-1)
        result.append(Walk(rows, outer[0][1][index] if outer else 0, length, step))
    return result
