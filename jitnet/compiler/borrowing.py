"""A forward and a backward pass on memory that the caller owns: its inputs, weights, outputs and gradients."""

import itertools
from collections.abc import Sequence

import numpy as np

from jitnet.compiler.compilation import Compilation
from jitnet.engine.memory import ALIGNMENT, mapped_zeros, round_up
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.ir.nodes import Node, placeholder


class BorrowingPlan:
    """The *slots* of the forward pass are the inputs, the parameters and the outputs, in that order.

    The backward pass has those again, followed by a gradient for each of them. The caller gives the address of a
    contiguous array for each slot, and a workspace that carries the intermediate values from one pass to the other.

    Args:
        parameters: All that the graph reads. They have been reserved, and are frozen unless they need a gradient.
        of_inputs: Which inputs need a gradient.
    """

    def __init__(
        self, store: ParameterStore, capacity: int, nodes: Sequence[Node], results: Sequence[Node],
        parameters: Sequence[Parameter], of_inputs: Sequence[bool], *, training: bool,
    ) -> None:  # fmt: skip
        wanted = list(itertools.compress(nodes, of_inputs))
        seeds = [(y, placeholder(y.shape)) for y in results]
        learns = bool(wanted) or any(each.trainable for each in parameters)
        compilation = Compilation(
            store, capacity, results, training=training, seeds=seeds if learns else None, by_inputs=wanted,
            borrows_weights=True,
        )  # fmt: skip
        plan = self._plan = compilation.plan
        inputs = [self._borrowed(compilation.new_input(x)) for x in nodes]
        outputs = list(map(self._borrowed, list(map(compilation.tensor, results))))
        self.is_differentiable = [compilation.prepared(y) in compilation.needs_gradient for y in results]
        slots = [*map(_array_of, inputs), *(each.value for each in parameters), *map(_array_of, outputs)]
        count = len(slots)
        has_backward = any(self.is_differentiable)
        if has_backward:
            plan.new_section(plan.work)
            output_gradients = [self._borrowed(compilation.new_input(dy)) for _, dy in seeds]
            slots += [_array_of(dx and self._borrowed(dx)) for dx in compilation.backward(nodes)]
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
            tensor = self._plan.copy(tensor)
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
