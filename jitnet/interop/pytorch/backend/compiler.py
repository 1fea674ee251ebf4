"""The back end's entry: it turns one of TorchDynamo's graphs into a function."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from jitnet.interop.pytorch.backend import costs
from jitnet.interop.pytorch.backend.aten import to_aten
from jitnet.interop.pytorch.backend.nodes import describe, evaluated, size_symbols, tensors_in
from jitnet.interop.pytorch.backend.region import Region
from jitnet.interop.pytorch.backend.report import CURRENT, PYTORCH, SAVED_TENSOR_HOOKS, TOO_SMALL, ReportRow, Run, Usage
from jitnet.interop.pytorch.backend.runner import has_saved_tensor_hooks
from jitnet.interop.pytorch.backend.splitting import split

# `torch.compile` does not tell a back end its module, so what ran is kept with the graph's first parameter.
USAGE_BY_PARAMETER: Any = WeakIdKeyDictionary()


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return _compile(module, is_checkpointed=False)


def _compile(module: fx.GraphModule, *, is_checkpointed: bool) -> Callable[..., Any]:
    _replace_checkpoints(module)
    try:
        with torch._guards.tracing(None):  # whose fake mode is not that of the graph's examples
            return _CompiledGraph(module, is_checkpointed).run
    except Exception as error:  # no failure to accelerate may stop a script that PyTorch can run
        part = ReportRow(PYTORCH, "a whole graph", f"jitnet failed to read it: {error!r}")

    def in_pytorch(*args: Any) -> Any:
        if CURRENT.runs is not None:
            CURRENT.runs.append((part, 0))
        return module.forward(*args)

    return in_pytorch


def _replace_checkpoints(module: fx.GraphModule) -> None:
    """TorchDynamo's own operation would draw other dropout masks for the backward pass."""
    target = torch.ops.higher_order.tag_activation_checkpoint
    for node in module.graph.find_nodes(op="call_function", target=target):
        body = _compile(getattr(module, node.args[0].target), is_checkpointed=True)
        node.target, node.args, node.kwargs = _checkpointed(body), node.args[1:], {}
        module.recompile()


def _checkpointed(body: Callable[..., Any]) -> Callable[..., Any]:
    def checkpointed(*args: Any) -> Any:
        return checkpoint(body, *args, use_reentrant=False)

    return checkpointed


def _reason_to_leave(module: fx.GraphModule) -> str | None:
    """Why none of the graph can run in jitnet, if that is so."""
    targets = " ".join(f"{getattr(node.target, '__module__', '')}.{node.target}" for node in module.graph.nodes)
    if torch.is_autocast_enabled("cpu") or "autocast" in targets:
        return "autocast is on"
    if "functorch" in targets or "dual_level" in targets:
        return "it is under a transform of torch.func"
    examples = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
    return next((f"it has tensors on {x.device}" for x in examples if x.device.type != "cpu"), None)


class _CompiledGraph:
    def __init__(self, module: fx.GraphModule, is_checkpointed: bool) -> None:
        self._original, self._is_checkpointed = module.forward, is_checkpointed
        placeholders = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value") for node in placeholders]
        self._first_parameter = next((i for i, x in enumerate(examples) if isinstance(x, nn.Parameter)), None)
        reason = _reason_to_leave(module)
        graph = to_aten(module)
        symbols = size_symbols(graph)
        places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._symbols, self._symbol_places = list(symbols), [places[node] for node in symbols.values()]
        self._regions: list[Region] = []
        if reason:
            left = {node: reason for node in graph.nodes if costs.multiply_adds(node) != 0}
        else:
            graph, self._regions, left = split(graph, symbols)
            self._split = fx.GraphModule(module, graph).forward
        self._left: Counter[ReportRow] = Counter()  # the multiply-adds of each, which may be symbolic
        for node, why in left.items():
            self._left[ReportRow(PYTORCH, describe(node), why)] += costs.multiply_adds(node)
        self._for_sizes = functools.lru_cache(1024)(self._choose)

    def _choose(self, is_hooked: bool, *sizes: int) -> tuple[Callable[..., Any], list[Run]]:
        """The graph to run at these sizes, and the parts that no region will report."""
        values: dict[sympy.Symbol, int] = dict(zip(self._symbols, sizes, strict=True))
        runs = [(part, evaluated(multiply_adds, values)) for part, multiply_adds in self._left.items()]
        if not is_hooked and sum(region.gain(values) for region in self._regions) > costs.GRAPH:
            return self._split, runs
        reason = SAVED_TENSOR_HOOKS if is_hooked else TOO_SMALL
        return self._original, runs + [region.run_in_pytorch(values, reason) for region in self._regions]

    def run(self, *args: Any) -> Any:
        # A checkpoint within a graph is safe, since it repeats this same function.
        is_hooked = has_saved_tensor_hooks() and not self._is_checkpointed
        function, runs = self._for_sizes(is_hooked, *[args[place] for place in self._symbol_places])
        if CURRENT.runs is not None:
            CURRENT.runs += runs
            return function(*args)
        runs = CURRENT.runs = list(runs)
        try:
            return function(*args)
        finally:
            CURRENT.runs = None
            if self._first_parameter is not None:
                USAGE_BY_PARAMETER.setdefault(args[self._first_parameter], Usage()).add(runs)
