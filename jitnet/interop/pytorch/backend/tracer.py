"""Finds the ATen operations behind one call of PyTorch's Python interface."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx

from jitnet.interop.pytorch.backend.nodes import example, tensors_in

NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool | int | float


class Traced(NamedTuple):
    graph: fx.Graph
    operands: list[fx.Node]  # one for each of its placeholders


class CallTracer:
    """It remembers its traces, since the layers of a model make the same calls on the same shapes."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, fx.Graph | None] = {}

    def trace(self, target: Callable[..., Any] | str, args: Any, kwargs: Any, name: Hashable = None) -> Traced | None:
        """None if there is more to the call than ATen operations on plain tensors.

        Args:
            target: A function, or the name of a method of the first argument.
            name: Identifies the function, if it is made anew each time.
        """
        places: dict[fx.Node, int] = {}
        template = fx.node.map_arg((args, kwargs), lambda node: _Place(places.setdefault(node, len(places))))
        examples = list(map(example, places))
        if not all(isinstance(x, NUMBERS) or _is_plain(x) for x in examples):
            return None
        forms = [(x.dtype, x.device, x.shape, x.stride()) if isinstance(x, Tensor) else (type(x), x) for x in examples]
        key = name or target, repr((template, forms))
        if key not in self._graphs:
            self._graphs[key] = _trace(target, template, examples)
        graph = self._graphs[key]
        return None if graph is None else Traced(graph, list(places))


class _Place(int):
    def __repr__(self) -> str:
        return f"operand {int(self)}"


def _trace(target: Any, template: Any, examples: list[Any]) -> fx.Graph | None:
    def call(*values: Any) -> Any:
        args, kwargs = fx.node.map_aggregate(template, lambda x: values[x] if isinstance(x, _Place) else x)
        return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    try:
        with torch.no_grad():
            # New tensors share no memory, as those of another call with these shapes may not.
            fresh = [x.new_empty_strided(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in examples]
            graph = make_fx(call, tracing_mode="real", pre_dispatch=True)(*fresh).graph
    except Exception:  # whatever PyTorch raises for what it cannot trace
        return None
    return graph if all(map(_is_readable, graph.nodes)) else None


def _is_plain(x: Any) -> bool:
    return isinstance(x, FakeTensor) and x.layout == torch.strided and not x.is_nested


def _is_readable(node: fx.Node) -> bool:
    value = example(node)
    if node.op != "call_function":
        return node.op != "get_attr"
    if isinstance(value, torch.SymInt):
        return value.node.has_hint()
    is_aten = getattr(node.target, "namespace", None) == "aten" and torch.Tag.inplace_view not in node.target.tags
    return (is_aten or node.target.__name__ == "getitem") and all(map(_is_plain, tensors_in(value)))
