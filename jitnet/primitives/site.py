"""What a primitive is given when it is lowered: where its kernels run, and on what."""

import enum
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.compile import Kernel
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Computed, Parameter
from jitnet.engine.plan import Plan, Preparation
from jitnet.kernels import copies
from jitnet.kernels.strided import Walk
from jitnet.products.base import NO_EPILOGUE, Epilogue

MAIN = ""  # the name of a primitive's main result, beside those of its further outputs


class Place(enum.Enum):
    ROWS = enum.auto()  # a few samples at a time, in a chain with its neighbours
    SUMS = enum.auto()  # likewise, but adding into each shard's sums
    FIXED = enum.auto()  # from parameters and constants alone, before all else
    WHOLE = enum.auto()  # on one thread, between barriers


@dataclass
class Site:
    """One use of a primitive in a plan. Its kernels need not know their `place`.

    Attributes:
        operands: Those that are read. One with a row for each sample is a `Tensor`, and any other a matrix of one row.
        shapes: Of all operands, with the plan's capacity as the batch. `shape` is the result's.
        weight: Gives an operand without a batch as a `Parameter`, which is how products take their weights.
        used: The names of the results that something reads.
        destinations: The parameters whose gradients these results are.
        epilogue: What to apply to the result as it is written, if the primitive `takes_bias` or `takes_relu`.
        outputs: For `lower` to fill with its further results, which `Output` nodes read.
    """

    plan: Plan
    place: Place
    operands: Sequence[Any]
    shapes: Sequence[Shape]
    shape: Shape
    operand_dtypes: Sequence[np.dtype]
    dtype: np.dtype
    weight: Callable[[int], Parameter]
    used: Collection[str]
    destinations: Mapping[str, Parameter]
    epilogue: Epilogue = NO_EPILOGUE
    outputs: dict[str, Any] = field(default_factory=dict)

    def call(self, kernel: Kernel, *arguments: Any, fewest_samples: int = 1, multiply_adds: int = 0) -> None:
        if self.place is Place.FIXED:
            self.plan.prepare(kernel, 1, *arguments, stage=Preparation.DERIVE)
        elif self.place is Place.WHOLE:
            self.plan.serially(kernel, *arguments)
        else:
            self.plan.each(kernel, *arguments, fewest_samples=fewest_samples, multiply_adds=multiply_adds)

    def empty(self) -> Any:
        """Memory for the result."""
        return self.plan.tensor(self.shape[1:], self.dtype) if self.place is Place.ROWS else self._matrix(self.shape)

    def zeros(self) -> Any:
        """Memory for a result that kernels add to."""
        if self.place is Place.SUMS:
            return self.plan.gradient_sums(self.total(MAIN, self.shape), (1, math.prod(self.shape)))
        result = self.empty()
        self.call(copies.clear, result)
        return result

    def result_of(self, kernel: Kernel, *arguments: Any) -> Any:
        """Call a kernel that fills its last argument."""
        result = self.empty()
        self.call(kernel, *arguments, result)
        return result

    def total(self, name: str, shape: Shape) -> Parameter:
        """The parameter whose gradient receives a result that is a sum over the batch.

        That is the network's own parameter if the result is its gradient, and otherwise a stand-in.
        """
        if name not in self.outputs:
            self.outputs[name] = self.destinations.get(name) or Computed(self._matrix(shape).reshape(shape))
        return self.outputs[name]

    def gradient(self, operand: int) -> Parameter | None:
        """In a `FusedGradient`: the `total` for an operand's gradient, or None if nothing reads that."""
        return self.total(str(operand), self.shapes[operand]) if str(operand) in self.used else None

    def sums_or_discard(self, operand: int) -> Any:
        """Like `gradient`, for a kernel that adds to each shard's sums whether they are needed or not."""
        gradient, size = self.gradient(operand), math.prod(self.shapes[operand])
        return self.plan.gradient_sums(gradient, (size,)) if gradient else self.plan.scratch(size)

    def lengths(self, operand: int) -> Tensor:
        """An optional last operand, as kernels take it: without columns if nothing is padded."""
        return self.operands[operand] if operand < len(self.operands) else self.plan.tensor((0,), np.int64)

    def _matrix(self, shape: Shape) -> np.ndarray:
        # Python may come to read a value that has a row for each sample.
        return self.plan.array((1, math.prod(shape)), self.dtype, resident=shape[:1] != (self.plan.capacity,))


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
