"""What a PyTorch module does in training that its conversion would not. Each is refused by name."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from jitnet.core.errors import ConversionError


def trace(module: nn.Module) -> fx.GraphModule:
    root = copy.copy(module)  # which the tracer adds its constants to
    try:
        return fx.symbolic_trace(nn.Sequential(module) if fx.Tracer().is_leaf_module(module, "") else root)
    except Exception as error:  # whatever the module's own code raises when it is given symbols
        raise ConversionError(f"torch.fx cannot follow {type(module).__name__}.forward: {error}") from error


def trace_both_modes(module: nn.Module) -> fx.GraphModule:
    """The graph in training, which must be that in evaluation but for dropout. The module is left in evaluation."""
    for name, each in module.train().named_modules():
        has_modes = isinstance(each, nn.Dropout | nn.modules.batchnorm._BatchNorm) or getattr(each, "dropout", 0) != 0
        if has_modes and fx.Tracer().is_leaf_module(each, name) and not each.training:
            raise ConversionError(
                f"Cannot convert the module {name!r}, which stays in eval mode while the rest trains. Convert with all "
                "in one mode, and then use net.freeze."
            )
    in_training, in_evaluation = trace(module), trace(module.eval())
    for one, other in itertools.zip_longest(in_training.graph.nodes, in_evaluation.graph.nodes):
        if not (one and other and _operation(one) == _operation(other)):
            raise ConversionError(
                f"Cannot convert {type(module).__name__}: from {(one or other).name!r} on, its forward depends on "
                "self.training, and a jitnet graph is the same in both modes but for dropout and batch norm."
            )
    return in_training


def _operation(node: fx.Node) -> str:
    named = dict(node.kwargs)
    if node.target is nn.functional.dropout:
        named.pop("training", None)
    return repr((node.op, node.target, node.args, named))


def require_same_training(module: nn.Module, weights: Mapping[str, Any], outputs: list[Any]) -> None:
    """`weights` has the module's tensor for each of the network's keys, and `outputs` are the module's."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    used = {key: tensor for key, tensor in weights.items() if tensor in names}
    owners: dict[int, str] = {}
    for key, parameter in used.items():
        if (first := owners.setdefault(parameter.data_ptr(), key)) != key:
            raise ConversionError(f"Cannot convert tied weights: {first} and {key} would become two, and drift apart.")
        if not parameter.requires_grad:
            raise ConversionError(
                f"Cannot convert {names[parameter]}, which is frozen (requires_grad=False) and would be trained. Call "
                "module.requires_grad_() first, and net.freeze afterwards."
            )
    total: Any = sum(each.sum() for each in outputs)
    if torch.is_tensor(total) and total.requires_grad:
        total.backward()
    for parameter in used.values():
        if parameter.grad is None:
            raise ConversionError(
                f"Cannot convert {names[parameter]}, which gets no gradient, as under torch.no_grad(), and would be "
                "trained."
            )
