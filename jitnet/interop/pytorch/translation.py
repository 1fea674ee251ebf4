"""Goes through a graph of PyTorch's operations, and builds jitnet's."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from jitnet import ops
from jitnet.core.errors import ConversionError, JitnetError
from jitnet.interop.pytorch.reading import Reading, arguments_of, is_symbolic, is_users, name_of
from jitnet.interop.pytorch.sizes import Size, Sizes
from jitnet.interop.pytorch.values import Value, whole
from jitnet.interop.pytorch.weights import Weights
from jitnet.ir.nodes import Node
from jitnet.ir.sizes import Dims
from jitnet.layers.base import create_layer
from jitnet.ops.calls import as_node

# A handler takes the translation, the operation's first argument, and any others by their names in PyTorch's schema.
# If it returns NotImplemented, or there is none, PyTorch's own decomposition into simpler operations is translated.
HANDLERS: dict[str, Callable[..., Any]] = {}
# For a view: what its source becomes, given the same arguments, once the view is `part`
WRITERS: dict[str, Callable[..., Any]] = {}
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)  # whose results wrap around
_MAY_OVERFLOW = ("to", "to_copy", "type_as", "copy", "add", "sub", "rsub", "mul", "neg", "pow", "square", "sum")
_INEXACT = 'integers above 2²⁴ would lose their last digits in float32. Pass dtype="float64", or do this step outside'
_decompositions = functools.cache(core_aten_decompositions)


def handles(names: str, table: dict[str, Any] = HANDLERS) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass(frozen=True)
class Failed:
    """In place of a result. It matters only if an output depends on it."""

    problems: tuple[str, ...]


class Translation:
    """With `is_quiet`, noise is replaced by fixed numbers, as `checking.Quiet` does for PyTorch."""

    handlers = HANDLERS
    tracing_mode = "symbolic"  # of PyTorch's decompositions

    def __init__(self, weights: Weights, is_quiet: bool, *, is_double: bool = False) -> None:
        self.weights, self.is_quiet, self._is_double = weights, is_quiet, is_double
        self.in_training = True  # whether the graph at hand runs in training
        self.zeros: set[Node] = set()
        self.node: fx.Node  # the one at hand
        self._inputs: Sequence[fx.Node] = ()
        self._layers_made = 0
        self._changes: list[Failed] = []  # to the module, which matter whether or not an output shows them

    def run(self, reading: Reading, inputs: Sequence[Value]) -> list[Value]:
        self.sizes, self._inputs = Sizes(reading.inputs, inputs), reading.inputs
        given = reading.held | dict(zip(reading.inputs, inputs, strict=True))
        results = self._run(
            reading.program.graph_module, [given[x] for x in reading.program.graph.find_nodes(op="placeholder")]
        )
        if problems := problems_in((results, self._changes)):
            listed = f" {problems[0]}" if len(problems) == 1 else "\n- ".join([" these:", *problems])
            raise ConversionError(f"Cannot convert{listed}")
        return list(map(self.value, results))

    # For handlers

    @property
    def result(self) -> Any:
        """A stand-in with its shape and type."""
        return self.example_of(self.node)

    @property
    def dims(self) -> Dims:
        return self.sizes.dims(self.result.shape)

    def example(self, name: str | None = None) -> Any:
        """The same for an argument, by default the first."""
        given = arguments_of(self.node)[name] if name else self.node.args[0]
        return fx.node.map_arg(given, self.example_of)

    def example_of(self, node: fx.Node) -> Any:
        return node.meta.get("val")

    def value(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        if isinstance(given, Size):
            return given.value()
        if torch.is_tensor(given):
            return self.weights.value(given)
        if not isinstance(given, int | float):
            raise ConversionError("jitnet has no way to use its operand as a tensor")
        return whole(as_node(given))

    def layer(self, kind: str, /, **options: Any) -> Any:
        """One without parameters."""
        self._layers_made += 1
        return create_layer(kind, **options, name=f"{self.node.name}:{self._layers_made}")

    def require_exact_integers(self) -> None:
        """For an operation that needs an integer's last digits, which float32 has only up to 2²⁴."""
        pending, seen = list(self.node.all_input_nodes), set()
        while pending and not self._is_double:
            node = pending.pop()
            if node not in seen and _is_wide_integer(self.example_of(node)):
                if node in self._inputs:
                    raise ConversionError(_INEXACT)
                seen.add(node)
                pending += node.all_input_nodes

    # The walk

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any], where: fx.Node | None = None) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._attempt(
                    node, where or node, functools.partial(self._evaluate, node, values, where or node)
                )
                if is_in_place(node):
                    self._write_back(node, values, where or node)
        return fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _attempt(self, node: fx.Node, where: fx.Node, step: Callable[[], Any]) -> Any:
        self.node = node
        try:
            return step()
        except JitnetError as error:
            cause = re.sub(r" at \w+\.py:\d+| It is called at.*", "", str(error)).rstrip(".")
            return Failed((self._problem(where, cause),))

    def _problem(self, where: fx.Node, cause: str) -> str:
        return f"{_describe(where)}: {cause}."

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any], where: fx.Node) -> Any:
        name, (positional, named) = name_of(node.target), fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if "assert" in name or "sym_constrain" in name:
            return None
        if name == "getitem" and not isinstance(positional[0], Failed):
            return positional[0][positional[1]]
        if isinstance(self.result, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return self.sizes.number(node, positional, self)
        if name.startswith("wrap_with"):
            return self._region(name, node, positional)
        if is_in_place(node) and (held := self._held(node, values)):
            return positional[0] if held.endswith("num_batches_tracked") else self._refuse_change(held, where)
        if problems := problems_in((positional, named)):
            is_known = name in self.handlers or name == "getitem" or _is_composite(node.target)
            return Failed((*problems, *([] if is_known else [self._problem(where, "jitnet has no such operation")])))
        leaves = pytree.tree_leaves((positional, named))
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not is_random and not any(isinstance(each, Value | Size | nn.Parameter) for each in leaves):
            return node.target(*positional, **named)
        if "out" in named:
            raise ConversionError("it writes to another tensor with out=")
        is_arithmetic = _is_wide_integer(self.result) and torch.Tag.pointwise in node.target.tags
        if is_arithmetic and not self._is_double and any(isinstance(x, int) and abs(x) > 2**24 for x in leaves):
            raise ConversionError(_INEXACT)
        result = self._call(self.handlers[name], node, values) if name in self.handlers else NotImplemented
        if result is NotImplemented:
            result, self.node = self._decomposed(node, leaves, where), node
        if isinstance(result, Value):
            if self.result.dtype in _NARROW_INTEGERS and name in _MAY_OVERFLOW:
                low, span = torch.iinfo(self.result.dtype).min, 256**self.result.dtype.itemsize
                result = result.on((result.node - low) % span + low)
            self.sizes.note(self.result, result)
        return result

    def _refuse_change(self, held: str, where: fx.Node) -> Failed:
        self._changes.append(Failed((self._problem(where, f"it changes {held} in place, as only batch norm may"),)))
        return self._changes[-1]

    def _held(self, node: fx.Node, values: dict[fx.Node, Any]) -> str | None:
        """The name of the module's tensor whose memory the node's result shares."""
        sources = (values[x] for x in node.graph.find_nodes(op="placeholder") if _storage(x) == _storage(node))
        return next((self.weights.names.get(each) for each in sources if torch.is_tensor(each)), None)

    def _call(self, function: Callable[..., Any], node: fx.Node, values: dict[fx.Node, Any], **more: Any) -> Any:
        (_, first), *others = fx.node.map_arg(arguments_of(node), values.__getitem__).items()
        wanted = inspect.signature(function).parameters
        return function(self, first, **{name: each for name, each in others if name in wanted}, **more)

    def _region(self, name: str, node: fx.Node, given: Sequence[Any]) -> Any:
        """Of `torch.no_grad` or `torch.autocast`."""
        at = next(place for place, each in enumerate(given) if isinstance(each, fx.GraphModule))
        results = self._run(given[at], given[at + 1 :])
        if "grad" not in name or given[0]:
            return results
        return [x.on(ops.stop_gradient(x.node)) if isinstance(x, Value) else x for x in results]

    def _decomposed(self, node: fx.Node, leaves: Sequence[Any], where: fx.Node) -> Any:
        examples, structure = pytree.tree_flatten(fx.node.map_arg((node.args, node.kwargs), self.example_of))
        places = [place for place, each in enumerate(examples) if torch.is_tensor(each) or is_symbolic(each)]
        target = out_of_place(node.target)

        def call(*given: Any) -> Any:
            filled = dict(enumerate(examples)) | dict(zip(places, given, strict=True))
            positional, named = pytree.tree_unflatten(filled.values(), structure)
            return target(*positional, **named)

        if not _is_composite(target):
            raise ConversionError(
                "jitnet has no such operation" + (" with these arguments" if name_of(target) in HANDLERS else "")
            )
        table = {target: _decompositions()[target]} if target in _decompositions() else {}
        try:
            with torch.no_grad():
                simpler = make_fx(call, table, self.tracing_mode)(*(examples[place] for place in places))
        except Exception as error:  # whatever the decomposition raises on symbols
            raise ConversionError("jitnet has no such operation") from error
        if any(each.target is target for each in simpler.graph.nodes):
            raise ConversionError("jitnet has no such operation with these arguments")
        return self._run(simpler, [leaves[place] for place in places], where)

    def _write_back(self, node: fx.Node, values: dict[fx.Node, Any], where: fx.Node) -> None:
        """After a change in place, bring up to date the tensors that share the memory and are still to be used."""
        view, result = node.args[0], values[node]
        shared = [each for each in values if each is not node and _storage(each) == _storage(node)]
        if torch.is_tensor(result) or all(user in values for each in shared for user in each.users):
            return
        path = {view: result}
        while (source := next(iter(view.all_input_nodes), None)) in shared:
            if not isinstance(result, Failed):
                result = self._attempt(view, where, functools.partial(self._written, view, values, result))
            path[view := source] = result
        values |= path
        for each in shared:
            if each not in path and each.op == "call_function":
                again = functools.partial(self._evaluate, each, values, where)
                values[each] = values[each.args[0]] if is_in_place(each) else self._attempt(each, where, again)

    def _written(self, view: fx.Node, values: dict[fx.Node, Any], part: Any) -> Any:
        if is_in_place(view):
            return part
        if view.target is operator.getitem:
            return [part if place == view.args[1] else each for place, each in enumerate(values[view.args[0]])]
        if name_of(view.target) not in WRITERS:
            raise ConversionError(f"it writes through {name_of(view.target)}")
        return self._call(WRITERS[name_of(view.target)], view, values, part=part)


def problems_in(given: Any) -> list[str]:
    failures = (each for each in pytree.tree_leaves(given) if isinstance(each, Failed))
    return list(dict.fromkeys(problem for each in failures for problem in each.problems))


def _is_wide_integer(example: Any) -> bool:
    return torch.is_tensor(example) and example.dtype in (torch.int32, torch.int64)


def is_in_place(node: fx.Node) -> bool:
    declared = getattr(getattr(node.target, "_schema", None), "arguments", None)
    return bool(declared and declared[0].alias_info and declared[0].alias_info.is_write)


def out_of_place(target: Any) -> Any:
    twin = (
        getattr(torch.ops.aten, name_of(target), None)
        if str(getattr(target, "overloadpacket", "")).endswith("_")
        else None
    )
    return getattr(twin, getattr(target, "_overloadname", ""), target)


def _is_composite(target: Any) -> bool:
    target = out_of_place(target)
    return isinstance(target, torch._ops.OpOverload) and (target in _decompositions() or target._can_decompose())


def _storage(node: fx.Node) -> Any:
    first: Any = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return first.untyped_storage()._cdata if torch.is_tensor(first) else node


def _describe(node: fx.Node) -> str:
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    inside = f" in {kind.rpartition('.')[2]} (the module {path.partition('.')[2]!r})" if "." in path else ""
    return name_of(node.target) + inside + source_line(node)


def source_line(node: fx.Node) -> str:
    """As in " at model.py:12", for the innermost frame of the user's own code. Empty if there is none."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return next((f" at {Path(file).name}:{line}" for file, line in reversed(frames) if is_users(file)), "")
