"""Finds the operation from which a NaN or an infinity came, in a plan that checks every value.

The first such value need not be the cause: a mask may hold minus infinity, and the unused side of a `where` anything.
So the search starts at the result that went wrong, and goes back through operands that had gone wrong before.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.ir.nodes import DType, Node
from jitnet.ir.primitive import read_inputs
from jitnet.kernels.losses import HAS_NAN, HAS_NON_FINITE, note_if_not_finite
from jitnet.primitives.sources import Constant


class Culprit(NamedTuple):
    node: Node
    is_gradient: bool
    is_nan: bool


class Watch:
    """Notes when each value first went wrong.

    Attributes:
        sources: For the nodes whose values do not simply come from their inputs, such as a loop's state.
        loop_of: For each node within a loop.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._clock = plan, plan.array(1, np.int64)
        self._times: dict[Node, np.ndarray] = {}
        self.sources: dict[Node, list[Node]] = {}
        self.loop_of: dict[Node, Node] = {}

    def check(self, node: Node, value: Any, call: Callable[..., None]) -> None:
        """`call` adds a kernel where the node's own have run."""
        if node.dtype is DType.FLOAT and isinstance(value, Tensor | np.ndarray):
            self._times[node] = self._plan.array(2, np.int64)
            call(note_if_not_finite, value, self._clock, self._times[node])

    def culprit(self, result: Node, forward: Iterable[Node]) -> Culprit:
        """After a replay in which the result was not finite."""
        first_nan = self._first(result, HAS_NAN)
        first = self._first(first_nan, HAS_NON_FINITE)
        node = first_nan if isinstance(first.op, Constant) else first  # an infinity that the user wrote is no fault
        outermost = node
        while outermost in self.loop_of:
            outermost = self.loop_of[outermost]
        return Culprit(node, outermost not in set(forward), node is first_nan and self._time(node, HAS_NAN) < math.inf)

    def has_gone_wrong(self, node: Node) -> bool:
        return self._time(node, HAS_NON_FINITE) < math.inf

    def _time(self, node: Node, kind: int) -> float:
        return (self._times[node][kind] if node in self._times else 0) or math.inf

    def _first(self, node: Node, kind: int) -> Node:
        while earlier := [x for x in self._checked_sources(node) if self._time(x, kind) < self._time(node, kind)]:
            node = min(earlier, key=lambda x: (isinstance(x.op, Constant), self._time(x, kind)))
        return node

    def _checked_sources(self, node: Node) -> Iterator[Node]:
        pending, seen = [node], {node}
        while pending:
            each = pending.pop()
            for x in self.sources.get(each, read_inputs(each)):
                if x in self._times:
                    yield x
                elif x not in seen:
                    seen.add(x)
                    pending.append(x)
