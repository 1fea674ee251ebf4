"""Between layers, whose tensors carry the lengths of padded sequences, and primitives, which use masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.kernels import copies, steps
from jitnet.ops.dims import Dims
from jitnet.ops.nodes import Node
from jitnet.ops.primitives.base import Axis, Primitive, Source, kept
from jitnet.ops.site import Site


@dataclass(frozen=True)
class Lengths(Primitive):
    """Those that its operand's tensor carries, as (batch,)."""

    differentiable = slice(0)

    def axes(self, *dims: Dims) -> list[Axis]:
        return kept(dims[0])[:1]

    def mixed(self, *dims: Dims) -> set[Source]:
        return set()

    def lower(self, at: Site) -> Any:
        return at.result_of(copies.copy, at.operands[0].lengths)


@dataclass(frozen=True)
class WithLengths(Primitive):
    """Its first operand, carrying the lengths of the second plus `extra`."""

    extra: int
    differentiable = slice(1)

    def axes(self, *dims: Dims) -> list[Axis]:
        axes = kept(dims[0])
        return [Axis(axes[0].size, ((0, 0), (1, 0))), *axes[1:]]

    def mixed(self, *dims: Dims) -> set[Source]:
        return set()

    def lower(self, at: Site) -> Any:
        x, lengths = at.operands[0], at.operands[1].lengths
        if self.extra:
            given, lengths = lengths, at.plan.tensor((1,), np.int64)
            at.call(steps.map_lengths, given, np.arange(at.shapes[1][1] + 1) + self.extra, lengths)
        return replace(x, lengths=lengths)

    def derivative(self, inputs: Sequence[Node], y: Node, dy: Node) -> list[Node]:
        return [dy]
