"""What a stream needs for causal attention: a graph of one step, and the keys and values of those before."""

import dataclasses
import math

import numpy as np

from jitnet import ops
from jitnet.networks.passes import Prediction
from jitnet.networks.timeline import Timeline
from jitnet.ops.calls import expanding, label
from jitnet.ops.nodes import Node, TimeUse
from jitnet.ops.primitives.arrangement import with_ones
from jitnet.ops.primitives.attention import BIAS, KEYS, Attention, Remembered
from jitnet.ops.primitives.sources import Positions, Step

_FIRST_ROOM = 64


def counts_steps(timeline: Timeline) -> bool:
    return any(
        isinstance(node.layer, Attention | Positions) for node, use in timeline.uses.items() if use is TimeUse.PAST
    )


def recalling(timeline: Timeline, room: int) -> Timeline:
    """The same for one step. Further inputs are its number, and then for each attention `room` past keys and values.

    What cannot be put so stays as it is, for the timeline to refuse.
    """
    step, pasts, new = Node(None, (), (1,)), list[Node](), dict[Node, Node]()
    with expanding():
        for node in timeline.nodes:
            inputs = [new[source] for source in node.inputs]
            result = node._with(inputs) if node.layer else node
            if timeline.uses.get(node) is TimeUse.PAST and isinstance(node.layer, Positions):
                result = Step(node.layer.axis)(step, *inputs)
            elif timeline.uses.get(node) is TimeUse.PAST and _is_plain_attention(node, timeline):
                q, k, v, bias, seeds = inputs
                pasts += [Node(None, (), (*x.shape[:-2], room, x.shape[-1])) for x in (k, v)]
                k, v = Remembered()(pasts[-2], k, step), Remembered()(pasts[-1], v, step)
                is_past = np.arange(room) <= with_ones(step, *range(1, len(q._dims) - 1))
                plain = dataclasses.replace(node.layer, is_causal=False)
                result = plain(q, k, v, ops.where(is_past, bias, -math.inf), seeds)
            new[node] = label(result, inputs, node._origin) if node._origin else result
    timed = [x for x in timeline.inputs if x in timeline.sequences]
    return Timeline([*timeline.inputs, step, *pasts], [new[y] for y in timeline.outputs], timed)


def _is_plain_attention(node: Node, timeline: Timeline) -> bool:
    if not isinstance(node.layer, Attention) or node.inputs[BIAS]._dims:
        return False
    return timeline.time_axes.get(node.inputs[KEYS]) == {len(node._dims) - 2}


class Past:
    """A stream's own copy of what its plan holds, since another stream may use that plan in between."""

    def __init__(self) -> None:
        self.steps, self._arrays, self._mark = 0, list[np.ndarray](), object()

    @property
    def room(self) -> int:
        """With that for the next step."""
        return max(_FIRST_ROOM, 1 << self.steps.bit_length())

    def lend(self, plan: Prediction, first_input: int) -> None:
        step, *pasts = (port.array for port in plan.inputs[first_input:])
        step[0] = self.steps
        if plan.holds is not self._mark:
            for index, past in enumerate(pasts):
                past[..., self.steps :, :] = 0
                if self.steps:
                    past[..., : self.steps, :] = self._arrays[index][..., : self.steps, :]
        plan.holds = None  # until the step has been taken

    def take_step(self, plan: Prediction, first_input: int) -> None:
        pasts = [port.array for port in plan.inputs[first_input + 1 :]]
        if not self._arrays or self._arrays[0].shape != pasts[0].shape:
            self._arrays = [past.copy() for past in pasts]
        for own, past in zip(self._arrays, pasts, strict=True):
            own[..., self.steps, :] = past[..., self.steps, :]
        self.steps += 1
        plan.holds = self._mark = object()
