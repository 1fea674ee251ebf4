"""A module's forward pass as a graph of PyTorch's operations, by `torch.export`."""

import contextlib
import copy
import inspect
import io
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.transformers import make_exportable

_RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
# The argument that turns each on in training
SWITCHES = {
    **dict.fromkeys(("dropout", "feature_dropout", "recur"), "train"),
    "batch_norm": "training",
    "scaled_dot_product_attention": "dropout_p",
}


@torch.library.custom_op("jitnet::recur", mutates_args=())
def _recur(
    cell: str, x: Tensor, first: list[Tensor], weights: list[Tensor], has_biases: bool, layers: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    """Stands for a recurrent module in the graph. PyTorch's own operation would go through every step, and fix them."""
    raise ConversionError("it only stands in a graph")


@_recur.register_fake
def _(cell: str, x: Tensor, first: list[Tensor], *options: Any) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], first[0].shape[-1] * (1 + options[-2])), *map(torch.empty_like, first)]


class _WholeRecurrences(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        if function in _RECURRENT and isinstance(given[2], list):  # and not a packed sequence
            x, first, *others = given
            return tuple(_recur(_RECURRENT[function], x, [first] if torch.is_tensor(first) else list(first), *others))
        return function(*given, **(named or {}))


class Subject(nn.Module):
    """A copy of the module on the CPU that takes and gives lists of tensors.

    Args:
        arguments: Makes the module's positional and named arguments of those tensors.
    """

    def __init__(self, module: nn.Module, arguments: Callable[[Sequence[Tensor]], tuple[Any, Any]]) -> None:
        super().__init__()
        # Weight norm leaves a computed tensor on its module, which `deepcopy` refuses.
        computed = [x for each in module.modules() for x in vars(each).values() if torch.is_tensor(x) and not x.is_leaf]
        self.module, self.arguments = copy.deepcopy(module, {id(x): x.detach() for x in computed}).cpu(), arguments
        make_exportable(self.module)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        positional, named = self.arguments(tensors)
        with _WholeRecurrences() if torch.compiler.is_exporting() else contextlib.nullcontext():
            return list(filter(torch.is_tensor, pytree.tree_leaves(self.module(*positional, **named))))


@dataclass
class Reading:
    program: Any
    inputs: list[fx.Node]
    held: dict[fx.Node, Tensor]  # parameters, buffers and constants

    def outline(self, *, in_training: bool) -> Any:
        """Equal for two that differ only in that dropout and batch statistics are on in training and off otherwise."""
        numbers: dict[Any, int] = {}
        known: dict[fx.Node, Any] = {}
        for node in self.program.graph.nodes:
            name, given = name_of(node.target), fx.node.map_arg(arguments_of(node), known.__getitem__)
            if name in SWITCHES and (in_training or not given[SWITCHES[name]]):
                if "dropout" in name:
                    known[node] = next(iter(given.values()))
                    continue
                given = {**given, SWITCHES[name]: None}
            if node in self.held and not isinstance(self.held[node], nn.Parameter):
                given = hash(self.held[node].detach().double().numpy().tobytes())
            if not any(each.name.endswith("num_batches_tracked") for each in node.all_input_nodes):
                known[node] = numbers.setdefault(repr((name, given)), len(numbers))
            else:
                known[node] = None
        return list(numbers)


def name_of(target: Any) -> str:
    """Without an overload's name, and without the underscores of an operation in place."""
    if isinstance(target, str):
        return target
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", target)).strip("_")


def arguments_of(node: fx.Node) -> Mapping[Any, Any]:
    """By name, with the defaults."""
    if not hasattr(node.target, "_schema"):
        return dict(enumerate(node.args))
    declared = node.target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | dict(node.kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def _length(thing: Any) -> Any:
    return thing.shape[0] if torch.is_tensor(thing) else len(thing)


@contextlib.contextmanager
def _symbolic_len(subject: Subject) -> Iterator[None]:
    """Python's own `len` would make a number of the batch."""
    forwards = (type(each).forward for each in subject.modules() if not type(each).__module__.startswith("torch."))
    spaces = {id(space): space for each in forwards if (space := getattr(inspect.unwrap(each), "__globals__", None))}
    added = [space for space in spaces.values() if "len" not in space and space is not globals()]
    for space in added:
        space["len"] = _length
    try:
        yield
    finally:
        for space in added:
            del space["len"]


def read(subject: Subject, examples: Sequence[Tensor], free_axes: Sequence[Sequence[int]]) -> Reading:
    """In the module's present mode. `free_axes` are those of each input whose sizes may change, the batch's first."""
    kind, free = type(subject.module).__name__, [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes]
    for name, each in subject.module.named_modules():
        if isinstance(each, nn.modules.batchnorm._BatchNorm) and each.momentum is None and each.track_running_stats:
            raise ConversionError(f"Cannot convert {type(each).__name__} (the module {name!r}) with momentum=None.")
    try:
        with _exporting(subject):
            program = torch.export.export(subject, tuple(examples), dynamic_shapes=(tuple(free),))
    except Exception as error:  # whatever the module's own code raises when it is given symbols
        cause = str(error).strip().partition("\n")[0]
        if "data-dependent" in cause:
            cause = "Python decides by a tensor's values, and a graph cannot. Use torch.where."
        frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
        where = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
        raise ConversionError(f"torch.export cannot follow {kind}.forward{where}: {cause}") from error
    tensors = dict(subject.named_parameters(remove_duplicate=False)) | dict(
        subject.named_buffers(remove_duplicate=False)
    )
    pairs = list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in pairs if spec.target is None]
    for node, axes in zip(inputs, free_axes, strict=True):
        for axis in axes:
            if not is_symbolic(node.meta["val"].shape[axis]):
                what, hint = ("batch size", "") if axis == axes[0] else ("length", " Give it as a number.")
                raise ConversionError(
                    f"{kind}.forward needs a fixed {what}, as a loop over it or a number in a view does.{hint}"
                )
    return Reading(
        program, inputs, {node: (program.constants | tensors)[spec.target] for node, spec in pairs if spec.target}
    )


@contextlib.contextmanager
def _exporting(subject: Subject) -> Iterator[None]:
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),  # where a failure prints the graph so far
        _symbolic_len(subject),
        torch.enable_grad(),
    ):
        yield


def is_users(file: str) -> bool:
    return not file.startswith((*torch.__path__, str(Path(__file__).parents[2]), "<")) and "contextlib" not in file


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(size.node.expr.free_symbols)
