"""Lowering a loop: its body goes through the same passes as a whole graph, and its calls are repeated."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitnet.compiler import fusion, simplify
from jitnet.compiler.elementwise import Step
from jitnet.compiler.lowering import Lowering, storage_of
from jitnet.engine.parameters import Computed, Parameter
from jitnet.ir.nodes import DType, Node, in_order, placeholder
from jitnet.ir.primitive import read_inputs
from jitnet.ir.rewriting import Rewriter
from jitnet.kernels import copies, loops
from jitnet.primitives.loops.body import Kind, ResultName, StandIn
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.loops.masking import masked_step


class LoweringWithLoops(Lowering):
    def _needed_first(self, node: Node) -> Sequence[Node]:
        """A loop asks only for the operands that its results turn out to need."""
        return () if isinstance(node.op, Loop) else read_inputs(node)

    def _lower(self, node: Node, destinations: Mapping[Any, Parameter]) -> Any:
        if not isinstance(node.op, Loop):
            return super()._lower(node, destinations)
        names = [name for name in self._used[node] if isinstance(name, ResultName)]
        self._outputs[node] = _lower_loop(self, node, _Graph(self, node.op, names), destinations)
        return None


class _Graph:
    """A copy of the body for one plan: rewritten, with masks for the samples that have finished, and without dead code.

    Attributes:
        variables: A new input for each of the body's, in order.
        updates: For each state that is needed.
        results: For each result, the state or the value that it names.
        tested: The condition, if there is one.
    """

    def __init__(self, outer: Lowering, op: Loop, names: Sequence[ResultName]) -> None:
        body, plan = op.body, outer.plan
        self.active = placeholder((), DType.BOOL)
        self.variables = body.new_variables()
        states = self.variables[: len(body.states)]
        roots = masked_step(op, [name.value for name in names], self.variables, self.active)
        if body.condition is not None:
            roots += body.applied([body.condition], self.variables, StandIn(self.active))
        fusions = [] if plan.watch else fusion.rules_for(plan.device, only_predicts=False)
        for rules in simplify.rules_for(plan.training, plan.device), fusions:
            roots = list(map(Rewriter(rules, roots), roots))
        self.results = dict(zip(names, roots[len(states) :], strict=False))
        self.tested = roots[len(states) + len(names) :]
        updates = dict(zip(states, roots, strict=False))
        wanted = [value for name, value in self.results.items() if name.kind is not Kind.COUNT]
        self.read = _reached([*wanted, *self.tested], updates)
        self.updates = {state: update for state, update in updates.items() if state in self.read}


def _reached(roots: Sequence[Node], updates: Mapping[Node, Node]) -> set[Node]:
    """All the nodes that the roots read, in this step or by way of the state."""
    found: set[Node] = set()
    while roots:
        new = in_order(roots, found, read_inputs)
        found.update(new)
        roots = [updates[node] for node in new if node in updates]
    return found


def _lower_loop(outer: Lowering, node: Node, graph: _Graph, destinations: Mapping[Any, Parameter]) -> dict[Any, Any]:
    """Add the calls, and return the value of each result."""
    plan, op, steps = outer.plan, node.op, node.dims[1]
    totals = {
        name: destinations.get(name) or Computed(plan.array(value.dims, resident=True))
        for name, value in graph.results.items()
        if name.kind is Kind.TOTAL
    }
    sums = [(graph.results[name], parameter) for name, parameter in totals.items()]
    inner = LoweringWithLoops(plan, [*graph.updates.values(), *graph.results.values(), *graph.tested], sums)
    operands = {x: operand for x, operand in zip(graph.variables, node.inputs, strict=False) if x in graph.read}
    outer.compute(*operands.values())
    if plan.watch:
        plan.watch.loop_of |= dict.fromkeys(graph.read, node)
        plan.watch.sources |= {x: [first, graph.updates.get(x, first)] for x, first in operands.items()}
        plan.watch.sources[node] = list(graph.results.values())
    lengths = outer.tensor(node.inputs[-2]) if op.has_lengths else plan.tensor((0,), np.int64)
    plan.layer = node.origin or ""

    def room(value: Node, *leading: int) -> Any:
        return plan.tensor((*leading, *value.shape), storage_of(value.dtype, plan.dtype))

    turns, clocks, counts, active = *(plan.tensor((), np.int64) for _ in range(3)), plan.tensor(())
    states = {x: room(x) for x in graph.updates}
    sequences = {
        x: outer.tensor(operands[x]) for x in map(graph.variables.__getitem__, op.sequence_places) if x in operands
    }
    for x, operand in operands.items():
        if x in states:
            plan.each(copies.copy, outer.tensor(operand), states[x])
            inner.set_value(x, states[x])
        elif x not in sequences:
            outer.share(operand, inner, x)
    inner.set_value(graph.active, active)
    stacks = {value: room(value, steps) for name, value in graph.results.items() if name.kind is Kind.STEPS}
    for counter in (turns, counts) if graph.tested else (turns,):
        plan.each(copies.clear, counter)

    with plan.loop(steps, active, op.fewest_samples, bool(graph.tested)) as end_head:
        if not graph.tested:
            plan.each(loops.begin_step, lengths, steps, op.reverse, turns, clocks, active)
        else:
            condition = Step(inner, sequences, turns).tensor(*graph.tested)
            plan.each(loops.begin_step_if, condition, lengths, steps, counts, turns, clocks, active)
        end_head()
        Step(inner, sequences, clocks).finish(sums, stacks, {states[x]: new for x, new in graph.updates.items()})
    for stack in stacks.values() if op.has_lengths and not op.has_gaps else ():
        plan.each(loops.clear_padding, lengths, math.prod(stack.shape[1:]), stack)
    values = {Kind.LAST: states, Kind.STEPS: stacks}
    found = {name: values[name.kind][value] for name, value in graph.results.items() if name.kind in values}
    return found | totals | {name: counts for name in graph.results if name.kind is Kind.COUNT}
