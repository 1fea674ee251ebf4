"""From a graph of primitives to a plan: simplify, differentiate, fuse, lower."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.compiler import fusion, simplify
from jitnet.compiler.carrying import with_carried_states
from jitnet.compiler.draws import with_shared_draws
from jitnet.compiler.heads import heads_in_place
from jitnet.compiler.loops import LoweringWithLoops
from jitnet.compiler.lowering import storage_of
from jitnet.compiler.quantize import products_in_int8
from jitnet.compiler.recomputing import with_loops_in_pieces
from jitnet.compiler.watching import Watch
from jitnet.engine.carry import Carry
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.engine.plan import Plan
from jitnet.formulas import arithmetic
from jitnet.ir.gradients import backpropagate, dependents, total
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import Output, before_reshaping, read_inputs
from jitnet.ir.rewriting import Rewriter
from jitnet.ir.sizes import known_size
from jitnet.kernels import copies
from jitnet.primitives.lookup import LookupGradient, note_unlisted
from jitnet.primitives.maps import Map
from jitnet.primitives.recurrence import carried_states
from jitnet.primitives.sources import Read, parameters_in, trainable_in

_WORK_PER_VALUE = 8  # reading and writing a value takes about as long as this many multiply-adds


def _parameter_of(node: Node) -> Parameter | None:
    """The parameter that a node is, in its own shape or another, unless it is held fixed there."""
    source = before_reshaping(node).op
    return source.parameter if isinstance(source, Read) and not source.is_fixed else None


def _is_of_lookup(term: Node) -> bool:
    return isinstance(term.op, Output) and isinstance(term.inputs[0].op, LookupGradient)


def _parts(term: Node) -> list[Node]:
    """A loop gives one sum for all the uses of a weight. Apart, each can go straight into the weight's gradient."""
    is_sum = term.op == Map(arithmetic.add) and all(x.dims == term.dims for x in term.inputs)
    return [part for x in term.inputs for part in _parts(x)] if is_sum else [term]


class Compilation:
    """One plan's way through the compiler. Making it runs the passes; the caller then lowers the plan part by part.

    It binds the inputs, asks for the `tensor` of each output, and calls `backward` if there are `seeds`.

    Args:
        outputs: Of a graph whose sizes are known but for the batch.
        seeds: Nodes with their gradients, if there is a backward pass. That gives those of the trainable parameters.
        by_inputs: The inputs whose gradients it gives too.
        state_size: For each sample, if recurrent layers go on from the state that the last replay left.
        for_rtrl: Whether the plan takes one step, and must give the gradients of the loops' old states.
        watches: Whether the plan fuses nothing and checks every value (see `compiler.watching`).
        options: For the `Plan`.

    Attributes:
        terms: Of the gradients of values without a batch, each with its parameter if it is one.
        state_gradients: For RTRL, a list for each loop's old state, which `backward` fills with its gradient.
    """

    def __init__(
        self,
        store: ParameterStore,
        capacity: int,
        outputs: Sequence[Node],
        *,
        training: bool,
        seeds: Sequence[tuple[Node, Node]] | None = None,
        by_inputs: Sequence[Node] = (),
        state_size: int | None = None,
        for_rtrl: bool = False,
        watches: bool = False,
        **options: Any,
    ) -> None:
        graph, carried = (outputs, []) if state_size is None else with_carried_states(outputs, for_rtrl=for_rtrl)
        graph, outputs = ([*own, *(each.after for each in carried)] for own in (graph, outputs))
        graph = graph if seeds is None else with_loops_in_pieces(graph, capacity)
        self.state_gradients: dict[Node, list[Tensor]] = {each.before: [] for each in carried if for_rtrl}
        by_inputs = [*by_inputs, *self.state_gradients]
        rules = simplify.rules_for(training, store.device)
        if not for_rtrl:  # which differentiates the simplified graph again
            rules.append(heads_in_place)
        if state_size is None and not store.device.has_shards:
            rules.append(simplify.wide_cell_as_loop)
        self._simplify = Rewriter(rules, graph)
        simplified = list(map(self._simplify, graph))
        self._prepared = dict(zip(outputs, map(self._simplify, with_shared_draws(simplified)), strict=True))
        self.forward_nodes = in_order(list(self._prepared.values()), (), read_inputs)
        learned = [node for node in self.forward_nodes if (each := _parameter_of(node)) and each.trainable]
        sources = set() if seeds is None else {*learned, *by_inputs}
        self.needs_gradient = dependents(self.forward_nodes, sources)
        terms, self._input_gradients = self._differentiate(seeds or (), sources, by_inputs)

        roots = [*self._prepared.values(), *(term for term, _ in terms), *self._input_gradients.values()]
        learns = seeds is not None
        rules = fusion.rules_for(store.device, only_predicts=not learns and not training, keeps_slopes=learns)
        self._fuse: Callable[[Node], Node] = Rewriter([] if watches else rules, roots)
        if options.get("precision") == "int8":
            fuse, quantize = self._fuse, Rewriter([products_in_int8])
            self._fuse = lambda node: quantize(fuse(node))
        roots = list(map(self._fuse, roots))
        self.terms = [(self._fuse(term), parameter) for term, parameter in terms]
        gradients = [(term, parameter) for term, parameter in self.terms if parameter]
        shared = {parameter for parameter, count in Counter(each for _, each in gradients).items() if count > 1}

        nodes = [node for node in in_order(roots[: len(self._prepared)], (), read_inputs) if node.op]
        parameters = parameters_in(nodes)
        values = sum(known_size(node.dims) for node in nodes if node.has_batch and not isinstance(node.op, Output))
        operations = sum(node.op.multiply_adds(node) for node in nodes)
        self.work = capacity * operations + _WORK_PER_VALUE * (
            capacity * values + sum(each.size for each in parameters)
        )
        self.work *= 1 if seeds is None else 3
        self.plan = Plan(
            store,
            capacity,
            self.work,
            training=training,
            with_backward=seeds is not None,
            fewest_samples=max((node.op.fewest_samples for node in nodes), default=1),
            shared=shared,
            weights=sum(each.size for each in parameters if not each.is_sparse),
            **options,
        )
        self.plan.unlisted = [each for term, each in gradients if each.is_sparse and not _is_of_lookup(term)]
        self.plan.watch = Watch(self.plan) if watches else None
        self._lowering = LoweringWithLoops(self.plan, roots, gradients)
        self._states_after: dict[Node, Tensor] = {}
        if state_size is not None:
            self.plan.carry = Carry(state_size, capacity, store.dtype, store.device)
            for before, after in carried:
                old, self._states_after[after] = self.plan.carry.take(after.dims[1])
                if self.plan.watch:
                    self.plan.watch.sources[before] = [self.compiled(after)]
                self.bind(before, functools.partial(self._widened, old, before.dims[1]))

    def _widened(self, tensor: Tensor, size: int) -> Tensor:
        if size == tensor.size:
            return tensor
        wider = self.plan.tensor((size,))
        self.plan.each(copies.join_rows, tensor, self.plan.zeros((size - tensor.size,)), 1, wider)
        return wider

    def _differentiate(
        self, seeds: Sequence[tuple[Node, Node]], sources: set[Node], inputs: Sequence[Node]
    ) -> tuple[list[tuple[Node, Parameter | None]], dict[Node, Node]]:
        """The terms of the gradients of values without a batch, each with its parameter if any; and the inputs'."""
        with expanding():
            found = list(backpropagate([(self._prepared[y], dy) for y, dy in seeds], sources, is_last=True))
            terms = [
                (self._simplify(part), _parameter_of(x))
                for x, term in found
                if not x.has_batch
                for part in _parts(term)
            ]
            of_inputs = {x: [term for source, term in found if source is x] for x in inputs}
            return terms, {x: self._simplify(total(own)) for x, own in of_inputs.items() if own}

    def prepared(self, output: Node) -> Node:
        """One of the outputs as it is among the `forward_nodes`."""
        return self._prepared[output]

    def new_input(self, node: Node) -> Tensor:
        """Bind an input to a new tensor, for Python or a kernel to fill."""
        tensor = self.plan.tensor(node.shape, storage_of(node.dtype, self.plan.dtype))
        self.bind(node, tensor)
        return tensor

    def bind(self, node: Node, value: Tensor | np.ndarray | Callable[[], Tensor]) -> None:
        self._lowering.bind(node, value)

    def compiled(self, node: Node) -> Node:
        return self._fuse(self._prepared[node] if node in self._prepared else self._simplify(node))

    def tensor(self, node: Node) -> Tensor:
        """Lower an output, or any node that is computed from the `forward_nodes`."""
        return self._lowering.tensor(self.compiled(node))

    def tensors(self, nodes: Sequence[Node]) -> list[Tensor]:
        """The same for nodes that may share a loop, which must know all its results before it is lowered."""
        self._lowering.expect(list(map(self.compiled, nodes)))
        return list(map(self.tensor, nodes))

    def carry_states(self) -> None:
        """Lower all the recurrent layers and loops that hand a state to the next replay."""
        for node in carried_states(self.forward_nodes) if self.plan.carry else ():
            self.tensor(node)
        for node, after in self._states_after.items():
            self.plan.each(copies.copy, self.tensor(node), after)

    def saved(self, node: Node) -> Any:
        """What one of the `forward_nodes` keeps for its backward pass."""
        return self._lowering.saved(self.compiled(node))

    def backward(self, inputs: Sequence[Node] = ()) -> list[Tensor | None]:
        """Lower the backward pass, and return these inputs' gradients. The parameters' need `plan.run_deferred`."""
        left = [(term, each) for term, each in self.terms if not self._lowering.begin_sums(term, each) and each]
        gradients = [self._input_gradients.get(x) for x in inputs]
        tensors = [None if dx is None else self._lowering.tensor(self._fuse(dx)) for dx in gradients]
        for x, own in self.state_gradients.items():
            dx = self._input_gradients.get(x)
            own[:] = (
                self.plan.zeros(x.shape) if dx is None else self._lowering.tensor(self._fuse(dx)),
                self.plan.tensor((0,)),
            )
        if self.state_gradients:  # RTRL adds to the gradients, also of a parameter that acts only on later steps
            learned = trainable_in(self.forward_nodes)
            for parameter in (each for each in learned if all(each is not own for _, own in self.terms)):
                self.plan.gradient_sums(parameter)
        for table in self.plan.unlisted:
            note_unlisted(self.plan, table)
        for term, parameter in left:
            self._lowering.add_to_gradient(term, parameter)
        return tensors
