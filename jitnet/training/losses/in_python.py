"""A subclass's own `value_and_grad`, as part of a plan. Each step returns to Python for it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet.core.errors import ShapeError
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.plan import Plan
from jitnet.formulas.losses import worked_out
from jitnet.kernels import losses


def trace_in_python(
    value_and_grad: Callable[..., Any], plan: Plan, output: Tensor, targets: Tensor, weights: Tensor, scales: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Like `Loss._trace`."""
    shape = (*output.shape, 1) if output.lengths and len(output.shape) == 1 else output.shape
    targets = targets.reshaped(shape[:-1] if targets.buffer.dtype == np.int32 else shape)

    def compare(outputs: np.ndarray, y: np.ndarray, given: np.ndarray, terms: np.ndarray, slopes: np.ndarray) -> None:
        # A plan adds up terms and divides afterwards, so the mean is turned back into a sum.
        count = outputs.size * (given.mean(dtype=np.float64) if given.size else 1.0)
        terms[...] = slopes[...] = 0 if np.isfinite(outputs).all() else math.nan
        if not count or math.isnan(terms.flat[0]):
            return
        each = given.reshape(len(given), -1)
        if weights.size > 1:
            each = np.repeat(each, math.prod(shape[:-1]) // weights.size, 1).reshape(-1, *shape[:-1])
        weighted = [each if weights.size > 1 else each[:, 0]] if weights.size else []
        value, gradient = value_and_grad(outputs.copy(), y.copy(), *weighted)
        if np.shape(gradient) != outputs.shape:
            raise ShapeError(f"value_and_grad must return a gradient of {outputs.shape}, got {np.shape(gradient)}.")
        terms.flat[0], slopes[...] = value * count, np.asarray(gradient) * count

    raw_terms, slopes, terms, gradient = (plan.tensor(shape) for _ in range(4))
    plan.on_host(compare, output.reshaped(shape), targets, weights, raw_terms, slopes)
    scale = losses.compare(worked_out.function, worked_out.derivative)
    plan.each(scale, HERE, raw_terms, slopes, plan.tensor((0,)), scales, (), terms, gradient)
    return terms, gradient
