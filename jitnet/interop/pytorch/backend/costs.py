"""Whether jitnet would be faster than PyTorch, judged from operations and sizes alone.

The times are in nanoseconds for a forward pass on two cores. They are rough, and err towards PyTorch.
"""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from jitnet.interop.pytorch.backend.nodes import base_of, example, shape_of, tensors_in
from jitnet.interop.pytorch.reading import arguments_of, name_of

# What it costs to use jitnet
GRAPH = 80_000  # for a call through TorchDynamo, which only a model with some gain goes through
_REGION, _OPERAND = 70_000, 2_000
_MOVED_VALUE = 1.0  # of an activation that jitnet needs in another order
_MOVED_WEIGHT = 6.0  # of a convolution, which is rearranged and transformed at each call
_RECURRENT_WEIGHT = 1.0  # which is packed at each call

# What jitnet gains
_OPERATION = 6_000  # PyTorch's overhead for each, which a plan does not have
_VALUE = 0.3  # of an element-wise result, which stays in cache in a plan
_SLOW_OPERATIONS = {"max_pool": 8.0, "avg_pool": 4.0, "norm": 1.0, "conv": 0.6}  # the same for these, by their names
_DENSE_WEIGHT = 0.03  # which counts where a product has few rows
_MULTIPLY_ADD = 0.003  # PyTorch's plain products are near the processor's peak already
_WINOGRAD_MULTIPLY_ADD = 0.011
_STEP, _GATE = 25_000, 2.0  # for a recurrent layer's step, and for each value of its gates
_FUSED_MULTIPLY_ADD, _FUSED_GATE = 0.002, 0.3

# A backward pass makes these so many times larger.
_GAINS_IN_TRAINING, _COSTS_IN_TRAINING = 3, 2


def _size(x: Any) -> sympy.Expr:
    return sympy.Mul(*shape_of(x))


def values_in(node: fx.Node) -> sympy.Expr:
    return sympy.Add(*map(_size, tensors_in(example(node))))


def multiply_adds(node: fx.Node) -> Any:
    """In the node's products. The count may be symbolic."""
    if "multiply_adds" not in node.meta:
        node.meta["multiply_adds"] = _count(node)
    return node.meta["multiply_adds"]


def _count(node: fx.Node) -> Any:
    if "body" in node.meta:
        return sum(map(multiply_adds, node.meta["body"].nodes))
    if not hasattr(node.target, "_schema"):
        return 0
    name, given = name_of(node.target), fx.node.map_arg(arguments_of(node), example)
    first: Any = next(iter(given.values()), None)
    if name in ("linear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm"):
        return values_in(node) * shape_of(given.get("mat1", given.get("batch1", first)))[-1]
    if name.startswith("conv") and "weight" in given:
        is_transposed = "transpose" in name or given.get("transposed")
        return (_size(first) if is_transposed else values_in(node)) * math.prod(shape_of(given["weight"])[1:])
    if name == "scaled_dot_product_attention":
        return (_size(first) + values_in(node)) * shape_of(given["key"])[-2]
    if name == "bilinear":
        return values_in(node) * math.prod(shape_of(given["weight"])[1:])
    if name.endswith("_cell"):
        return math.prod(shape_of(first)[:-1]) * (_size(given["w_ih"]) + _size(given["w_hh"]))
    if name == "einsum":
        return _in_einsum(first, given["tensors"])
    if name in ("transformer_encoder_layer_fwd", "native_multi_head_attention"):
        weights = sum(_size(x) for key, x in given.items() if "weight" in key and x.ndim == 2)
        return math.prod(shape_of(first)[:-1]) * weights
    return 0


def _in_einsum(equation: str, tensors: list[Any]) -> Any:
    sizes: dict[Any, Any] = {}
    for term, x in zip(equation.replace(" ", "").partition("->")[0].split(","), tensors, strict=True):
        before, _, after = term.partition("...")
        names = [*before, *range(len(before + after) - x.ndim, 0), *after]
        sizes |= {name: size for name, size in zip(names, shape_of(x), strict=True) if size != 1}
    return math.prod(sizes.values()) if len(tensors) > 1 else 0


def _gain_of(node: fx.Node) -> Any:
    name, given = name_of(node.target), fx.node.map_arg(arguments_of(node), example)
    for_each_value = next((gain for part, gain in _SLOW_OPERATIONS.items() if part in name), _VALUE)
    total = _OPERATION + for_each_value * values_in(node)
    if name == "linear":
        total += _DENSE_WEIGHT * _size(given["weight"])
    suits_winograd = name in ("conv2d", "conv3d") and given["weight"].shape[-1] in (3, 5) and max(given["stride"]) == 1
    return total + (_WINOGRAD_MULTIPLY_ADD if suits_winograd else _MULTIPLY_ADD) * multiply_adds(node)


def _balance(gains: Any, losses: Any, is_training: bool) -> Any:
    return _GAINS_IN_TRAINING * gains - _COSTS_IN_TRAINING * losses if is_training else gains - losses


def region_gain(nodes: Sequence[fx.Node], operands: int, moved_values: Any, moved_weights: Any) -> sympy.Expr:
    """The time saved by running the nodes in jitnet, which may be symbolic. It is negative for a loss."""
    gains = sympy.Add(*(_gain_of(node) for node in nodes if base_of(node) is None))
    losses = _REGION + _OPERAND * operands + _MOVED_VALUE * moved_values + _MOVED_WEIGHT * moved_weights
    return _balance(gains, losses, any(node.meta["requires_grad"] for node in nodes))


def recurrent_gain(x: Tensor, weights: Sequence[Tensor], steps: int, runs: int, is_lstm: bool) -> float:
    """The same for a recurrent module with this many layers and directions in all."""
    size, rows = sum(each.numel() for each in weights), x.numel() // x.shape[-1]
    gates = rows * runs * len(weights[0])
    is_training = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights))
    if is_lstm and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # PyTorch has a fused kernel for this, whose forward pass is as fast as jitnet's.
        gains = _FUSED_MULTIPLY_ADD * rows * size + _FUSED_GATE * gates if is_training else 0
    else:
        gains = _MULTIPLY_ADD * rows * size + _GATE * gates + _STEP * steps * runs
    return _balance(gains, runs * 3 * _REGION + _RECURRENT_WEIGHT * size, is_training)
