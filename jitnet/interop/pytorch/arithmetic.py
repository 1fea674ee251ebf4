"""PyTorch's element-wise operations, reductions and products."""

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.translation import HANDLERS, Translation, handles
from jitnet.interop.pytorch.values import Value, aligned, repeated, single
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import is_per_sample
from jitnet.ops.functions.products import parsed


def mapped(t: Translation, function: Callable[..., Node], *operands: Any) -> Value:
    nodes, frame = aligned(list(map(t.value, operands)))
    return frame.value(function(*nodes))


def _truncated(x: Node) -> Node:
    return ops.sign(x) * ops.floor(abs(x))


_SAME_NAMES = "abs asinh atan cos erf erfc exp expm1 floor isnan log log1p logical_not sign sin sqrt square"
_OF_ONE: dict[str, Callable[[Node], Node]] = {
    **{name: getattr(ops, name) for name in _SAME_NAMES.split()},
    "ceil": lambda x: -ops.floor(-x),
    "cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "isinf": lambda x: ops.equal(abs(x), math.inf),
    "log10": lambda x: ops.log(x) / math.log(10),
    "log2": lambda x: ops.log(x) / math.log(2),
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "neg": ops.negative,
    "reciprocal": lambda x: 1 / x,
    "round": lambda x: ops.floor(x + 0.5) - ops.equal((x + 0.5) % 2, 1),  # halves go to the even number
    "rsqrt": lambda x: x**-0.5,
    "sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "trunc": _truncated,
}
_OF_TWO: dict[str, Callable[[Node, Node], Node]] = {
    **{name: getattr(ops, name) for name in ("maximum", "minimum", "logaddexp", "logical_and", "logical_or")},
    **{name: getattr(operator, name) for name in ("mul", "lt", "gt")},
    "eq": ops.equal,
    "ne": ops.not_equal,
}
for _name, _function in _OF_ONE.items():
    HANDLERS[_name] = lambda t, x, function=_function: mapped(t, function, x)
for _name, _of_two in _OF_TWO.items():
    HANDLERS[_name] = lambda t, x, other, function=_of_two: mapped(t, function, x, other)


@handles("bitwise_not and iand bitwise_and or ior bitwise_or")
def _bitwise(t: Translation, x: Any, other: Any = None) -> Value:
    if t.result.dtype != torch.bool:
        raise ConversionError("jitnet has it for truth values, but not for the bits of integers")
    if other is None:
        return mapped(t, ops.logical_not, x)
    return mapped(t, ops.logical_and if "and" in name_of(t.node.target) else ops.logical_or, x, other)


@handles("remainder floor_divide")
def _whole_division(t: Translation, x: Any, other: Any) -> Value:
    t.require_exact_integers()
    return mapped(t, ops.remainder if name_of(t.node.target) == "remainder" else ops.floor_divide, x, other)


@handles("le ge")
def _at_most(t: Translation, x: Any, other: Any) -> Value:
    low, high = map(t.value, (x, other) if name_of(t.node.target) == "le" else (other, x))
    y = mapped(t, operator.le, low, high)
    if t.sizes.ranges.issuperset((low.node, high.node)) and min(low.rank, high.rank) > 0:
        query, key = (next(y.axes[axis] for axis in range(-each.rank, 0) if each.axes[axis]) for each in (high, low))
        t.sizes.causal[y.node] = query[0], key[0]
    return y


@handles("add sub rsub")
def _add(t: Translation, x: Any, other: Any, alpha: float = 1) -> Value:
    name = name_of(t.node.target)
    x, other = (other, x) if name == "rsub" else (x, other)
    if isinstance(other, int | float) and other == 0:
        return t.value(x)
    function = operator.sub if name != "add" else ops.logical_or if t.result.dtype == torch.bool else operator.add
    return mapped(t, function, x, other if alpha == 1 else mapped(t, operator.mul, other, alpha))


@handles("div true_divide")
def _divide(t: Translation, x: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return mapped(t, operator.truediv, x, other)
    t.require_exact_integers()
    return mapped(t, ops.floor_divide if rounding_mode == "floor" else lambda a, b: _truncated(a / b), x, other)


HANDLERS["pow"] = lambda t, x, exponent: mapped(t, operator.pow, x, exponent)
HANDLERS["masked_fill"] = lambda t, x, mask, value: mapped(t, ops.where, mask, value, x)
HANDLERS["where"] = lambda t, condition, self, other: mapped(t, ops.where, condition, self, other)
HANDLERS["lerp"] = lambda t, x, end, weight: mapped(t, lambda a, b, share: a + share * (b - a), x, end, weight)


@handles("clamp clamp_min clamp_max")
def _clamp(t: Translation, x: Any, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else mapped(t, lambda each, low: ops.clip(each, low), x, min)
    return x if max is None else mapped(t, lambda each, high: ops.clip(each, None, high), x, max)


@handles("to to_copy type_as")
def _converted(t: Translation, x: Any) -> Any:
    before, after = t.example().dtype, t.result.dtype
    if after == torch.bool != before:
        return mapped(t, ops.not_equal, x, 0)
    if after.is_floating_point and after.itemsize < 4 and not any(each.dtype == after for each in t.weights.names):
        raise ConversionError(f"jitnet cannot round to {after}")
    return mapped(t, _truncated, x) if before.is_floating_point and not after.is_floating_point else x


@handles("detach")
def _detach(t: Translation, x: Any) -> Value:
    return x if t.value(x).node in t.zeros else mapped(t, ops.stop_gradient, x)


def _activate(t: Translation, given: Any, kind: str, in_ops: Any = None, **options: Any) -> Any:
    x = t.value(given)
    if is_per_sample(x.node.dims):
        return x.on(t.layer(kind, **options)(x.node))
    return x.on(in_ops(x.node)) if in_ops else NotImplemented


for _name in ("relu", "sigmoid", "tanh", "silu", "selu", "mish", "hardsigmoid", "hardswish", "relu6"):
    HANDLERS[_name] = lambda t, x, kind=_name: _activate(t, x, kind, getattr(ops, kind, None))
HANDLERS["leaky_relu"] = lambda t, x, negative_slope: _activate(t, x, "leaky_relu", slope=negative_slope)


@handles("gelu")
def _gelu(t: Translation, x: Any, approximate: str) -> Any:
    return _activate(t, x, "gelu", ops.gelu) if approximate == "none" else _activate(t, x, "gelu_tanh")


@handles("softplus")
def _softplus(t: Translation, x: Any, beta: float, threshold: float) -> Any:
    y = _activate(t, x, "softplus", lambda node: ops.softplus(beta * node) / beta, beta=beta)
    if threshold >= 20:  # where the function is x to within 1e-10 anyway
        return y
    return mapped(t, lambda each, smooth: ops.where(beta * each > threshold, each, smooth), x, y)


@handles("elu")
def _elu(t: Translation, x: Any, alpha: float, scale: float, input_scale: float) -> Any:
    if scale == input_scale == 1:
        return _activate(t, x, "elu", alpha=alpha)
    return mapped(t, lambda each: scale * ops.where(each > 0, each, alpha * ops.expm1(input_scale * each)), x)


@handles("hardtanh")
def _hardtanh(t: Translation, x: Any, min_val: float, max_val: float) -> Any:
    def held(node: Node) -> Node:
        return ops.where(node <= min_val, min_val, ops.where(node >= max_val, max_val, node))

    kind = {(-1, 1): "hard_tanh", (0, 6): "relu6"}.get((min_val, max_val))  # type: ignore[arg-type]
    return _activate(t, x, kind, held) if kind else mapped(t, held, x)


# Along axes


def reduced(x: Value, function: Callable[..., Node], dim: Any, keepdim: bool) -> Value:
    axes = {axis % max(x.rank, 1) for axis in ([dim] if isinstance(dim, int) else dim or range(x.rank))}
    own = [each for axis in axes if x.rank for each in x.axes[axis]]
    y = x.on(function(x.node, own, keepdims=True))
    return y if keepdim else replace(y.picking([axis for axis in range(x.rank) if axis not in axes]), channels=None)


_REDUCTIONS: dict[str, Callable[..., Node]] = {
    **{name: getattr(ops, name) for name in ("sum", "mean", "logsumexp")},
    "amax": ops.max,
    "amin": ops.min,
    "any": lambda x, *given, **named: ops.max(ops.not_equal(x, 0), *given, **named),
    "all": lambda x, *given, **named: ops.min(ops.not_equal(x, 0), *given, **named),
}
for _name, _reduction in _REDUCTIONS.items():
    HANDLERS[_name] = lambda t, x, dim=None, keepdim=False, f=_reduction: reduced(t.value(x), f, dim, keepdim)


@handles("var std")
def _spread(
    t: Translation, x: Any, dim: Any = None, keepdim: bool = False, unbiased: bool = True, correction: Any = None
) -> Value:
    function = functools.partial(
        getattr(ops, name_of(t.node.target)), ddof=int(unbiased) if correction is None else correction
    )
    return reduced(t.value(x), function, dim, keepdim)


@handles("linalg_vector_norm")
def _norm(t: Translation, x: Any, ord: float, dim: Any, keepdim: bool) -> Value:
    def norm(node: Node, axes: Sequence[int], keepdims: bool) -> Node:
        if math.isinf(ord):
            return (ops.max if ord > 0 else ops.min)(abs(node), axes, True)
        powers = node * node if ord == 2 else abs(node) ** ord
        total = ops.sum(ops.where(node, powers, 0.0) if 0 < ord < 1 else powers, axes, True)
        return ops.where(total, total ** (1 / ord), 0.0)  # whose gradient at zero is zero, as PyTorch's is

    return reduced(t.value(x), norm, dim, keepdim) if ord else NotImplemented


@handles("max min argmax argmin")
def _extreme(t: Translation, given: Any, dim: int | None = None, keepdim: bool = False, other: Any = None) -> Any:
    name, x = name_of(t.node.target), t.value(given)
    if other is not None:
        return mapped(t, getattr(ops, f"{name}imum"), x, other)
    if dim is None:
        return NotImplemented if "arg" in name else reduced(x, getattr(ops, name), None, False)
    values, places = first_winner(x, ops.argmax if "max" in name else ops.argmin, dim, keepdim)
    return places if "arg" in name else (values, places)


def first_winner(x: Value, find: Callable[..., Node], dim: int, keepdim: bool) -> tuple[Value, Value]:
    """The value and the place that `find` picks. Among equal values, the first alone gets the gradient."""
    x, own = single(x, dim)
    winners = find(x.node, own, keepdims=True)
    largest = ops.sum(ops.where(ops.equal(ops.positions(x.node, own), winners), x.node, 0.0), own, True)
    values, places = (reduced(x, lambda *_, node=each, **__: node, dim, keepdim) for each in (largest, winners))
    return values, places


@handles("softmax log_softmax cumsum")
def _along(t: Translation, given: Any, dim: int) -> Value:
    x, own = single(t.value(given), dim)
    name = name_of(t.node.target)
    is_layer = (
        name != "cumsum"
        and is_per_sample(x.node.dims)
        and 0 < own == len(x.node.dims) - 1
        and None not in x.node.shape[-1:]
    )
    return x.on(t.layer(name)(x.node) if is_layer else getattr(ops, name)(x.node, own))


# Products


def product(a: Value, b: Value) -> Value:
    if b.rank == 1:
        y = product(a, b.picking([0, None]))
        return y.picking(range(y.rank - 1))
    if a.rank == 1 and b.rank > 2:
        y = product(a.picking([None, 0]), b)
        return y.picking([*range(y.rank - 2), y.rank - 1])
    is_turned = b.axes[-1] < b.axes[-2] and bool(b.axes[-1])  # which the product can read as it lies
    own = [-1, -2] if is_turned else [-2, -1]
    if b.rank == 2 and not b.has_batch:
        ((left,), frame), ((right,), _) = aligned([a], [[-1]]), aligned([b], [own])
        return replace(frame.value(left @ (right.T if is_turned else right), -1), channels=a.rank - 1)
    (left, right), frame = aligned([a, b], [[-2, -1], own])
    return frame.value(left @ (ops.swapaxes(right, -1, -2) if is_turned else right), -2, -1)


@handles("matmul mm bmm")
def _matmul(t: Translation, a: Any, other: Any = None, mat2: Any = None) -> Value:
    return product(t.value(a), t.value(mat2 if other is None else other))


@handles("addmm baddbmm")
def _add_product(
    t: Translation,
    x: Any,
    beta: float,
    alpha: float,
    mat1: Any = None,
    mat2: Any = None,
    batch1: Any = None,
    batch2: Any = None,
) -> Value:
    y = product(*(t.value(each) for each in (mat1, mat2, batch1, batch2) if each is not None))
    y = y if alpha == 1 else mapped(t, operator.mul, y, alpha)
    return mapped(t, operator.add, y, x if beta == 1 else mapped(t, operator.mul, x, beta)) if beta else y


@handles("einsum")
def _einsum(t: Translation, equation: str, tensors: Sequence[Any]) -> Value:
    """Each letter becomes one for each factor of its axis."""
    values = list(map(t.value, tensors))
    terms, wanted = parsed(equation, [x.rank for x in values])
    letters = list(dict.fromkeys("".join(terms)))
    if any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    spread = [
        x.picking([term.find(each) if each in term else None for each in letters])
        for x, term in zip(values, terms, strict=True)
    ]
    nodes, frame = aligned(spread)
    names = string.ascii_letters[: frame.size]
    summed = {own for letter, group in zip(letters, frame.axes, strict=True) if letter not in wanted for own in group}
    given = ["".join(name for name, size in zip(names, x.dims, strict=False) if size > 1) for x in nodes]
    left = "".join(name for own, name in enumerate(names) if own not in summed)
    node = ops.einsum(f"{','.join(given)}->{left}", *map(ops.squeeze, nodes))
    y = frame.value(ops.expand_dims(node, sorted(summed)) if summed else node)
    return replace(y.picking([letters.index(each) for each in wanted]), channels=None)


@handles("scaled_dot_product_attention")
def _attention(
    t: Translation, query: Any, key: Any, value: Any, attn_mask: Any, dropout_p: float, is_causal: bool, scale: Any
) -> Any:
    operands, dropout = list(map(t.value, (query, key, value))), dropout_p * (not t.is_quiet)
    if dropout and not t.in_training:
        return NotImplemented
    if operands[0].rank > 2 and (heads := operands[0].dims[-3]) > 1:  # several may share one head of keys
        operands[1:] = [
            repeated(x, -3, heads // x.dims[-3], inner=True) if 1 < x.dims[-3] < heads else x for x in operands[1:]
        ]
    if _is_causal(t, attn_mask):
        is_causal = True
    elif attn_mask is not None and not (
        torch.is_tensor(attn_mask) and attn_mask.dtype == torch.bool and attn_mask.all()
    ):
        is_truth = t.example("attn_mask").dtype == torch.bool
        bias = mapped(t, ops.where, attn_mask, 0.0, -math.inf) if is_truth else t.value(attn_mask)
        operands.append(bias.picking([None, 0]) if bias.rank == 1 else bias)
    (q, k, v, *rest), frame = aligned(operands, [[-2, -1]] * len(operands))
    return frame.value(
        ops.attention(q, k, v, is_causal, bias=next(iter(rest), None), scale=scale, dropout=dropout), -2, -1
    )


def _is_causal(t: Translation, mask: Any) -> bool:
    if isinstance(mask, Value):
        is_truth = t.example("attn_mask").dtype == torch.bool
        return is_truth and t.sizes.causal.get(mask.node) == sum(mask.axes[-2:], ())
    if not torch.is_tensor(mask) or isinstance(mask, torch.nn.Parameter) or min(mask.shape[-2:]) < 2 or mask.ndim < 2:
        return False
    past = torch.ones(mask.shape[-2:], dtype=torch.bool).tril()
    return bool((mask == (past if mask.dtype == torch.bool else torch.where(past, 0.0, -math.inf))).all())
