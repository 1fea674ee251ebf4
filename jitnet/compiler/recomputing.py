"""The pass that keeps a long loop from storing every step for its backward pass.

The loop becomes one over pieces of √steps, each of which is a loop itself. The backward pass runs an inner loop again
when it needs its values, so it holds only one piece's, and the state at the start of each.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitnet import ops
from jitnet.ir.nodes import DType, Node, in_order, placeholder
from jitnet.ir.primitive import Cast
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import known_size
from jitnet.primitives.arrangement import Broadcast, Pad, Reshape, Slice, with_ones
from jitnet.primitives.loops.body import Kind, Span, cut_out, result_of, results_among
from jitnet.primitives.loops.loop import Loop, is_cheap

_MOST_STORED_VALUES = 1 << 26  # of one loop for a whole batch, which is 256 MB of float32


def with_loops_in_pieces(outputs: Sequence[Node], capacity: int) -> list[Node]:
    nodes = in_order(outputs)
    long = [node for node in nodes if isinstance(node.op, Loop) and not node.op.has_gaps and _is_long(node, capacity)]
    values: dict[Node, Node] = {}

    def replaced(node: Node, inputs: Sequence[Node]) -> Node:
        if node in long:
            results = results_among(nodes, node)
            values.update(zip(results, _in_pieces(node.with_inputs(inputs), results), strict=True))
        return values[node] if node in values else node.with_inputs(inputs)

    return rebuilt(outputs, replaced) if long else list(outputs)


def _is_long(loop: Node, capacity: int) -> bool:
    """By an estimate: the backward pass needs the state, and about one value for each that is dear to compute."""
    body = loop.op.body
    stored = [*body.states, *(node for node in body.nodes() if node.has_batch and not is_cheap(node))]
    return loop.dims[1] > 3 and capacity * loop.dims[1] * sum(known_size(x.dims) for x in stored) > _MOST_STORED_VALUES


def _in_pieces(loop: Node, results: Sequence[Node]) -> list[Node]:
    op, steps = loop.op, loop.dims[1]
    size = math.isqrt(steps)
    count = -(-steps // size)
    like = Span((count,))(loop.inputs[-1])
    lengths = with_ones(loop.inputs[-2], 1) if op.has_lengths else steps
    left = Broadcast()(Cast(DType.INT64)(ops.clip(ops.subtract(lengths, size * np.arange(count)), 0, size)), like)
    states = {placeholder(x.shape, x.dtype): first for x, first in zip(op.body.states, loop.inputs, strict=False)}
    slices = {}
    for x in map(loop.inputs.__getitem__, op.sequence_places):
        whole = Pad(1, 0, count * size - steps)(x) if count * size > steps else x
        slices[placeholder((size, *x.dims[2:]), x.dtype)] = Reshape((-1, count, size, *x.dims[2:]))(whole)
    length, constants = placeholder((), DType.INT64), loop.inputs[len(states) + len(slices) : len(op.body.variables)]
    inner = replace(op, has_lengths=True, follows_input=False)(
        *states, *slices, *constants, length, Span((size,))(length)
    )
    updates = [result_of(inner, Kind.LAST, x) for x in op.body.states]
    of_inner = [result_of(inner, *each.op.name) for each in results]
    body, operands = cut_out(states, updates, slices | {length: left}, of_inner, {})
    outer, found = Loop(body, op.reverse)(*operands, like), []
    for each in of_inner:
        kind, value = each.op.name
        result = result_of(outer, kind, body.states[op.body.states.index(value)] if kind is Kind.LAST else each)
        if kind is Kind.STEPS:
            result = Reshape((-1, count * size, *value.shape))(result)
            result = Slice(1, 0, steps)(result) if count * size > steps else result
        found.append(result)
    return found
