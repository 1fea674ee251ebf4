"""A part of a graph that runs in jitnet when its sizes make that worthwhile, and otherwise in PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from jitnet.core.errors import ConversionError
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan_cache import steps_for
from jitnet.interop.pytorch.backend import costs
from jitnet.interop.pytorch.backend.batching import Layout
from jitnet.interop.pytorch.backend.builder import Builder
from jitnet.interop.pytorch.backend.nodes import (
    SymbolValues,
    base_of,
    describe,
    evaluated,
    example,
    shape_of,
    tensors_in,
)
from jitnet.interop.pytorch.backend.report import JITNET, PYTORCH, SECOND_DERIVATIVES, TOO_SMALL, ReportRow, Run, note
from jitnet.interop.pytorch.backend.runner import Network, Output, SizedCall, Slot, has_saved_tensor_hooks
from jitnet.interop.pytorch.sizes import expression
from jitnet.interop.pytorch.values import cells_moved
from jitnet.ir.gradients import differentiable_inputs
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import stored_as
from jitnet.layers.base import Layer
from jitnet.layers.norms import BatchNorm
from jitnet.primitives.sources import parameters_in

_MOST_NETWORKS = 64
_TOLERANCE = 1e-3  # between two float32 engines, in norm


def capacity_for(batch: int) -> int:
    """Up to a quarter more, so that a few plans serve every size."""
    return batch if batch <= 4 else int(steps_for(batch))


class Region:
    """Its `arguments` are the nodes that it takes from outside, followed by the sizes that vary."""

    def __init__(self, builder: Builder, outputs: Sequence[fx.Node], symbols: dict[sympy.Symbol, fx.Node]) -> None:
        self._nodes, self._outputs, self._batching = builder.nodes, outputs, builder.batching
        operands = list(dict.fromkeys(x for node in self._nodes for x in node.all_input_nodes if x not in builder))
        tensors = tensors_in([example(node) for node in (*operands, *self._nodes)])
        sizes = [*(n for x in tensors for n in (*x.shape, *x.stride())), *map(example, operands)]
        used = set().union(*(expression(size).free_symbols for size in sizes if isinstance(size, torch.SymInt)))
        self._symbols = [symbol for symbol in symbols if symbol in used]
        self._fixed_symbols = [symbol for symbol in symbols if symbol in builder.fixed_symbols]
        self._operands, self.arguments = operands, [*operands, *(symbols[each] for each in self._symbols)]
        self._in_pytorch = self._as_module().forward
        self._multiply_adds = sum(map(costs.multiply_adds, self._nodes))
        count = sum(base_of(node) is None for node in self._nodes)
        self._name = describe(self._nodes[0]) + (f" and {count - 1} more" if count > 1 else "")
        self._in_jitnet = ReportRow(JITNET, self._name)
        self._reason: str | None = None  # why it has been given back to PyTorch for good
        self._is_checked = False
        self._call_for = functools.lru_cache(256)(self._prepare)
        values = {symbol: example(symbols[symbol]).node.hint for symbol in self._symbols}
        network, primitives = self._network(builder)
        self._networks = {self._key(values): network}
        self._gain = self._estimate_gain(network, values, cells_moved(primitives))

    def _as_module(self) -> fx.GraphModule:
        graph = fx.Graph()
        new = {x: graph.placeholder(f"operand_{place}") for place, x in enumerate(self._operands)}
        for node in self._nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output(tuple(new[node] for node in self._outputs))
        return fx.GraphModule({}, graph)

    # Translation

    def _key(self, values: SymbolValues) -> tuple[bool, tuple[int, ...]]:
        """Equal for all sizes that one translation serves."""
        return evaluated(self._batching.count, values) == 1, tuple(values[each] for each in self._fixed_symbols)

    def _network_for(self, values: SymbolValues) -> Network:
        key = self._key(values)
        if (network := self._networks.get(key)) is None:
            network = self._networks[key] = self._translate_again(values)
            if len(self._networks) > _MOST_NETWORKS:
                del self._networks[next(iter(self._networks))]
        return network

    def _translate_again(self, values: SymbolValues) -> Network:
        builder = Builder(self._batching, values, self._nodes[0])
        for node in self._nodes:
            if reason := builder.add(node):
                raise ConversionError(reason)
        if not builder.fixed_symbols <= set(self._fixed_symbols):
            raise ConversionError("its sizes keep changing")
        return self._network(builder)[0]

    def _network(self, builder: Builder) -> tuple[Network, list[Node]]:
        results, layouts = zip(*map(builder.output, self._outputs), strict=True)
        nodes = in_order(results)
        inputs = [node for node in builder.inputs if node in set(nodes)]
        sources: dict[Node | Parameter, tuple[fx.Node, Layout]] = {node: builder.inputs[node] for node in inputs}
        written: set[Parameter] = set()
        for layer in dict.fromkeys(node.layer for node in nodes if isinstance(node.layer, Layer)):
            sources |= builder.weights.sources_of(layer)
            if isinstance(layer, BatchNorm):
                statistics = [layer._parameters[key] for key in ("running_mean", "running_var")]
                for each in statistics:
                    each.frozen = f"{layer.name}.running_mean" in builder.weights.frozen
                written.update(each for each in statistics if not each.frozen)
        places = {node: place for place, node in enumerate(self._operands)}
        slots = [Slot(places[node], layout, each in written) for each, (node, layout) in sources.items()]
        with expanding():
            outputs = [stored_as(builder.expanded[node], DType.FLOAT) for node in results]
        indices: dict[object, int] = {each: index for index, each in enumerate(sources)}
        reached = (in_order([y], (), differentiable_inputs) for y in outputs)
        dependencies = [{indices[each] for each in (*parameters_in(own), *set(own) & set(inputs))} for own in reached]
        parameters = [each for each in sources if isinstance(each, Parameter)]
        return Network(builder.dtype, slots, inputs, parameters, outputs, layouts, dependencies), in_order(outputs)

    # Choosing by size

    def _estimate_gain(self, network: Network, values: SymbolValues, moved_inside: int) -> sympy.Expr:
        def is_copied(node: fx.Node, layout: Layout) -> bool:
            return isinstance(example(node), Tensor) and not layout.matches(*_form_of(node, values)[:2])

        taken = [(self._operands[slot.argument], slot.layout) for slot in network.slots]
        copied = [pair for pair in (*taken, *zip(self._outputs, network.outputs, strict=True)) if is_copied(*pair)]
        values_moved = sum(costs.values_in(node) for node, layout in copied if -1 in layout.sizes)
        weights_moved = sum(costs.values_in(node) for node, layout in copied if -1 not in layout.sizes)
        values_moved += self._batching.count * moved_inside
        return costs.region_gain(self._nodes, len(self._operands), values_moved, weights_moved)

    def gain(self, values: SymbolValues) -> int:
        """The time that it saves at these sizes, which is zero if it stays in PyTorch."""
        return max(0, evaluated(self._gain, values)) if evaluated(self._batching.count, values) else 0

    def run_in_pytorch(self, values: SymbolValues, reason: str) -> Run:
        return ReportRow(PYTORCH, self._name, reason), evaluated(self._multiply_adds, values)

    def _prepare(self, *sizes: int) -> tuple[SizedCall | str, int]:
        """The call at these sizes, or else the reason why there is none; and its multiply-adds."""
        values = dict(zip(self._symbols, sizes, strict=True))
        batch, multiply_adds = evaluated(self._batching.count, values), evaluated(self._multiply_adds, values)
        if not self.gain(values):
            return TOO_SMALL, multiply_adds
        try:
            network = self._network_for(values)
        except ConversionError as error:
            return str(error), multiply_adds
        capacity = capacity_for(batch) if self._batching.count.free_symbols - set(self._fixed_symbols) else batch
        outputs = [_form_of(node, values) for node in self._outputs]
        return SizedCall(network, batch, capacity, outputs, self._in_pytorch), multiply_adds

    # Running

    def as_function(self) -> Callable[..., Sequence[Tensor]]:
        def jitnet_region(*arguments: Any) -> Sequence[Tensor]:
            operands = arguments[: len(self._operands)]
            call, multiply_adds = self._call_for(*arguments[len(operands) :])
            if not (self._reason or isinstance(call, str)):
                try:
                    if not self._is_checked:
                        self._check(call, operands)
                    # Within a checkpoint, the pass must be repeated as it was.
                    results = call(_carry_on if has_saved_tensor_hooks() else self._give_up, *operands)
                    note(self._in_jitnet, multiply_adds)
                    return results
                except ConversionError as error:
                    self._reason = str(error)
            note(ReportRow(PYTORCH, self._name, self._reason or str(call)), multiply_adds)
            return self._in_pytorch(*operands)

        return jitnet_region

    def _give_up(self) -> None:
        """Such a backward pass has to repeat the forward pass in PyTorch, so jitnet's would be wasted."""
        self._reason = SECOND_DERIVATIVES

    def _check(self, call: SizedCall, operands: Sequence[Any]) -> None:
        """Compare the first result with PyTorch's. It is a safety net for combinations that no test has met."""
        with torch.no_grad():
            expected = self._in_pytorch(*call.without_side_effects(operands))
            results = call(_carry_on, *call.without_side_effects(operands))
            if not all(map(_is_close, results, expected)):
                raise ConversionError("jitnet's first result differed from PyTorch's")
        self._is_checked = True


def _carry_on() -> None:
    """Stands in for `Region._give_up` where a region must stay in jitnet."""


def _form_of(node: fx.Node, values: SymbolValues) -> Output:
    x = example(node)
    shape, strides = ([evaluated(n, values) for n in each] for each in (shape_of(x), map(expression, x.stride())))
    return Output(shape, strides, x.dtype)


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    if not theirs.is_floating_point():
        return (ours != theirs).float().mean().item() <= _TOLERANCE
    ours, theirs = (x.nan_to_num_(0, 0, 0) for x in (ours, theirs))
    return bool(ours.sub_(theirs).norm() <= _TOLERANCE * theirs.norm())
