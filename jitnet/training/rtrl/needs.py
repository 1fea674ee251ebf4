"""Which sensitivities RTRL must carry for a network, and whether it can."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from jitnet.compiler.timeline import Timeline
from jitnet.core.errors import ArgumentError
from jitnet.core.memory_limit import describe_bytes, memory_limit
from jitnet.ir.gradients import differentiable_inputs
from jitnet.ir.nodes import Node, in_order
from jitnet.kernels.sensitivities import RECENT_STEPS
from jitnet.primitives.custom import CallPython
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.norms import BatchNorm
from jitnet.primitives.recurrence import Recurrence
from jitnet.primitives.sources import parameters_in
from jitnet.training.rtrl.jacobians import trainable_behind

_SHARE_OF_MEMORY = 0.75
WORK_PER_VALUE = 2


class Needs:
    """Which sensitivities there are: `dense` ones, and `diagonal` ones, where a cell acts on one unit only."""

    def __init__(self, recurrent: Mapping[Node, tuple[int, int]]) -> None:
        earlier = set(trainable_behind(x for node in recurrent for x in node.op.stepped_inputs(node.inputs)))
        own = {node: trainable_behind(node.inputs[1:]) for node in recurrent if node.op.jacobian == "diagonal"}
        self.diagonal = [(node, each) for node in own for each in own[node] if each not in earlier]
        diagonal = {each for _, each in self.diagonal}
        self.dense = [each for each in trainable_behind(recurrent) if each not in diagonal]
        followed = [node for node in recurrent if not diagonal.issuperset(trainable_behind([node]))]
        *tops, self.rows = itertools.accumulate((math.prod(recurrent[node]) for node in followed), initial=0)
        self.tops = dict(zip(followed, tops, strict=True))  # each layer's first row
        self.values = self.rows * sum(each.size for each in self.dense) + 2 * sum(
            each.size for _, each in self.diagonal
        )
        self.work = max(1, self.values * (WORK_PER_VALUE + self.rows // RECENT_STEPS))


def check_feasible(timeline: Timeline, batch: int, dtype: np.dtype) -> int:
    """Refuse what RTRL cannot do, and return the multiply-adds of an average step of one sample."""
    require_independent_steps(timeline, "RTRL")
    for node in in_order(list(timeline.recurrent), (), differentiable_inputs):
        _require_followable(node, node in timeline.recurrent)
    needs = Needs(timeline.recurrent)
    each_sample = needs.values * dtype.itemsize
    if batch * each_sample > _SHARE_OF_MEMORY * memory_limit():
        smaller = "a smaller batch, " if each_sample < _SHARE_OF_MEMORY * memory_limit() else ""
        raise ArgumentError(
            f"RTRL's sensitivities (state size × parameters, for each of {batch} in the batch) need "
            f"{describe_bytes(batch * each_sample)}, and there are {describe_bytes(memory_limit())} of memory. Use "
            f'{smaller}fewer units, a single LRU layer, or algorithm="bptt" with truncate=k.'
        )
    return needs.work


def _require_followable(node: Node, is_recurrent: bool) -> None:
    if isinstance(node.op, CallPython) and trainable_behind([node]):
        raise ArgumentError(
            f"RTRL cannot follow parameters through the custom layer {node.op.layer.name!r} into a recurrent layer. "
            'Write it as a @jn.activation, or use algorithm="bptt".'
        )
    within_step = node.op.body.nodes() if isinstance(node.op, Loop) and is_recurrent else [] if is_recurrent else [node]
    for each in within_step:
        if isinstance(each.op, Loop | Recurrence) and (is_recurrent or trainable_behind([node])):
            raise ArgumentError(
                f"RTRL cannot go through {each.described()}, a loop within one step of another. Write a short one as "
                'a Python loop, or use algorithm="bptt" with truncate=k.'
            )


def require_independent_steps(timeline: Timeline, what: str) -> None:
    for node in timeline.uses:
        if isinstance(node.op, BatchNorm) and not all(each.frozen for each in parameters_in(node.inputs[1:])):
            raise ArgumentError(
                f"{what} cannot go with {node.described()}, whose statistics look ahead in time. Use LayerNorm, or "
                "freeze it."
            )
