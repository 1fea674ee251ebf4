"""The pass that turns a graph with causal attention into one that a stream can run a step at a time."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jitnet import ops
from jitnet.compiler.timeline import Timeline
from jitnet.ir.nodes import Node, placeholder
from jitnet.ir.primitive import TimeUse
from jitnet.ir.rewriting import rebuilt
from jitnet.primitives.arrangement import with_ones
from jitnet.primitives.attention import BIAS, KEYS, Attention, Remembered
from jitnet.primitives.sources import Positions, Step


def counts_steps(timeline: Timeline) -> bool:
    return any(isinstance(node.op, Attention | Positions) for node, use in timeline.uses.items() if use is TimeUse.PAST)


def with_kv_cache(timeline: Timeline, capacity: int) -> Timeline:
    """The graph that decodes one step, with a KV cache of this capacity.

    Its further inputs are the step's number, and then the past keys and values of each attention. What cannot be
    decoded so stays as it is, for the timeline to refuse.
    """
    step, caches = placeholder((1,)), list[Node]()

    def for_one_step(node: Node, inputs: Sequence[Node]) -> Node:
        looks_back = timeline.uses.get(node) is TimeUse.PAST
        if looks_back and isinstance(node.op, Positions):
            return Step(node.op.axis)(step, *inputs)
        if not (looks_back and _is_plain_attention(node, timeline)):
            return node.with_inputs(inputs)
        q, k, v, bias, seeds = inputs
        caches.extend(placeholder((*x.shape[:-2], capacity, x.shape[-1])) for x in (k, v))
        k, v = Remembered()(caches[-2], k, step), Remembered()(caches[-1], v, step)
        is_past = np.arange(capacity) <= with_ones(step, *range(1, len(q.dims) - 1))
        return dataclasses.replace(node.op, is_causal=False)(q, k, v, ops.where(is_past, bias, -math.inf), seeds)

    outputs = rebuilt(timeline.outputs, for_one_step)
    timed = [x for x in timeline.inputs if x in timeline.sequences]
    return Timeline([*timeline.inputs, step, *caches], outputs, timed)


def _is_plain_attention(node: Node, timeline: Timeline) -> bool:
    if not isinstance(node.op, Attention) or node.inputs[BIAS].dims:
        return False
    return timeline.time_axes.get(node.inputs[KEYS]) == {len(node.dims) - 2}
