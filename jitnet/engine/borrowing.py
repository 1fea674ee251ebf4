"""A forward and a backward pass on memory that the caller owns: its inputs, weights, outputs and gradients."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.memory import ALIGNMENT, mapped_zeros, round_up
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan


class Passes(Protocol):
    """Adds the calls of each pass to a plan that `borrows_weights`."""

    plan: Plan

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def backward(self, output_gradients: Sequence[Tensor]) -> list[Tensor | None]: ...


class BorrowingPlan:
    """The *slots* of the forward pass are the inputs, the parameters and the outputs, in that order.

    The backward pass has those again, followed by a gradient for each of them. The caller gives the address of a
    contiguous array for each slot, and a workspace that carries the intermediate values from one pass to the other.

    Args:
        parameters: All that the passes use. They have been reserved, and are frozen unless they need a gradient.
        shapes: Of one sample of each input.
        of_inputs: Which inputs need a gradient.
    """

    def __init__(
        self, passes: Passes, parameters: Sequence[Parameter], shapes: Sequence[Shape], of_inputs: Sequence[bool]
    ) -> None:
        plan = self._plan = passes.plan
        inputs = [
            self._borrowed(replace(plan.tensor(shape), needs_gradient=is_wanted))
            for shape, is_wanted in zip(shapes, of_inputs, strict=True)
        ]
        outputs = list(map(self._borrowed, passes.forward(inputs)))
        self.is_differentiable = [y.needs_gradient for y in outputs]
        slots = [*map(_array_of, inputs), *(each.value for each in parameters), *map(_array_of, outputs)]
        count = len(slots)
        has_backward = any(self.is_differentiable)
        if has_backward:
            plan.new_section(plan.work)
            output_gradients = [self._borrowed(plan.tensor(y.shape)) for y in outputs]
            slots += [_array_of(dx and self._borrowed(dx)) for dx in passes.backward(output_gradients)]
            slots += [*(each.gradient for each in parameters), *map(_array_of, output_gradients)]
            plan.run_deferred()
        self._programs = plan.link()
        self._relocations = [program.relocation() for program in self._programs]
        # What the plan's own arrays carry to the backward pass moves into the workspace too. The plan then holds
        # nothing between the passes, and serves any number of forward passes that await their backward pass.
        own = [self._programs[0].workspace.memory]
        if has_backward:
            in_both = set.intersection(*(each.used_among(plan.arrays) for each in self._relocations))
            own += [plan.arrays[index] for index in sorted(in_both)]
        *self._starts, self.workspace_bytes = itertools.accumulate(
            (round_up(array.nbytes, ALIGNMENT) for array in own), initial=0
        )
        for relocation, arrays in zip(self._relocations, (slots[:count], slots), strict=False):
            relocation.choose_slots([*own, *arrays])
        self.backward_slots = self._relocations[1].used_among(slots) if has_backward else set()
        del self._programs[0].workspace.memory

    def _borrowed(self, tensor: Tensor) -> Tensor:
        if tensor.buffer.array is not None:  # it is another slot already, or a constant
            tensor = replace(self._plan.copy(tensor), needs_gradient=tensor.needs_gradient)
        tensor.buffer.array = mapped_zeros((self._plan.capacity, tensor.buffer.size), tensor.buffer.dtype)
        return tensor

    def forward(self, batch: int, workspace: int, addresses: Sequence[int]) -> None:
        self._replay(0, batch, workspace, addresses)

    def backward(self, batch: int, workspace: int, addresses: Sequence[int]) -> None:
        """It overwrites the forward pass's intermediate values. Only the `backward_slots` need valid addresses."""
        self._replay(1, batch, workspace, addresses)

    def _replay(self, section: int, batch: int, workspace: int, addresses: Sequence[int]) -> None:
        self._relocations[section].point_at([*(workspace + start for start in self._starts), *addresses])
        self._programs[section].run(batch)


def _array_of(tensor: Tensor | None) -> np.ndarray:
    return np.zeros(0) if tensor is None or tensor.buffer.array is None else tensor.buffer.array
