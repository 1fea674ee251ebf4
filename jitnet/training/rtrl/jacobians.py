"""The derivatives of a recurrent layer's state within one step.

For s' = f(s, x, θ), with s of R = parts × units values, and the layer's sums u = x W_in + s[0] W_state + b:

    ∂s'/∂s = within_unit + (∂s'/∂u) W_stateᵀ      (R, R); within_unit joins only the parts of one unit
    ∂s'/∂x = (∂s'/∂u) W_inᵀ                       (R, features), pulled back through the layers before
    ∂s'/∂W[i, q] = factor[i] (∂s'/∂u)[:, q]       where factor is what W multiplies
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jitnet.compiler.compilation import Compilation
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter
from jitnet.formulas import arithmetic
from jitnet.ir.gradients import backpropagate, total
from jitnet.ir.nodes import Node, in_order, placeholder
from jitnet.ir.operators import expanding
from jitnet.ir.rewriting import rebuilt
from jitnet.ir.sizes import BATCH
from jitnet.kernels import sensitivities
from jitnet.ops.calls import as_node
from jitnet.primitives.arrangement import Broadcast, ZeroPadding, filled_like
from jitnet.primitives.lookup import Lookup
from jitnet.primitives.maps import Map, chain
from jitnet.primitives.norms import LayerNorm
from jitnet.primitives.preparing import Dropout
from jitnet.primitives.products import MatMul
from jitnet.primitives.sources import Read, parameters_in
from jitnet.products.matmul import by_weight


def trainable_in(nodes: Iterable[Node]) -> list[Parameter]:
    return [each for each in parameters_in(nodes) if each.trainable]


def followed_parameters(node: Node) -> list[Node]:
    """The operands of a node on (batch, steps, features) that are parameters for which it has a Jacobian."""
    takes_parameters = node.op in (MatMul(), Map(arithmetic.add)) or isinstance(node.op, Lookup | LayerNorm)
    operands = node.inputs[1:] if takes_parameters and len(node.dims) == 3 else ()
    rank = 2 if isinstance(node.op, MatMul | Lookup) else 1
    return [x for x in operands if isinstance(x.op, Read) and len(x.dims) == rank and x.dims[-1] == node.dims[-1]]


class LayerStep:
    """By its old state, by the outputs of recurrent layers `below` it, and by its `own` and `earlier` parameters."""

    def __init__(self, compilation: Compilation, node: Node) -> None:
        self._compilation, self._plan, (self._parts, self._units) = compilation, compilation.plan, node.op.state_shape
        loop = compilation.saved(node)
        self.first_gradient, self.lengths = loop.first_gradient, loop.lengths
        self.rows = self._parts * self._units
        jacobians = loop.step_jacobians()
        self.within_unit, self._spread = jacobians.within_unit, dict[Tensor, Tensor]()
        self.own = [use for use in (jacobians.from_input, jacobians.from_state, *jacobians.others) if use]
        self.through_weights = jacobians.from_state and self._through_weights(jacobians.from_state)
        self.earlier: dict[Node, list[ParameterJacobian]] = defaultdict(list)
        self.below: dict[Node, Tensor] = {}
        if node.inputs[0] in compilation.needs_gradient:
            with expanding():
                self._pull_back(node.inputs[0], self._through_weights(jacobians.from_input))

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

    def _pull_back(self, start: Node, by_start: Tensor) -> None:
        """A backward pass through the per-step operations, in which the state's values take the place of time."""
        compilation, seed = self._compilation, placeholder(by_start.shape)
        compilation.bind(seed, by_start)
        nodes = in_order([start], (), lambda node: node.inputs if self._is_between(node) else ())
        below = [node for node in nodes if node in compilation.needs_gradient and node.op.state_shape]
        in_rows = {
            node: self._repeated(node) if node in below else node for node in nodes if not self._is_between(node)
        }
        rebuilt([start], self._in_rows, in_rows)
        sources = {in_rows[node] for node in nodes if node in compilation.needs_gradient and not self._is_between(node)}
        terms: dict[Node, list[Node]] = defaultdict(list)
        for node, term in backpropagate([(in_rows[start], seed)], sources):
            terms[node].append(term)
        for node in reversed(nodes):
            if node.has_batch and (own := terms.get(in_rows[node])):
                if node in below:
                    self.below[node] = compilation.tensor(total(own))
                elif parameters := trainable_in(followed_parameters(node)):
                    self._add_jacobians(node, parameters, total(own))

    def _is_between(self, node: Node) -> bool:
        """Whether the walk goes on through it."""
        return node.has_batch and node in self._compilation.needs_gradient and not node.op.state_shape

    def _repeated(self, x: Node) -> Node:
        return Broadcast((self.rows, *[1] * (len(x.dims) - 2)))(x)

    def _in_rows(self, node: Node, inputs: Sequence[Node]) -> Node:
        if isinstance(node.op, Dropout | ZeroPadding):  # whose masks must not differ from row to row
            return chain(inputs[0], node.op(filled_like(node.inputs[0], 1.0), *node.inputs[1:]))
        has_time = [
            x.dims[:2] == (BATCH, 1) and (len(x.dims) == len(node.dims) or isinstance(node.op, Lookup)) for x in inputs
        ]
        return node.op(*(self._repeated(x) if is_step else x for x, is_step in zip(inputs, has_time, strict=True)))

    def _add_jacobians(self, node: Node, parameters: Sequence[Parameter], by_result: Node) -> None:
        tensor, x, factor = self._compilation.tensor, node.inputs[0], None
        # A bias goes with the product before it, with which it can share columns of the sensitivities.
        owner = x if isinstance(node.op, Map) and isinstance(x.op, MatMul) else node
        if isinstance(node.op, MatMul):
            factor = tensor(x)
        elif isinstance(node.op, Lookup):
            factor = self._plan.tensor(parameters[0].shape[:1])
            self._plan.each(sensitivities.one_hot, node.op.learning(self._plan, tensor(x)), factor)
        for parameter in parameters:
            jacobian = by_result
            if isinstance(node.op, LayerNorm) and node.inputs[1].op == Read(parameter):
                jacobian = by_result * node.op(x, as_node(np.ones(x.dims[-1])), as_node(np.zeros(x.dims[-1])))
            self.earlier[owner].append(ParameterJacobian(parameter, tensor(jacobian), factor))
