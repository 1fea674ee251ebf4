"""Turns TorchDynamo's graph of Python calls into one of ATen operations, which runs in PyTorch with the same results.

Composite operations such as `linear` and `layer_norm` stay whole. A call that cannot be read so is kept as it is, and
marked as opaque.
"""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

from jitnet.interop.pytorch.backend.nodes import (
    evaluated,
    example,
    layout_of,
    size_symbols,
    storages,
    tensors_in,
)
from jitnet.interop.pytorch.backend.rewrites import rewrite_of
from jitnet.interop.pytorch.backend.tracer import NUMBERS, CallTracer, Traced
from jitnet.interop.pytorch.backend.writes import remove_private_writes
from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.sizes import expression

aten = torch.ops.aten
# These act on autograd's state, which a trace of ATen operations does not show.
_FOR_AUTOGRAD = {"requires_grad", "retain_grad", "register_hook", "get_data_attr", "getattr", "grad", "backward"}


def to_aten(module: fx.GraphModule) -> fx.Graph:
    """Each node has a fake result in `meta["val"]`, and says in `meta["requires_grad"]` if autograd follows it."""
    expansion = _Expansion(module)
    examples = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
    with next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), contextlib.nullcontext()):
        for node in module.graph.nodes:
            expansion.add(node)
        remove_private_writes(expansion.graph)
    for node in expansion.graph.nodes:  # TorchDynamo tells only for the result of a whole call
        follows = torch.is_grad_enabled() and any(x.meta["requires_grad"] for x in node.all_input_nodes)
        node.meta.setdefault("requires_grad", follows and name_of(node.target) != "detach")
    return expansion.graph


class _Expansion:
    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = fx.Graph()
        self._module, self._tracer = module, CallTracer()
        self._new: dict[fx.Node, Any] = {}  # a node, a constant, or a tuple of such
        self._sizes: dict[Any, fx.Node] = {}

    def add(self, node: fx.Node) -> None:
        self._source, value = node, node.meta.get("example_value")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._new.__getitem__)
        name, operands = name_of(node.target), [x.meta.get("example_value") for x in node.all_input_nodes]
        if node.op in ("placeholder", "get_attr"):
            result = self._copy(node, args, kwargs, value)
        elif node.op == "output":
            result = self._opaque(node, args, kwargs)
        elif node.target is operator.getitem and isinstance(args[0], tuple | list) and isinstance(args[1], int):
            result = args[0][args[1]]
        elif isinstance(value, torch.Size):
            result = tuple(map(self._size, value))
        elif isinstance(value, torch.SymInt) and self._can_compute(value):
            result = self._size(value)
        elif isinstance(value, NUMBERS) or (
            operands and all(isinstance(x, NUMBERS) for x in operands) and value is None
        ):
            result = self._copy(node, args, kwargs, value)
        elif name in _FOR_AUTOGRAD or "requires_grad" in kwargs or not tensors_in([value, operands]):
            result = self._opaque(node, args, kwargs)
        elif _is_plain_call(node) and (traced := self._tracer.trace(node.target, args, kwargs)):
            result = self._inline(traced)
        else:
            result = self._opaque(node, args, kwargs)
        self._new[node] = result
        if node.op != "output":
            requires_grad = any(x.requires_grad for x in tensors_in(value))
            fx.node.map_arg(result, lambda each: each.meta.update(requires_grad=requires_grad))

    def _copy(self, node: fx.Node, args: Any, kwargs: Any, value: Any) -> fx.Node:
        new = self.graph.create_node(node.op, node.target, args, kwargs)
        new.meta = {"val": value, "stack_trace": self._source.meta.get("stack_trace")}
        return new

    def _opaque(self, node: fx.Node, args: Any, kwargs: Any) -> fx.Node:
        new = self._copy(node, args, kwargs, node.meta.get("example_value"))
        new.meta["is_opaque"] = True
        if node.target is torch.ops.higher_order.autograd_function_apply:
            new.meta |= {"name": "a custom autograd function", "body": to_aten(getattr(self._module, args[0].target))}
        return new

    def _can_compute(self, size: torch.SymInt) -> bool:
        return expression(size).free_symbols <= size_symbols(self.graph).keys()

    def _size(self, size: Any) -> Any:
        """Sizes follow from the graph's inputs alone, so that asking for one does not need the tensor."""
        formula, symbols = expression(size), size_symbols(self.graph)
        if formula.is_Integer:
            return int(formula)
        if formula in symbols:
            return symbols[formula]
        if formula not in self._sizes:
            used = list(formula.free_symbols)

            @functools.lru_cache(1024)
            def cached(*values: int) -> int:
                return evaluated(formula, dict(zip(used, values, strict=True)))

            def size_from_symbols(*values: int) -> int:
                return cached(*values)

            self._sizes[formula] = self.graph.call_function(size_from_symbols, tuple(symbols[each] for each in used))
            self._sizes[formula].meta["val"] = size
        return self._sizes[formula]

    def _inline(self, traced: Traced) -> Any:
        new: dict[fx.Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), traced.operands, strict=True))
        # One trace serves many calls, so each of its storages gets a new identity in this one.
        identities = {storage: storages(operand) for node, operand in new.items() for storage in storages(node)}
        for node in traced.graph.nodes:
            if node.op != "call_function":
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), new.__getitem__)
            if isinstance(example(node), torch.SymInt):
                new[node] = self._size(example(node))
            elif rewritten := self._rewritten(node, args, kwargs):
                new[node] = self._inline(rewritten)
                identities |= dict.fromkeys(storages(node), storages(new[node]))
            else:
                new[node] = self._copy(node, self._without_values(node, args), kwargs, example(node))
                own = (identities.setdefault(storage, {object()}) for storage in storages(node))
                new[node].meta["storages"] = set().union(*own)
        return fx.node.map_arg(traced.graph.output_node().args[0], new.__getitem__)

    def _rewritten(self, node: fx.Node, args: Any, kwargs: Any) -> Traced | None:
        """The trace of the operation's rewrite, if one applies and gives a result in the same layout."""
        function = rewrite_of(node)
        traced = self._tracer.trace(function, args, kwargs, name=("rewrite", node.target)) if function else None
        is_alike = traced and layout_of(example(traced.graph.output_node().args[0])) == layout_of(example(node))
        return traced if is_alike else None

    def _without_values(self, node: fx.Node, args: Any) -> Any:
        """An operand that gives only its shape and type is replaced, so that noise can be drawn before it is known."""
        name = name_of(node.target)
        place = 0 if name.endswith("_like") or name.startswith("new_") else 1 if name.endswith("_as") else None
        if place is None or len(args) <= place or not isinstance(args[place], fx.Node):
            return args
        like = example(args[place])
        layout = list(map(self._size, like.shape)), list(map(self._size, like.stride()))
        empty = self.graph.call_function(
            aten.empty_strided.default, layout, {"dtype": like.dtype, "device": like.device}
        )
        empty.meta["val"] = like.new_empty_strided(like.shape, like.stride())
        return (*args[:place], empty, *args[place + 1 :])


def _is_plain_call(node: fx.Node) -> bool:
    """A function from elsewhere, which the user has allowed into the graph, may have a backward pass of its own."""
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_pytorchs = package in ("torch", "_operator") and not isinstance(node.target, torch._ops.HigherOrderOperator)
    return node.op == "call_method" or is_pytorchs
