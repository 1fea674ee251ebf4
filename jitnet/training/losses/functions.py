"""A loss that is a plain function of graph nodes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError
from jitnet.core.ranks import ALONE, Ranks
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.operators import FUNCTIONS, Operators
from jitnet.ir.sizes import axes_of, follows_batch, is_per_sample
from jitnet.networks.network import one_or_list
from jitnet.ops.calls import OpCall, as_node
from jitnet.training.losses.base import LOSSES, Loss
from jitnet.training.losses.built_in import MAE


class FunctionLoss(Loss):
    """Its function extends the network's graph (see `LossGraph`), so the output that a `Head` gets is the terms."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        self._needs_targets, self._takes_targets = not self._accepts(1), self._accepts(2)
        if self._needs_targets and not self._takes_targets:
            raise ArgumentTypeError(f"The loss function {self!r} must take (outputs, targets), or only (outputs).")

    def _accepts(self, count: int) -> bool:
        try:
            inspect.signature(getattr(self._function, "forward", self._function)).bind(*[None] * count)
        except TypeError:
            return False
        return True

    def _terms_of_outputs(self, outputs: Sequence[Node], targets: Sequence[Node], *, is_padded: bool) -> Node:
        """What the loss is the mean of: values for each sample, as far as it can be split so, or else one for all."""
        result = self._function(*(one_or_list(list(each)) for each in (outputs, targets) if each))
        if not isinstance(result, Operators):
            raise ArgumentTypeError(
                f"The loss function {self!r} must return a node, made from its arguments with jn.ops, got {result!r}."
            )
        result = as_node(result)
        if _is_mean_of_samples(result):
            return result.inputs[0]
        if is_per_sample(result.dims):
            return result
        shares = None if is_padded else _shares(result)
        return (ops.mean(result) if result.dims else result) if shares is None else shares

    def _sample_targets(self, name: str, y: Any, shape: Shape, steps: np.ndarray | None) -> np.ndarray | None:
        """For a subclass that knows its targets: their array, checked against an output of this shape and length."""
        return None

    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        """For an `OnlineLearner`, which makes room for its targets before it has seen one."""
        return MAE()._check_targets(name, y, shape, dtype, ranks)

    def _check_one(self, name: str, y: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return MAE()._check_one(name, y, shape, dtype)

    def _terms_for_training(self) -> None:
        return None

    def __repr__(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)


def _is_mean_of_samples(node: Node) -> bool:
    if not (isinstance(node.op, OpCall) and node.op.function == "mean" and is_per_sample(node.inputs[0].dims)):
        return False
    rank = len(node.inputs[0].dims)
    return len(axes_of(node.op.options.get("axis"), rank)) == rank


def _is_shared(node: Node) -> bool:
    return not node.dims and not any(follows_batch(size) for each in in_order([node]) for size in each.dims)


def _shares(node: Node) -> Node | None:
    """Values of (batch,) whose mean is the node, if that is a sum of means. Samples then stay apart."""
    if _is_mean_of_samples(node):
        return ops.mean(node.inputs[0], tuple(range(1, len(node.inputs[0].dims))))
    function = node.op.function if isinstance(node.op, OpCall) else None
    shared = list(map(_is_shared, node.inputs))
    is_scaled = (function == "multiply" and any(shared)) or (function == "divide" and shared[1])
    if all(shared) or not (is_scaled or function in ("add", "subtract", "negative")):
        return None
    parts = [x if is_shared else _shares(x) for x, is_shared in zip(node.inputs, shared, strict=True)]
    return None if any(part is None for part in parts) else FUNCTIONS[str(function)](*parts)


def as_loss(given: Any) -> Loss:
    is_function = callable(given) and not isinstance(given, Loss | type)
    return FunctionLoss(given) if is_function else LOSSES.resolve(given, Loss)
