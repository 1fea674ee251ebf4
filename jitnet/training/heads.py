"""The end of a plan at which one output meets its targets."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, ShapeError
from jitnet.data import arrays
from jitnet.engine.operands import HERE, Borrowed, Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import copies, losses


@dataclass(frozen=True)
class Targets:
    """Checked matrices with a row for each sample. `weights` has one column, or one for each position."""

    values: np.ndarray
    weights: np.ndarray | None

    @property
    def kind(self) -> Hashable:
        """What a plan depends on."""
        return self.values.dtype, self.values.shape[1], None if self.weights is None else self.weights.shape[1]


def check_weights(given: Any, target_name: str, count: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    weights = arrays.as_numbers("sample_weight", given)
    allowed = list(dict.fromkeys([(count,), (count, *shape[:-1])]))
    if weights.shape not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise ShapeError(f"sample_weight must have shape {wanted} to go with {target_name}, got {weights.shape}.")
    arrays.require_range("sample_weight", weights, 0, float(np.finfo(dtype).max), "finite numbers of at least 0")
    if not weights.any():
        raise DataError("sample_weight must have a value above 0, but all are 0.")
    return np.array(weights, dtype, order="C")


def feed(plan: Plan, like: np.ndarray, order: np.ndarray, shape: Shape, dtype: Any = None) -> tuple[Borrowed, Tensor]:
    """A tensor that each step fills with its rows, as listed in `order`, of a matrix like the given one."""
    source, tensor = Borrowed(like.dtype), plan.tensor(shape, dtype)
    plan.each(copies.take_samples, HERE, source, order, tensor)
    return source, tensor


class Head:
    """Adds a loss to a plan. After a replay, `totals` has the weighted sum of each step's terms."""

    def __init__(
        self,
        plan: Plan,
        trace_loss: Callable[..., tuple[Tensor, Tensor]],
        output: Tensor,
        like: Targets,
        order: np.ndarray,
        *,
        steps: int,
        halts: bool,
    ) -> None:
        dtype = np.int32 if like.values.dtype == np.int32 else None
        self._values, targets = feed(plan, like.values, order, like.values.shape[1:], dtype)
        self._weights, weights = None, plan.tensor((0,))
        if like.weights is not None:
            self._weights, weights = feed(plan, like.weights, order, like.weights.shape[1:])
        self._scales, self.totals = np.zeros(steps, plan.dtype), np.zeros(steps)
        terms, self.gradient = trace_loss(plan, output, targets, weights, self._scales)
        self._terms_per_weight = math.prod(terms.shape) // max(weights.size, 1)
        running = plan.lane_sums((1,), np.float64)
        plan.each(losses.add_total, terms, running)
        counters = plan.counters if halts else plan.counters.copy()
        plan.defer(losses.record_loss, 1, HERE, running.rows, self.totals, counters)

    def point_at(self, targets: Targets | None) -> None:
        self._values.point_at(targets.values if targets else None)
        if self._weights:
            self._weights.point_at(targets.weights if targets else None)

    def prepare(self, targets: Targets, rows: np.ndarray, steps: int, factor: float = 1.0) -> np.ndarray:
        """Scale the gradient of each step to `factor` times that of its mean. Returns what the means divide by."""
        if targets.weights is None:
            divisor = len(rows) // steps * self._terms_per_weight
            self._scales[:steps] = factor / divisor
            return np.full(steps, float(divisor))
        divisors = targets.weights[rows].reshape(steps, -1).sum(1, dtype=np.float64) * self._terms_per_weight
        self._scales[:steps] = safe_ratio(factor, divisors)
        return divisors


def safe_ratio(numerator: Any, denominator: Any) -> Any:
    """Zero where the denominator is: a batch whose weights are all zero has no loss."""
    return numerator / np.where(denominator == 0, np.inf, denominator)
