"""Unreduced losses, and the weighting at which a training step's backward pass begins."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.core.errors import ShapeError
from jitnet.engine.device import Device
from jitnet.engine.operands import HERE, Tensor
from jitnet.formulas.losses import LossFormula, as_given, worked_out
from jitnet.ir.gradients import differentiable_inputs
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.primitive import Axis, Gradients, Output, Padding, Primitive, batch_axis, broadcast, kept
from jitnet.ir.sizes import Dims
from jitnet.kernels import losses, softmax
from jitnet.primitives.arrangement import with_ones
from jitnet.primitives.maps import equal, log, where
from jitnet.primitives.reductions import Softmax
from jitnet.primitives.site import Site
from jitnet.primitives.sources import parameters_in


class LossTerms(Primitive):
    """An unreduced loss of an output and a target. Its kernel is used only within `Weighted`."""

    def can_lower(self, device: Device) -> bool:
        return False

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.finite(0), padding.finite(1))

    def has_kernel_for(self, output: Node, target: Node) -> bool:
        return target.dims == output.dims

    def lower_weighted(self, at: Site, weights: Tensor, scales: np.ndarray, terms: Tensor, gradient: Tensor) -> None:
        """Add the calls that fill in the weighted terms, and the output's gradient times `scales[step]`."""
        raise NotImplementedError


@dataclass(frozen=True)
class CrossEntropy(LossTerms):
    """Of logits, against probabilities or checked class indices. With `less_entropy` it is the KL divergence."""

    smoothing: float
    less_entropy: bool

    def axes(self, *dims: Dims) -> list[Axis]:
        positions = kept(dims[0])[:-1]
        return broadcast(positions, kept(dims[1], 1)[: len(positions)])

    def has_kernel_for(self, output: Node, target: Node) -> bool:
        return target.dims in (output.dims, output.dims[:-1])

    def decompose(self, inputs: Sequence[Node]) -> Node:
        (logits, wanted), classes = inputs, inputs[0].dims[-1]
        if len(wanted.dims) < len(logits.dims):
            wanted = equal(with_ones(wanted, len(wanted.dims)), np.arange(classes))
        if self.smoothing:
            wanted = (1 - self.smoothing) * wanted + self.smoothing / classes
        logs = Softmax(gives_logarithm=True)(logits)
        return where(wanted, wanted * (log(wanted) - logs if self.less_entropy else -logs), 0.0).sum(-1)

    def lower_weighted(self, at: Site, weights: Tensor, scales: np.ndarray, terms: Tensor, gradient: Tensor) -> None:
        given, room = (HERE, *at.operands[:2], weights, scales, self.smoothing), at.plan.tensor(gradient.shape)
        if len(at.shapes[1]) < len(at.shapes[0]):
            at.call(softmax.cross_entropy, *given, room, terms, gradient)
        else:
            at.call(softmax.soft_cross_entropy, *given, self.less_entropy, room, terms, gradient)


@dataclass(frozen=True)
class Compare(LossTerms):
    """A formula of each output value and its target. `in_ops` computes the same from nodes."""

    formula: LossFormula
    options: tuple[float, ...] = ()
    in_ops: Any = field(default=None, compare=False)

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(kept(dims[0]), kept(dims[1], 1))

    def decompose(self, inputs: Sequence[Node]) -> Node:
        return self.in_ops(*inputs)

    def lower_weighted(self, at: Site, weights: Tensor, scales: np.ndarray, terms: Tensor, gradient: Tensor) -> None:
        kernel = losses.compare(self.formula.function, self.formula.derivative)
        at.call(kernel, HERE, *at.operands[:2], weights, scales, self.options, terms, gradient)


@dataclass(frozen=True)
class PythonLoss(LossTerms):
    """A loss's own `value_and_grad`, for which each step returns to Python."""

    value_and_grad: Callable[..., Any]

    def axes(self, *dims: Dims) -> list[Axis]:
        return kept(dims[0])

    def has_kernel_for(self, output: Node, target: Node) -> bool:
        return True

    def lower_weighted(self, at: Site, weights: Tensor, scales: np.ndarray, terms: Tensor, gradient: Tensor) -> None:
        plan, raw_terms, slopes = at.plan, at.empty(), at.empty()
        plan.on_host(self._evaluate, *at.operands[:2], weights, raw_terms, slopes)
        scale = losses.compare(worked_out.function, worked_out.derivative)
        at.call(scale, HERE, raw_terms, slopes, plan.tensor((0,)), scales, (), terms, gradient)

    def _evaluate(self, outputs: np.ndarray, y: np.ndarray, weights: np.ndarray, terms: Any, slopes: Any) -> None:
        # A plan adds up terms and divides afterwards, so the mean is turned back into a sum.
        count = outputs.size * (weights.mean(dtype=np.float64) if weights.size else 1.0)
        terms[...] = slopes[...] = 0 if np.isfinite(outputs).all() else math.nan
        if not count or math.isnan(terms.flat[0]):
            return
        positions, each = outputs.shape[1:-1], weights.reshape(len(weights), -1)
        given = [each[:, 0]] if each.size else []
        if each.shape[1] > 1:
            given = [np.repeat(each, math.prod(positions) // each.shape[1], 1).reshape(-1, *positions)]
        value, gradient = self.value_and_grad(
            outputs.copy(), y.astype(np.int32 if y.ndim < outputs.ndim else y.dtype), *given
        )
        if np.shape(gradient) != outputs.shape:
            raise ShapeError(f"value_and_grad must return a gradient of {outputs.shape}, got {np.shape(gradient)}.")
        terms.flat[0], slopes[...] = value * count, np.asarray(gradient) * count


@dataclass(frozen=True)
class Weighted(Primitive):
    """A loss's terms times their weights. One kernel also gives the gradient, so `backward` needs no seed.

    Its operands are the loss's two, a factor of the gradient for each step of a replay, and any weights.
    """

    loss: LossTerms
    differentiable = slice(1)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), *self.loss.axes(*dims[:2])[1:]]

    def lower(self, at: Site) -> Any:
        weights = at.operands[3] if len(at.operands) > 3 else at.plan.tensor((0,))
        terms, at.outputs["gradient"] = at.empty(), at.plan.tensor(at.shapes[0][1:])
        self.loss.lower_weighted(at, weights, at.operands[2].reshape(-1), terms, at.outputs["gradient"])
        return terms

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [Output("gradient")(y, inputs[0])]


def weighted(terms: Node, scales: Node, weights: Node | None) -> Node:
    """`Weighted` with the loss's own kernel where that applies, and otherwise with the terms as they are."""
    others = [scales] if weights is None else [scales, weights]
    if isinstance(terms.op, LossTerms) and terms.inputs[0].has_batch and terms.op.has_kernel_for(*terms.inputs):
        target_learns = parameters_in(in_order(terms.inputs[1:], (), differentiable_inputs))
        if not target_learns:
            return Weighted(terms.op)(*terms.inputs, *others)
    return Weighted(Compare(as_given))(terms, terms, *others)
