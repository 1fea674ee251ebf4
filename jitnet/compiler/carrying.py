"""The pass that lets a user's loop go on from where the last replay ended, for streams, truncation and RTRL."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jitnet import ops
from jitnet.ir.gradients import differentiable_inputs
from jitnet.ir.nodes import DType, Node, in_order, placeholder
from jitnet.ir.primitive import Cast
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import BATCH, known_size
from jitnet.primitives.arrangement import reshaped, with_ones, without
from jitnet.primitives.loops.body import Kind, StandIn, result_of, results_among
from jitnet.primitives.loops.loop import FLOATS_PER_INTEGER, Loop
from jitnet.primitives.loops.masking import only_if
from jitnet.primitives.recurrence import NewState, carried_states

_DIGIT = 1 << 22  # an int64 is carried as digits of this base


class Carried(NamedTuple):
    """A loop's state as a vector of floats: an input for it before the replay, and its value after.

    The input may be wider, and is then filled up with zeros.
    """

    before: Node
    after: Node


def with_carried_states(outputs: Sequence[Node], *, for_rtrl: bool) -> tuple[list[Node], list[Carried]]:
    """With `for_rtrl` the plan has one step, and a loop is replaced by its body, which ends in a `NewState`."""
    nodes = in_order(outputs)
    loops = [node for node in nodes if isinstance(node.op, Loop) and node.op.follows_input and node.op.has_lengths]
    if not loops:
        return list(outputs), []
    recurrent_inputs = [x for node in (*loops, *carried_states(nodes)) for x in differentiable_inputs(node)]
    feeds_a_layer = set(in_order(recurrent_inputs, (), differentiable_inputs))
    carried: list[Carried] = []
    values: dict[Node, Node] = {}

    def replaced(node: Node, inputs: Sequence[Node]) -> Node:
        if node not in loops:
            return values[node] if node in values else node.with_inputs(inputs)
        op = node.op
        if for_rtrl:
            results = results_among(nodes, node)
            state, own = _one_step(op, inputs, results, feeds_a_layer)
            values.update(own)
            carried.append(state)
            return node
        before = placeholder((op.carried_size,))
        loop = op(*_first_states(op, inputs, before), *inputs[len(op.body.states) :])
        carried.append(
            Carried(before, _packed([result_of(loop, Kind.LAST, x) for x in op.body.states], before, inputs[-2], op))
        )
        return loop

    return rebuilt(outputs, replaced), carried


def _one_step(
    op: Loop, inputs: Sequence[Node], results: Sequence[Node], feeds_a_layer: set[Node]
) -> tuple[Carried, dict[Node, Node]]:
    """RTRL knows how a later layer depends on this one only through the state, so the ys that it reads join that."""
    body, lengths, size = op.body, inputs[-2], op.carried_size
    stacked = {each: each.op.name.value for each in results if each.op.name.kind is Kind.STEPS}
    joining = [y for each, y in stacked.items() if each in feeds_a_layer and y.dtype is DType.FLOAT]
    joining = [y for y in dict.fromkeys(joining) if y not in body.updates]
    before = placeholder((size + sum(known_size(y.dims) for y in joining),))
    firsts = _first_states(op, inputs, before)
    given = [without(x, 1) if place in op.sequence_places else x for place, x in enumerate(inputs[: op.reads - 1])]
    roots = [*body.updates, *stacked.values()]
    computed = dict(zip(roots, body.applied(roots, [*firsts, *given[len(firsts) :]], StandIn(lengths)), strict=True))
    takes_step = Cast(DType.FLOAT)(lengths) > 0
    updates = [only_if(takes_step, computed[new], old) for new, old in zip(body.updates, firsts, strict=True)]
    parts = [_packed(updates, before, lengths, op), *(_flat(computed[y]) for y in joining)]
    state = without(NewState(before.dims[1])(with_ones(ops.concatenate(parts, 1), 1), before, lengths), 1)
    lasts = dict(zip(body.states, _unpacked(state, body.states), strict=True))
    computed |= {new: lasts[old] for old, new in zip(body.states, body.updates, strict=True) if new.dtype is old.dtype}
    computed |= dict(zip(joining, _unpacked(state[:, size:], joining) if joining else (), strict=True))
    values = {each: with_ones(only_if(takes_step, computed[y], 0), 1) for each, y in stacked.items()}
    values |= {each: lasts[each.op.name.value] for each in results if each not in stacked}
    return Carried(before, state[:, :size]), values


def _first_states(op: Loop, inputs: Sequence[Node], before: Node) -> list[Node]:
    has_begun = before[:, op.carried_size - 1]
    return [
        only_if(has_begun, old, first) for old, first in zip(_unpacked(before, op.body.states), inputs, strict=False)
    ]


def _flat(x: Node) -> Node:
    return reshaped(x, (BATCH, known_size(x.dims)))


def _packed(states: Sequence[Node], before: Node, lengths: Node, op: Loop) -> Node:
    parts = []
    for x in map(_flat, states):
        if x.dtype is DType.INT64:
            *low, high = (x // _DIGIT**place for place in range(FLOATS_PER_INTEGER))
            parts += [Cast(DType.FLOAT)(digit) for digit in (*(each % _DIGIT for each in low), high)]
        else:
            parts.append(x)
    has_begun = (before[:, op.carried_size - 1] + Cast(DType.FLOAT)(lengths)) > 0
    return ops.concatenate([*parts, with_ones(has_begun, 1) * 1.0], 1)


def _unpacked(packed: Node, like: Sequence[Node]) -> list[Node]:
    counts = [FLOATS_PER_INTEGER if x.dtype is DType.INT64 else 1 for x in like]
    ends = itertools.accumulate(
        (known_size(x.dims) for x, count in zip(like, counts, strict=True) for _ in range(count)), initial=0
    )
    parts = (packed[:, start:stop] for start, stop in itertools.pairwise(ends))
    values = []
    for x, count in zip(like, counts, strict=True):
        digits = [part if x.dtype is DType.FLOAT else Cast(x.dtype)(part) for part in itertools.islice(parts, count)]
        whole = sum((digit * _DIGIT**place for place, digit in enumerate(digits[1:], 1)), digits[0])
        values.append(reshaped(whole, x.dims))
    return values
