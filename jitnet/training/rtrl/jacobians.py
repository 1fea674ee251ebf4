"""The derivatives of a recurrent layer's state within one step.

For a built-in s' = f(s, x, θ), with s of R = parts × units values, and its sums u = x W_in + s[0] W_state + b:

    ∂s'/∂s = within_unit + (∂s'/∂u) W_stateᵀ      (R, R); within_unit joins only the parts of one unit
    ∂s'/∂x = (∂s'/∂u) W_inᵀ                       (R, features), pulled back through the layers before
    ∂s'/∂W[i, q] = factor[i] (∂s'/∂u)[:, q]       where factor is what W multiplies

For a user's loop, they all come from pulling the rows of the identity matrix back through its step.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jitnet import ops
from jitnet.compiler.compilation import Compilation
from jitnet.core.errors import ArgumentError
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.memory import round_up
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.ir.gradients import backpropagate, differentiable_inputs, gradients_of, total
from jitnet.ir.nodes import Node, in_order, placeholder
from jitnet.ir.operators import expanding
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import BATCH, known_size
from jitnet.kernels import sensitivities
from jitnet.primitives.arrangement import Broadcast, Pad, ZeroPadding, filled_like, reshaped, with_ones, without
from jitnet.primitives.indices import Take
from jitnet.primitives.lookup import Lookup
from jitnet.primitives.loops.body import Kind, Span, StandIn, cut_out, result_of
from jitnet.primitives.loops.lifting import lift
from jitnet.primitives.loops.loop import Loop
from jitnet.primitives.maps import Map, chain
from jitnet.primitives.preparing import Dropout
from jitnet.primitives.products import MatMul
from jitnet.primitives.recurrence import NewState, carried_states
from jitnet.primitives.sources import Read, trainable_in
from jitnet.products.matmul import by_weight


def trainable_behind(nodes: Iterable[Node]) -> list[Parameter]:
    """Those that a gradient would reach from the nodes."""
    return trainable_in(in_order(list(nodes), (), differentiable_inputs))


def columns_of(parameter: Parameter) -> int:
    """The sensitivities take a parameter as a matrix of (inputs, columns)."""
    return (parameter.stored_shape or (1,))[-1]


class LayerStep:
    """By its old state, by the outputs of recurrent layers `below` it, and by its `own` and `earlier` parameters."""

    def __init__(self, compilation: Compilation, node: Node) -> None:
        self._compilation, self._plan, (self._parts, self._units) = compilation, compilation.plan, node.op.state_shape
        self.rows, self._spread = self._parts * self._units, dict[Tensor, Tensor]()
        self.own: list[ParameterJacobian] = []
        self.earlier: dict[Node, list[ParameterJacobian]] = defaultdict(list)
        self.below: dict[Node, Tensor] = {}
        self.through_weights: Tensor | None = None
        with expanding():
            (self._of_loop if isinstance(node.op, NewState) else self._of_built_in)(node)

    def _of_built_in(self, node: Node) -> None:
        loop = self._compilation.saved(node)
        self.first_gradient, self.lengths = loop.first_gradient, loop.lengths
        jacobians = loop.step_jacobians()
        self.within_unit = jacobians.within_unit
        self.own = [use for use in (jacobians.from_input, jacobians.from_state, *jacobians.others) if use]
        self.through_weights = jacobians.from_state and self._through_weights(jacobians.from_state)
        if (x := node.inputs[0]) in self._compilation.needs_gradient:
            seeds = placeholder((self.rows, *x.shape))
            self._compilation.bind(seeds, self._through_weights(jacobians.from_input))
            self._pull_back(x, seeds)

    def _of_loop(self, node: Node) -> None:
        state, before, lengths = node.inputs
        self.first_gradient = self._compilation.state_gradients[before]
        self.lengths, self.within_unit = self._compilation.tensor(lengths), self._plan.zeros((self.rows,))
        identity = ops.add(0.0, np.eye(self.rows)[:, None])
        self._pull_back(state, Broadcast()(identity, Span(identity.dims)(state)), before)

    def by_state(self) -> Tensor:
        """After the backward pass."""
        plan, joined = self._plan, self._plan.tensor((self.rows + 1, self._units))
        given = (self.through_weights or plan.tensor((0,)), self.within_unit, self.first_gradient[0])
        plan.each(sensitivities.join_by_state, *given, joined)
        return joined

    def spread(self, jacobian: Tensor) -> Tensor:
        if jacobian not in self._spread:
            self._spread[jacobian] = self._plan.tensor((self.rows, jacobian.shape[-1]))
            self._plan.each(sensitivities.spread_over_units, jacobian, self._parts, self._units, self._spread[jacobian])
        return self._spread[jacobian]

    def _through_weights(self, use: ParameterJacobian) -> Tensor:
        product = by_weight(self._plan, use.parameter, (self.rows, len(use.parameter.value)))
        return product.input_gradient(self.spread(use.jacobian))

    def _pull_back(self, start: Node, seeds: Node, old_state: Node | None = None) -> None:
        """A backward pass through the step's operations for each row of the seeds, which lie along axis 1."""
        compilation, seed = self._compilation, placeholder(start.shape)
        recurrent = carried_states(compilation.forward_nodes)

        def is_between(node: Node) -> bool:
            return node.has_batch and bool(node.op) and node in compilation.needs_gradient and node not in recurrent

        nodes = in_order([start], (), lambda node: differentiable_inputs(node) if is_between(node) else ())
        nodes = [node for node in nodes if node in compilation.needs_gradient]
        terms: dict[Node, list[Node]] = defaultdict(list)
        for node, term in backpropagate([(start, seed)], {node for node in nodes if not is_between(node)}):
            terms[node].append(term)
        gradients = {node: total(terms[node]) for node in reversed(nodes) if node.has_batch and terms[node]}
        uses = [(node, *use) for node, dy in gradients.items() if is_between(node) for use in self._uses(node, dy)]
        states = [node for node in gradients if node in recurrent or node is old_state]
        wanted = [*(jacobian for _, _, jacobian, _ in uses), *map(gradients.__getitem__, states)]
        rows = _for_each_row(wanted, seed, seeds, set(compilation.forward_nodes))
        tensors = [each.reshaped((self.rows, each.size // self.rows)) for each in compilation.tensors(rows)]
        for (node, parameter, _, factor), jacobian in zip(uses, tensors, strict=False):
            # A bias goes with the product before it, with which it can share columns of the sensitivities.
            is_bias = isinstance(node.op, Map) and isinstance(node.inputs[0].op, MatMul) and parameter.value.ndim == 1
            owner = node.inputs[0] if is_bias and not self._has_use(node.inputs[0], parameter) else node
            self.earlier[owner].append(ParameterJacobian(parameter, jacobian, factor))
        self.below = dict(zip(states, tensors[len(uses) :], strict=True))
        if old_state is not None:
            self.through_weights = self.below.pop(old_state, None)

    def _has_use(self, owner: Node, parameter: Parameter) -> bool:
        """Whether the parameter is behind a node's own weight, or has been counted with that node already."""
        weights = [x for x in owner.inputs if not x.has_batch]
        return parameter in trainable_behind(weights) or any(
            use.parameter is parameter for use in self.earlier.get(owner, ())
        )

    def _uses(self, node: Node, dy: Node) -> list[tuple[Parameter, Node, Tensor | None]]:
        """The parameters that act on the node, each with its gradient and the factor of that."""
        parameters = trainable_behind(x for x in differentiable_inputs(node) if not x.has_batch)
        if not parameters:
            return []
        x, weight = node.inputs[0], node.inputs[min(1, len(node.inputs) - 1)]
        if isinstance(weight.op, Read) and len(weight.dims) == 2 and known_size(node.dims) == weight.dims[1]:
            if node.op == MatMul():
                return [(parameters[0], dy, self._compilation.tensor(x))]
            if isinstance(node.op, Lookup):
                factor = self._plan.tensor(weight.dims[:1])
                self._plan.each(
                    sensitivities.one_hot, node.op.learning(self._plan, self._compilation.tensor(x)), factor
                )
                return [(parameters[0], dy, factor)]
        found: list[tuple[Parameter, Node, Tensor | None]] = []
        for parameter, gradient in zip(parameters, _for_each_sample(node, dy, parameters), strict=True):
            columns = columns_of(parameter)
            if gradient is not None and parameter.size > columns:
                rows = reshaped(gradient, (BATCH, parameter.size // columns, columns))
                gradient = Pad(2, 0, round_up(columns, self._plan.float_tile.lanes) - columns)(rows)
            found += [] if gradient is None else [(parameter, gradient, None)]
        return found


def _for_each_sample(node: Node, dy: Node, parameters: Sequence[Parameter]) -> list[Node | None]:
    """Each sample's own gradients of the parameters: those of a graph in which it has a copy of them."""
    batched = {x for x in node.inputs if x.has_batch}
    takes_copies = isinstance(node.op, Map | Broadcast | MatMul | Take)
    result = node if takes_copies else node.op.decompose(node.inputs)
    nodes = [] if result is None else in_order([result], batched)
    reads = {each: each.op.parameter for each in nodes if set(trainable_in([each])) & set(parameters)}
    copies = {each: Broadcast()(with_ones(Read(each)(), 0), Span(each.stored_shape)(node)) for each in parameters}
    shared = [each for each in nodes if not each.has_batch]
    lifted = lift(shared, {each: copies[parameter] for each, parameter in reads.items()}, node, axis=0)

    def with_copies(each: Node, inputs: Sequence[Node]) -> Node:
        learned = [x for x in differentiable_inputs(each) if not x.has_batch and trainable_behind([x])]
        if not (learned and each.has_batch):
            return each.with_inputs(inputs)
        if not isinstance(each.op, Map | Broadcast | MatMul | Take) or not lifted.keys() >= set(learned):
            raise _cannot_follow(node)
        if isinstance(each.op, MatMul) and len(each.dims) == 2:
            return without(each.op(with_ones(inputs[0], 1), lifted[each.inputs[1]]), 1)
        rank = len(each.dims) - 1
        aligned = {x: reshaped(lifted[x], (BATCH, *((1,) * rank + x.dims)[len(x.dims) :])) for x in learned}
        return each.op(*(aligned.get(old, new) for old, new in zip(each.inputs, inputs, strict=True)))

    if result is None:
        raise _cannot_follow(node)
    (result,) = rebuilt([result], with_copies, {x: x for x in batched})
    return gradients_of(result, dy, [*copies.values(), *batched])[: len(copies)]


def _cannot_follow(node: Node) -> ArgumentError:
    return ArgumentError(
        f"RTRL cannot follow the parameters of {node.described()} into a recurrent state. Freeze them, or use "
        'algorithm="bptt".'
    )


def _for_each_row(roots: Sequence[Node], seed: Node, seeds: Node, forward: set[Node]) -> list[Node]:
    """The roots for each of the seeds, along axis 1: all at once where the operations allow it, and else in a loop."""

    def with_masks(node: Node, inputs: Sequence[Node]) -> Node:
        if isinstance(node.op, Dropout | ZeroPadding):  # whose masks are the same in every row
            return chain(inputs[0], node.op(filled_like(StandIn(seeds)(node), 1.0), *inputs[1:]))
        return node.with_inputs(inputs)

    roots = rebuilt(roots, with_masks, {x: x for x in forward})
    lifted = lift(in_order(roots, forward), {seed: seeds}, seeds, axis=1)
    if left := [root for root in roots if root not in lifted]:
        body, operands = cut_out({}, [], lifted, left, {})
        loop = Loop(body)(*operands, seeds)
        lifted |= {root: result_of(loop, Kind.STEPS, root) for root in left}
    return [lifted[root] for root in roots]
