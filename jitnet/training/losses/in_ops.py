"""Losses that are written in `jn.ops`, and so need no kernels and no derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.core.ranks import ALONE, Ranks
from jitnet.ir.nodes import Node
from jitnet.training.losses.base import LOSSES, Loss
from jitnet.training.losses.built_in import (
    MAE,
    BinaryCrossEntropy,
    CrossEntropy,
    as_probabilities,
    checked_ignore_index,
)


class _OnProbabilities(Loss):
    """Of logits. Several outputs are multiclass unless `multilabel`, and a single one is binary."""

    _classifies = True

    def __init__(self, multilabel: bool, ignore_index: int | None) -> None:
        super().__init__()
        self.multilabel = checks.flag("multilabel", multilabel)
        self.ignore_index = self._ignored = checked_ignore_index(ignore_index)

    def _link_for(self, outputs: int) -> str:
        return "sigmoid" if self.multilabel or outputs == 1 else "softmax"

    def _cross_entropy(self, outputs: int) -> Loss:
        return BinaryCrossEntropy() if self._link_for(outputs) == "sigmoid" else CrossEntropy()

    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        return self._cross_entropy(shape[-1])._check_targets(name, y, shape, dtype, ranks)


@LOSSES.register("focal")
class Focal(_OnProbabilities):
    """Cross-entropy times (1 − p) ** gamma, where p is the probability given to the truth.

    With `alpha`, for binary outputs, positives count alpha and negatives 1 − alpha.
    """

    def __init__(
        self,
        gamma: float = 2.0,
        *,
        alpha: float | None = None,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(multilabel, ignore_index)
        self.gamma = checks.not_negative("gamma", gamma)
        self.alpha = None if alpha is None else checks.number("alpha", alpha, minimum=0, maximum=1)

    def _check_output(self, shape: Shape) -> None:
        if self.alpha is not None and self._link_for(shape[-1]) == "softmax":
            raise ShapeError("Focal's alpha is for binary outputs. For multiclass outputs, use class_weight.")

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        if self._link_for(output.dims[-1]) == "softmax":
            logs = ops.log_softmax(output)
            return -(as_probabilities(target, output) * (-ops.expm1(logs)) ** self.gamma * logs).sum(-1)
        doubt = target * ops.sigmoid(-output) + (1 - target) * ops.sigmoid(output)
        terms = doubt**self.gamma * BinaryCrossEntropy()._terms(output, target, None)
        return terms if self.alpha is None else terms * (self.alpha * target + (1 - self.alpha) * (1 - target))


@LOSSES.register("dice")
class Dice(_OnProbabilities):
    """1 − (2 Σ p t + smooth) / (Σ p + Σ t + smooth), for each sample and class, with sums over the positions."""

    _joins_positions = True

    def __init__(self, smooth: float = 1.0, *, multilabel: bool = False, ignore_index: int | None = None) -> None:
        super().__init__(multilabel, ignore_index)
        self.smooth = checks.positive("smooth", smooth)

    def _check_output(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise ShapeError(f"Dice needs outputs of (positions, ..., classes), got {shape}. Add a Reshape((-1, 1)).")

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        is_multiclass = self._link_for(output.dims[-1]) == "softmax"
        p, t = (
            (ops.softmax(output), as_probabilities(target, output)) if is_multiclass else (ops.sigmoid(output), target)
        )
        positions = tuple(range(1, len(output.dims) - 1))
        parts = [p * t, p + t]
        if weights is not None:  # only their proportions within a sample count here
            shares = weights / ops.maximum(ops.max(weights, positions, True), 1e-30)
            parts = [ops.where(weights, shares * each, 0.0) for each in parts]
        overlap, size = (each.sum(positions, True) for each in parts)
        score = ((2 * overlap + self.smooth) / (size + self.smooth)).mean(-1)
        return 1 - score + ops.zeros_like(output[..., 0])  # a term for each position, to take that one's weight


@LOSSES.register("pinball", "quantile")
class Pinball(Loss):
    """max(q e, (q − 1) e) for e = target − output, which the q-th quantile minimises.

    With a list of quantiles, the last axis has an output for each, and the targets need not have that axis.
    """

    def __init__(self, quantile: float | Sequence[float] = 0.5) -> None:
        super().__init__()
        each = [checks.number("quantile", q, above=0, below=1) for q in np.ravel(quantile).tolist() or [None]]
        self.quantile: Any = each if np.ndim(quantile) else each[0]

    def _check_output(self, shape: Shape) -> None:
        if np.ndim(self.quantile) and len(self.quantile) != shape[-1]:
            raise ShapeError(f"Pinball has {len(self.quantile)} quantiles, but the output's shape is {shape}.")

    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        if np.ndim(self.quantile) and y.shape[1:] in (shape[:-1], (*shape[:-1], 1)):
            y = np.broadcast_to(y.reshape(len(y), *shape[:-1], 1), (len(y), *shape))
        return MAE()._check_targets(name, y, shape, dtype, ranks)

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        error = target - output
        return ops.abs(error) / 2 + (np.array(self.quantile) - 0.5) * error
