"""Rules that do the same work in fewer passes over memory. They see the forward and the backward pass as one graph.

A rule only has to keep the node's value: the graph has been differentiated, so a fused primitive needs no derivative.
"""

import functools
import itertools
from dataclasses import replace

from jitnet.engine.device import Device
from jitnet.formulas import activations, arithmetic
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import Output, Primitive
from jitnet.ir.rewriting import Rewriter, Rule
from jitnet.ir.sizes import is_known
from jitnet.kernels.finishing import ACTIVATIONS
from jitnet.primitives.arrangement import Concatenate, Slice, Unslice
from jitnet.primitives.convolution import Conv, ConvGradient, ConvThenMaxPool
from jitnet.primitives.epilogues import WithEpilogue, WithFinishing
from jitnet.primitives.maps import Activate, ActivateWithSlope, ActivationGradient, Map, chain
from jitnet.primitives.norms import BatchNorm, FoldedWeight, NormGradient
from jitnet.primitives.pooling import MaxPool, ToWinners
from jitnet.primitives.products import MatMul
from jitnet.primitives.reductions import Sum
from jitnet.primitives.sources import Read
from jitnet.products.geometry import Window

RULES: list[Rule] = []
_FEWEST_FINISHED_COLUMNS = 64
_SHARE_WORK_WITH_SLOPE = (activations.gelu, activations.gelu_tanh, activations.swish)


def fusion(rule: Rule) -> Rule:
    RULES.append(rule)
    return rule


def rules_for(device: Device, *, only_predicts: bool, keeps_slopes: bool = False) -> list[Rule]:
    """A rule does not apply where the device has no kernel for its result."""

    def on_device(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def apply(node: Node, graph: Rewriter) -> Node | None:
            fused = rule(node, graph)
            return None if fused is None or (fused.op and not fused.op.can_lower(device)) else fused

        return apply

    rules = [norm_into_weight, *RULES, finishing_into_product] if only_predicts else RULES
    return list(map(on_device, [*rules, slope_with_value] if keeps_slopes else rules))


def _with_epilogue(op: Primitive) -> WithEpilogue:
    """Any primitive in that form, so that a rule can add to an epilogue whether or not there is one yet."""
    return op if isinstance(op, WithEpilogue) else WithEpilogue(op)


@fusion
def bias_into_producer(node: Node, graph: Rewriter) -> Node | None:
    if node.op != Map(arithmetic.add):
        return None
    for source, bias in (node.inputs, node.inputs[::-1]):
        is_bias = bias.dims[-1:] == source.dims[-1:] and set(bias.dims[:-1]) <= {1} and all(map(is_known, bias.dims))
        if (
            is_bias
            and source.dims == node.dims
            and source.op
            and graph.is_used_once(source)
            and source.op.takes_bias(source)
        ):
            return graph.absorb(source, WithEpilogue(source.op, has_bias=True)(*source.inputs, bias))
    return None


@fusion
def relu_into_producer(node: Node, graph: Rewriter) -> Node | None:
    match node:
        case Node(Activate(activations.relu), [Node(Primitive() as op, operands) as source]):
            if graph.is_used_once(source) and op.takes_relu(source):
                return graph.absorb(source, replace(_with_epilogue(op), has_relu=True)(*operands))
    return None


@fusion
def pool_into_convolution(node: Node, graph: Rewriter) -> Node | None:
    match node:
        case Node(MaxPool(Window() as window), [Node(Primitive() as op, operands) as source]):
            outer = _with_epilogue(op)
            if isinstance(outer.producer, Conv) and not outer.has_relu and graph.is_used_once(source):
                return graph.absorb(source, replace(outer, producer=ConvThenMaxPool(outer.producer, window))(*operands))
    return None


@fusion
def sparse_gradient_behind_pooling(node: Node, graph: Rewriter) -> Node | None:
    """Most of the convolution's gradient is zero there, so it is never written out."""
    match node:
        case Node(ConvGradient(is_pooled=False), [x, weight, Node(ToWinners(), [dy, winners]), saved]):
            if winners.inputs[0] is saved.inputs[0]:
                return ConvGradient(is_pooled=True)(x, weight, dy, saved)
    return None


@fusion
def sum_before_unpooling(node: Node, graph: Rewriter) -> Node | None:
    """A bias's gradient does not depend on where within their windows the values lie."""
    match node:
        case Node(Sum(0, last), [Node(ToWinners(), [dy, _])]) if last >= len(dy.dims) - 1:
            return node.op(dy)
    return None


@fusion
def relu_into_norm_gradient(node: Node, graph: Rewriter) -> Node | None:
    """The norm's result then need not be kept for the backward pass."""
    match node:
        case Node(NormGradient(True, False), [*operands, Node(ActivationGradient(activations.relu), [y, dy]), saved]):
            if y is saved.inputs[0] and _with_epilogue(y.op).has_relu:
                return replace(node.op, follows_relu=True)(*operands, dy, saved)
    return None


@fusion
def slices_into_concatenation(node: Node, graph: Rewriter) -> Node | None:
    """The gradient of a value that was cut into parts. Each part would be padded with zeros, and those added up."""
    pending, parts = list(node.inputs if node.op == Map(arithmetic.add) else ()), []
    while pending:
        match term := pending.pop():
            case Node(Unslice(Slice(axis, step=1) as part)) if term.dims == node.dims and is_known(node.dims[axis]):
                parts.append((axis, *part.span(node.dims[axis]), term.inputs[0]))
            case Node(Map(arithmetic.add)) if graph.is_used_once(term):
                pending += term.inputs
            case _:
                return None
    if len({axis for axis, *_ in parts}) != 1:
        return None
    axes, starts, counts, pieces = zip(*sorted(parts, key=lambda each: each[1]), strict=True)
    fills = [*starts, node.dims[axes[0]]] == [0, *itertools.accumulate(counts)]
    return Concatenate(axes[0])(*pieces) if fills else None


def slope_with_value(node: Node, graph: Rewriter) -> Node | None:
    """Both need the same exponential, so the forward pass keeps the slope in place of the input.

    It is not for the body of a loop, whose generated kernels keep less by computing values again.
    """
    match node:
        case Node(Activate(formula), [x]) if formula in _SHARE_WORK_WITH_SLOPE:
            return ActivateWithSlope(formula)(x)
        case Node(ActivationGradient(formula), [x, dy]) if formula in _SHARE_WORK_WITH_SLOPE:
            return chain(dy, Output("slope")(ActivateWithSlope(formula)(x), x))
    return None


def norm_into_weight(node: Node, graph: Rewriter) -> Node | None:
    """Only for prediction, where the weight is folded once and not at every step."""
    match node:
        case Node(BatchNorm(eps), [Node(Primitive() as op, [x, weight, *bias]) as source, *of_norm]):
            outer, parameters = _with_epilogue(op), (weight, *of_norm[:4], *bias)
            is_product = isinstance(outer.producer, Conv) or (outer.producer == MatMul() and len(weight.dims) == 2)
            can_fold = is_product and not outer.has_relu and all(isinstance(each.op, Read) for each in parameters)
            if can_fold and graph.is_used_once(source):
                folded = FoldedWeight(eps)(*parameters)
                return WithEpilogue(outer.producer, has_bias=True)(x, folded, Output("bias")(folded, of_norm[0]))
    return None


def finishing_into_product(node: Node, graph: Rewriter) -> Node | None:
    """Only for prediction, where no backward pass needs the values in between."""
    for source, *others in (node.inputs, node.inputs[::-1]) if node.inputs else ():
        outer = source.op if isinstance(source.op, WithFinishing) else WithFinishing(source.op)
        if source.dims != node.dims or not _is_wide_dense(outer.producer, source):
            continue
        match node.op:
            case Activate(formula) if formula in ACTIVATIONS and outer is not source.op:
                fused = replace(outer, activation=formula)
            case Map(arithmetic.add) if others[0].dims == node.dims and not outer.has_residual:
                fused = replace(outer, has_residual=True)
            case _:
                continue
        if graph.is_used_once(source):
            return fused(*source.inputs, *others)
    return None


def _is_wide_dense(op: Primitive | None, node: Node) -> bool:
    """Whether the node begins with a dense product whose result is too large for further passes to be cheap."""
    product = op.producer if isinstance(op, WithEpilogue) else op
    is_dense = isinstance(product, MatMul) and product.takes_bias(product(*node.inputs[:2]))
    return is_dense and node.dims[-1] >= _FEWEST_FINISHED_COLUMNS
