"""Reverse-mode differentiation, which turns a graph into more graph."""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jitnet.core.errors import ArgumentError
from jitnet.ir.nodes import DType, Node, in_order
from jitnet.ir.primitive import Alias, Gradients, Output, Primitive, label


def differentiable_inputs(node: Node) -> Sequence[Node]:
    return node.inputs[node.op.differentiable] if node.op and node.dtype is DType.FLOAT else ()


def total(parts: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, parts)


def dependents(nodes: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and those of the nodes, which are in order, through which a gradient reaches them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(differentiable_inputs(node)):
            found.add(node)
    return found


def backpropagate(
    seeds: Sequence[tuple[Node, Node]],
    sources: Collection[Node],
    *,
    is_last: bool = False,
    same_value: Mapping[Node, Node] | None = None,
) -> Iterator[tuple[Node, Node]]:
    """Each node on the way to the sources with a term of its gradient, in the order in which they can be computed.

    Args:
        seeds: Nodes with their gradients.
        sources: The walk ends at these, so each of their gradients is a partial derivative.
        is_last: Whether the result will not be differentiated again, and so may use `Primitive.backward`.
        same_value: Nodes that are computed anyway, to be read in place of others.
    """
    nodes = in_order([y for y, _ in seeds], sources, differentiable_inputs)
    needed = dependents(nodes, sources)
    terms: dict[Node, list[Node]] = defaultdict(list)
    of_outputs: dict[Node, dict[Any, list[Node]]] = defaultdict(dict)

    def add(pairs: Sequence[tuple[Node, Node | None]]) -> Iterator[tuple[Node, Node]]:
        for x, dx in pairs:
            if dx is not None and x in needed:
                terms[x].append(dx)
                yield x, dx

    yield from add(seeds)
    for node in reversed(nodes):
        if node not in terms and node not in of_outputs:
            continue
        y = (same_value or {}).get(node, node)
        if isinstance(node.op, Output):
            of_outputs[node.inputs[0]].setdefault(node.op.name, []).extend(terms[node])  # two nodes may name one output
            continue
        further = {name: total(own) for name, own in of_outputs[node].items()}
        if node in terms:
            dy, rule = total(terms[node]), node.op.backward if is_last else node.op.derivative
            gradients = rule(node.inputs, y, dy, **further)
            if gradients is None:
                gradients = through_decomposition(node.op, node.inputs, y, dy)
        else:
            gradients = node.op.derivative_of_results(node, further, needed)
        for gradient in gradients:
            if gradient is not None:
                label(gradient, [*node.inputs, y, *terms[node]], node.origin)
        yield from add(list(zip(differentiable_inputs(node), gradients, strict=True)))


def gradients_of(y: Node, dy: Node, inputs: Sequence[Node], same_as_y: Node | None = None) -> list[Node | None]:
    """The gradient of each input, given that of y. It is None if y does not depend on the input, or for a repeat."""
    terms: dict[Node, list[Node]] = defaultdict(list)
    for node, term in backpropagate([(y, dy)], set(inputs), same_value=None if same_as_y is None else {y: same_as_y}):
        terms[node].append(term)
    found = [terms.pop(node, None) for node in inputs]
    return [total(each) if each else None for each in found]


def through_decomposition(op: Primitive, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
    apart = [Alias()(x) for x in inputs]  # one operand may be another, or be computed from it
    if (decomposed := op.decompose(apart)) is None:
        raise ArgumentError(f"it cannot go through {y.described()}, whose {type(op).__name__} has no derivative.")
    return gradients_of(decomposed, dy, apart, y)[op.differentiable]
