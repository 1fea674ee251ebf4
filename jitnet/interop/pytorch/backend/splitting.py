"""Divides an ATen graph between PyTorch and regions that run in jitnet.

A region begins at a product, and takes each later node that it can translate. A node that needs nothing of the region
runs before it in PyTorch: lookups, masks, noise and computed weights do. Any other waits until after the region, where
the next one may begin.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from jitnet.interop.pytorch.backend import costs
from jitnet.interop.pytorch.backend.batching import Batching, batchings_of
from jitnet.interop.pytorch.backend.builder import Builder, reason_to_refuse
from jitnet.interop.pytorch.backend.nodes import base_of, evaluated, example, is_opaque, storages, tensors_in
from jitnet.interop.pytorch.backend.region import Region
from jitnet.interop.pytorch.backend.writes import Effects, effects_in


class _Attempt(NamedTuple):
    """One way to make a region that begins at the first of some nodes."""

    builder: Builder
    before: list[fx.Node]
    after: list[fx.Node]
    refusals: dict[fx.Node, str]


def split(graph: fx.Graph, symbols: dict[sympy.Symbol, fx.Node]) -> tuple[fx.Graph, list[Region], dict[fx.Node, str]]:
    """A graph that calls the regions; the regions; and the reason for each notable node that stays in PyTorch."""
    splitter = _Splitter(graph, symbols)
    return splitter.graph, splitter.regions, splitter.left


def _autograd_graphs(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node that autograd follows, one that stands for all those connected with it.

    An actor and a critic that share only their input may each get a backward pass of their own. A region is one node
    for autograd, which can be passed only once, so it must not join them.
    """
    parents: dict[fx.Node, fx.Node] = {}

    def root(node: fx.Node) -> fx.Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]  # which keeps the paths short
            node = parents[node]
        return node

    for node in graph.nodes:
        is_leaf = node.op == "placeholder" and getattr(example(node), "is_leaf", True)
        if node.meta["requires_grad"] and node.op != "output" and not is_leaf:
            parents[node] = node
            for operand in filter(parents.__contains__, node.all_input_nodes):
                parents[root(operand)] = node
    return {node: root(node) for node in parents}


class _Splitter:
    def __init__(self, graph: fx.Graph, symbols: dict[sympy.Symbol, fx.Node]) -> None:
        self.graph = fx.Graph()
        self.regions: list[Region] = []
        self.left: dict[fx.Node, str] = {}
        self._symbols, self._effects = symbols, effects_in(graph)
        self._values = {symbol: example(node).node.hint for symbol, node in symbols.items()}
        self._refusals: dict[fx.Node, str] = {}
        # The user may ask for the gradient of such a tensor, or hook it, so what follows it must be another region.
        seen = (x for node in graph.nodes if is_opaque(node) for x in node.all_input_nodes)
        self._seen_by_autograd: set[Hashable] = set().union(*(storages(x) for x in seen if x.meta["requires_grad"]))
        self._autograd_graphs = _autograd_graphs(graph)
        self._new = {node: self.graph.node_copy(node) for node in graph.find_nodes(op="placeholder")}
        pending = [node for node in graph.nodes if node.op != "placeholder"]
        while pending:
            if attempt := self._best_region(pending):
                pending = self._add_region(attempt)
            else:
                self._leave(pending.pop(0))

    def _leave(self, node: fx.Node) -> None:
        self._new[node] = self.graph.node_copy(node, self._new.__getitem__)
        reason = self._refusals.get(node)
        if costs.multiply_adds(node) != 0:
            self.left[node] = reason or reason_to_refuse(node) or "it depends on no batch"
        elif reason and base_of(node) is None and tensors_in(example(node)):
            self.left[node] = reason

    def _best_region(self, nodes: Sequence[fx.Node]) -> _Attempt | None:
        """Which axes hold the batch shows only in what is done with them, so each choice is tried."""
        first = nodes[0]
        if costs.multiply_adds(first) == 0 or reason_to_refuse(first):
            return None
        attempts = []
        for batching in batchings_of(first):
            attempts.append(attempt := self._grow(batching, nodes))
            if attempt.builder.nodes and not any(costs.multiply_adds(node) != 0 for node in attempt.after):
                break
        best = max(attempts, key=self._merit)
        self._refusals |= best.refusals
        return best if best.builder.nodes else None

    def _merit(self, attempt: _Attempt) -> tuple[bool, bool, int]:
        builder = attempt.builder
        work = sum(evaluated(costs.multiply_adds(node), self._values) for node in builder.nodes)
        return bool(builder.nodes), not builder.fixed_symbols, work

    def _grow(self, batching: Batching, nodes: Sequence[fx.Node]) -> _Attempt:
        attempt = builder, before, after, refusals = _Attempt(Builder(batching, self._values, nodes[0]), [], [], {})
        waiting: set[fx.Node] = set()
        own_graph = None
        in_region, in_waiting = Effects(set(), set()), Effects(set(), set())
        for place, node in enumerate(nodes):
            if is_opaque(node) or (place and not builder.nodes):
                after += nodes[place:]
                break
            effects, inside = self._effects[node], [x for x in node.all_input_nodes if x in builder]
            is_free = waiting.isdisjoint(node.all_input_nodes) and not effects.conflict_with(in_waiting)
            if is_free and not effects.conflict_with(in_region):
                if not inside and costs.multiply_adds(node) == 0:
                    before.append(node)
                    continue
                its_graph = self._autograd_graphs.get(node, own_graph)
                is_part = base_of(node) or node.target is operator.getitem
                may_follow = is_part or not any(storages(x) & self._seen_by_autograd for x in inside)
                if may_follow and own_graph in (None, its_graph):
                    if (reason := builder.add(node)) is None:
                        in_region.include(effects)
                        own_graph = its_graph
                        continue
                    refusals[node] = reason
            after.append(node)
            waiting.add(node)
            in_waiting.include(effects)
        return attempt

    def _add_region(self, attempt: _Attempt) -> list[fx.Node]:
        """Returns the nodes that are still to be placed."""
        builder, before, after, _ = attempt
        for node in before:
            self._leave(node)
        # A view that is used later is made again in PyTorch, so that it shares memory with its base as it should.
        needed = {x for node in after for x in node.all_input_nodes if x in builder}
        for node in reversed(builder.nodes):
            if node in needed and (base := base_of(node)):
                needed.update(x for x in (base, *node.all_input_nodes) if x in builder)
        views = [node for node in builder.nodes if node in needed and base_of(node)]
        outputs = [node for node in builder.nodes if node in needed and not base_of(node)]
        if not outputs:  # its results are never used, but batch norm's statistics may be
            for node in builder.nodes:
                self._leave(node)
            return after
        self.regions.append(region := Region(builder, outputs, self._symbols))
        results = self.graph.call_function(region.as_function(), tuple(self._new[x] for x in region.arguments))
        self._new |= {node: fx.Proxy(results)[place].node for place, node in enumerate(outputs)}
        return [*views, *after]
