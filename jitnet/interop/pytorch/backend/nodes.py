"""What the back end asks of the nodes of an ATen graph: their tensors, their sizes and their memory."""

from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.sizes import expression
from jitnet.interop.pytorch.translation import is_in_place, source_line

SymbolValues = Mapping[sympy.Symbol, int]
WITH_INDICES = ("topk", "sort")  # which give values and their indices


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]


def example(node: fx.Node) -> Any:
    """A fake tensor with the result's shape, strides and type; or a symbolic number, or a tuple of such."""
    return node.meta.get("val")


def shape_of(x: Tensor) -> tuple[sympy.Expr, ...]:
    return tuple(map(expression, x.shape))


def layout_of(x: Tensor) -> Any:
    """Equal for two tensors of one type whose values lie alike in memory."""
    axes = zip(shape_of(x), map(expression, x.stride()), strict=True)
    return x.dtype, [(size, stride if size != 1 else None) for size, stride in axes]


def size_symbols(graph: fx.Graph) -> dict[sympy.Symbol, fx.Node]:
    """TorchDynamo makes each size that varies an input of the graph."""
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    return {expression(example(node)): node for node in sizes if expression(example(node)).is_Symbol}


def evaluated(size: Any, values: SymbolValues) -> int:
    return (
        size if isinstance(size, int) else int(size.xreplace({s: sympy.Integer(values[s]) for s in size.free_symbols}))
    )


def storages(node: fx.Node) -> set[Hashable]:
    """Of the node's results. Views have the same as their base."""
    if "storages" not in node.meta:
        dense = (x for x in tensors_in(example(node)) if x.layout == torch.strided)
        node.meta["storages"] = {x.untyped_storage()._cdata for x in dense}
    return node.meta["storages"]


def is_opaque(node: fx.Node) -> bool:
    """Whether it may do anything at all, as a custom autograd function or a change of the grad mode does."""
    return node.meta.get("is_opaque", False)


def base_of(node: fx.Node) -> fx.Node | None:
    """The operand that the node is a view of, if it is a view."""
    if is_opaque(node) or is_in_place(node) or not node.all_input_nodes:
        return None
    first = node.all_input_nodes[0]
    if name_of(first.target) in WITH_INDICES:  # whose two results are new tensors
        return None
    return first if storages(node) and storages(node) <= storages(first) else None


def describe(node: fx.Node) -> str:
    return node.meta.get("name", name_of(node.target)) + source_line(node)
