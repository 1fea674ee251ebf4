"""The end of a plan at which one output meets its targets."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.operands import HERE, Borrowed, Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, losses
from jitnet.kernels.steps import take_steps
from jitnet.training.losses.targets import Targets


def feed(plan: Plan, like: np.ndarray, picks: np.ndarray, shape: Shape, dtype: Any = None) -> tuple[Borrowed, Tensor]:
    """A tensor that each step fills from a matrix like the given one.

    `picks` lists a row for each sample; or, for sequences, in two columns the first row and the number of rows.
    """
    source, tensor = Borrowed(like.dtype), plan.tensor(shape, dtype)
    if picks.ndim == 1:
        plan.each(copies.take_samples, HERE, source, picks, tensor)
        return source, tensor
    lengths = plan.tensor((1,), np.int64)
    plan.each(take_steps, HERE, source, picks, tensor, lengths)
    return source, replace(tensor, lengths=lengths)


class Head:
    """Adds a loss to a plan. After a replay, `totals` has the weighted sum of each step's terms."""

    def __init__(
        self,
        plan: Plan,
        trace_loss: Callable[..., tuple[Tensor, Tensor]],
        output: Tensor,
        like: Targets,
        picks: np.ndarray,
        *,
        steps: int,
        halts: bool,
        reads_targets: bool = True,
    ) -> None:
        dtype = np.int32 if like.values.dtype == np.int32 else None
        rows = output.shape[0] if like.spans else 1
        self._values, targets = None, output
        if reads_targets:
            self._values, targets = feed(plan, like.values, picks, (rows, like.values.shape[1]), dtype)
        self._weights, weights = None, plan.tensor((0,))
        if like.weights is not None:
            self._weights, weights = feed(plan, like.weights, picks, (rows, like.weights.shape[1]))
        self._scales = plan.array(steps)
        self.totals = plan.array(steps, np.float64)
        terms, self.gradient = trace_loss(plan, output, targets, weights, self._scales)
        self.terms_per_weight = math.prod(terms.shape) // max(weights.size, 1)
        running = plan.shard_sums((1,), np.float64)
        plan.each(losses.add_total, terms, running)
        counters = plan.counters if halts else plan.counters.copy()
        plan.defer(losses.record_loss, 1, HERE, running.rows, self.totals, counters)

    def point_at(self, targets: Targets | None) -> None:
        if self._values:
            self._values.point_at(targets.values if targets else None)
        if self._weights:
            self._weights.point_at(targets.weights if targets else None)

    def divisors(self, targets: Targets, rows: np.ndarray, steps: int, mean_weight: float | None = None) -> np.ndarray:
        """What the mean of each step divides by: the sum of its weights, or what that is at `mean_weight`.

        Only with the whole set's mean does a step estimate the set's loss. A batch of one would cancel its own weight.
        """
        if targets.sample_weights is None:
            return np.full(steps, float(len(rows) // steps * self.terms_per_weight))
        weights = targets.sample_weights[rows] if mean_weight is None else mean_weight * targets.weight_counts(rows)
        return weights.reshape(steps, -1).sum(1) * self.terms_per_weight

    def scale_by(self, factor: float, divisors: np.ndarray, steps: int) -> None:
        """Make the gradient of each step `factor` times that of its mean."""
        self._scales[:steps] = factor / divisors if self._weights is None else safe_ratio(factor, divisors)


def safe_ratio(numerator: Any, denominator: Any) -> Any:
    """Zero where the denominator is: a batch whose weights are all zero has no loss."""
    return numerator / np.where(denominator == 0, np.inf, denominator)
