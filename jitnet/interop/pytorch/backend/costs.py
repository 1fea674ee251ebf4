"""Whether jitnet would be faster than PyTorch, judged from operations and sizes alone.

The times are in nanoseconds for a forward pass on two cores. A backward pass multiplies gains and costs about alike.
"""

import math
from collections.abc import Iterable
from typing import Any

import sympy
from torch import fx

from jitnet.interop.pytorch.backend.nodes import base_of, example, shape_of, tensors_in
from jitnet.interop.pytorch.reading import arguments_of, name_of

CALL = 90_000  # through TorchDynamo and into a plan
_OPERAND = 3_000
_COPIED_VALUE = 1.0  # of an input or output that must be rearranged
REARRANGED_WEIGHT = 4.0  # of a convolution or a recurrent layer, which jitnet reads in another order
OPERATION = 4_000  # PyTorch's overhead, which a plan does not have
_PASS_OVER_VALUE = 0.15  # which stays in cache in a plan
# What jitnet gains on each multiply-add. PyTorch's plain products are close to the peak already.
PRODUCT, _CONVOLUTION = 0.005, 0.012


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
    first = next(iter(given.values()), None)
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


def gain(nodes: Iterable[fx.Node], operands: int, copied: Iterable[fx.Node], rearranged: Iterable[fx.Node]) -> Any:
    """The time saved by running the nodes as one region, which may be symbolic. It is negative for a loss."""
    terms = [-CALL, -_OPERAND * operands]
    terms += [-_COPIED_VALUE * values_in(node) for node in copied]
    terms += [-REARRANGED_WEIGHT * values_in(node) for node in rearranged]
    for node in nodes:
        if base_of(node) is None:
            rate = _CONVOLUTION if name_of(node.target).startswith("conv") else PRODUCT
            terms += [OPERATION, _PASS_OVER_VALUE * values_in(node), rate * multiply_adds(node)]
    return sympy.Add(*terms)


def recurrent_gain(runs: int, steps: int, multiply_adds: int, weights: int) -> float:
    """The same for a recurrent module with this many layers and directions in all. A step is several operations."""
    return runs * (steps * 4 * OPERATION - 2 * CALL) + PRODUCT * multiply_adds - REARRANGED_WEIGHT * weights
