"""The end of a plan at which one output meets its targets."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.compiler.compilation import Compilation
from jitnet.compiler.lowering import storage_of
from jitnet.engine.operands import HERE, Borrowed, Tensor
from jitnet.ir.nodes import Node, placeholder
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import label
from jitnet.kernels import copies, losses
from jitnet.kernels.steps import take_steps
from jitnet.primitives.losses import weighted
from jitnet.training.losses.targets import Targets

_WORK_PER_VALUE = 8  # the multiply-adds that take as long as copying it


class Feed:
    """Fills a tensor at each step from a matrix of the caller's, like the given one.

    `picks` lists a row for each sample; or, for sequences, in two columns the first row and the number of rows.
    """

    def __init__(self, compilation: Compilation, node: Node, like: np.ndarray, picks: np.ndarray) -> None:
        self._plan, self._node, self._picks, self.source = compilation.plan, node, picks, Borrowed(like.dtype)
        self.lengths = None if picks.ndim == 1 else self._plan.tensor((), np.int64)
        compilation.bind(node, self._fill)

    def _fill(self) -> Tensor:
        plan = self._plan
        tensor = plan.tensor(self._node.shape, storage_of(self._node.dtype, plan.dtype))
        work = _WORK_PER_VALUE * plan.capacity * tensor.size
        if self.lengths is None and plan.lacks_samples_for(work):
            blocks = -(-tensor.size // copies.SUM_BLOCK)
            plan.across(copies.take_samples_in_blocks, blocks, HERE, self.source, self._picks, tensor, work=work)
        elif self.lengths is None:
            plan.each(copies.take_samples, HERE, self.source, self._picks, tensor)
        else:
            plan.each(take_steps, HERE, self.source, self._picks, tensor, self.lengths)
        return tensor


class Head:
    """One output's loss. Making it extends the graph, and `lower` adds its calls to the plan of that graph.

    Args:
        terms_of: Gives the unreduced loss from nodes for the output, the targets and any weights. It is None if the
            output is that already.

    Attributes:
        weighted: The node of the weighted terms, at which the backward pass begins.
        totals: After a replay, the sum of those terms for each step.
    """

    def __init__(self, terms_of: Callable[..., Node] | None, output: Node, like: Targets) -> None:
        rows = output.shape[0] if like.spans else 1
        self._scales_node = Node(None, (), ())
        self._weights_node = None if like.weights is None else placeholder((rows, like.weights.shape[1]))
        self._targets_node = None
        with expanding():
            terms = output = ops.astype(output, None)
            if terms_of:
                output = output[..., None] if len(output.shape) == bool(like.spans) else output
                has_classes = like.values.dtype == np.int32
                self._targets_node = placeholder(output.shape[:-1] if has_classes else output.shape)
                terms = terms_of(output, self._targets_node, self._weights_like(output))
            self.weighted = label(weighted(terms, self._scales_node, self._weights_node), [output], "the loss")
        weight_count = 1 if self._weights_node is None else math.prod(self._weights_node.shape)
        self.terms_per_weight = math.prod(self.weighted.shape) // weight_count

    def _weights_like(self, output: Node) -> Node | None:
        """A sample's weight, or a step's, stands for all the positions in it."""
        if (weights := self._weights_node) is None:
            return None
        shape, count = output.shape, math.prod(weights.shape)
        covered = next(shape[:rank] for rank in range(len(shape)) if math.prod(shape[:rank]) >= count)
        return ops.reshape(weights, (-1, *covered, *[1] * (len(shape) - len(covered))))

    def lower(self, compilation: Compilation, like: Targets, picks: np.ndarray, *, steps: int, halts: bool) -> None:
        plan = compilation.plan
        self._values, self._weights = (
            None if node is None or array is None else Feed(compilation, node, array, picks).source
            for node, array in ((self._targets_node, like.values), (self._weights_node, like.weights))
        )
        self._scales, self.totals = plan.array(steps), plan.array(steps, np.float64)
        compilation.bind(self._scales_node, self._scales)
        terms, running = compilation.tensor(self.weighted), plan.shard_sums((1,), np.float64)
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
