"""The losses that are one primitive, whose kernel gives the terms and the gradient in one pass."""

from typing import Any, ClassVar

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, ShapeError
from jitnet.core.ranks import ALONE, Ranks
from jitnet.data import arrays
from jitnet.data.single import as_one
from jitnet.formulas import losses as formulas
from jitnet.formulas.losses import LossFormula
from jitnet.ir.nodes import Input, Node
from jitnet.ops.functions.indexing import checked_indices
from jitnet.primitives import losses as primitives
from jitnet.primitives.indices import indices_message
from jitnet.primitives.scalar_formulas import traced
from jitnet.training.losses.base import LOSSES, Loss


def _class_indices(name: str, y: np.ndarray, shape: Shape) -> np.ndarray:
    if y.shape[1:] not in (shape[:-1], (*shape[:-1], 1)):
        indices = arrays.describe_batch(shape[:-1])
        whole = arrays.describe_batch(shape)
        raise ShapeError(
            f"{name} must have shape {indices} for class indices, or {whole} like the output, got {y.shape}."
        )
    arrays.require_indices(name, y, shape[-1], f"class indices for {shape[-1]} outputs")
    return y.astype(np.int32, order="C").reshape(len(y), -1)


def checked_ignore_index(given: Any) -> int | None:
    return None if given is None else checks.integer("ignore_index", given, -(2**24))


def checked_classes(target: Node, output: Node) -> Node:
    """Probabilities, or class indices that lie in range. Those that a trainer feeds have been checked in Python."""
    if len(target.dims) == len(output.dims) or (target.op is None and not isinstance(target, Input)):
        return target
    return checked_indices(target, output.dims[-1], indices_message("a loss's classes"))


def as_probabilities(target: Node, output: Node) -> Node:
    """From probabilities or class indices."""
    is_indices = len(target.dims) < len(output.dims)
    return ops.one_hot(checked_classes(target, output), output.dims[-1]) if is_indices else target


class _OnSoftmax(Loss):
    _link, _classifies = "softmax", True
    _smoothing = 0.0
    _less_entropy: ClassVar[bool]

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        return primitives.CrossEntropy(self._smoothing, self._less_entropy)(output, checked_classes(target, output))

    def _check_output(self, shape: Shape) -> None:
        if shape[-1] == 1:
            raise ShapeError(
                f"{type(self).__name__} needs one output for each class, and with a single output it is always zero. "
                'Use "binary_cross_entropy", or two outputs.'
            )

    def _check_one(self, name: str, y: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
        is_plain_index = isinstance(y, int | np.integer) and len(shape) == 1 and 0 <= y < shape[0]
        return np.array([y], np.int32) if is_plain_index else super()._check_one(name, y, shape, dtype)

    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        return self._as_floats(name, y, dtype, ranks) if y.shape[1:] == shape else _class_indices(name, y, shape)

    def _check_values(self, name: str, y: np.ndarray, dtype: np.dtype) -> None:
        arrays.require_range(name, y, 0, 1, "probabilities from 0 to 1")
        sums = y.sum(-1, dtype=np.float64)
        if (is_off := np.abs(sums - 1) > 0.01).any():
            raise DataError(f"Probabilities must add up to 1, but the sum of {arrays.first_of(name, sums, is_off)}.")


@LOSSES.register("cross_entropy")
class CrossEntropy(_OnSoftmax):
    """−Σ t log softmax(z) for logits z, against class indices or probabilities.

    With `label_smoothing` ε, the target becomes (1 − ε) t + ε / classes. Targets of `ignore_index` are left out.
    """

    _less_entropy = False

    def __init__(self, *, label_smoothing: float = 0.0, ignore_index: int | None = None) -> None:
        super().__init__()
        self.ignore_index = self._ignored = checked_ignore_index(ignore_index)
        self.label_smoothing = self._smoothing = checks.number("label_smoothing", label_smoothing, minimum=0, maximum=1)


@LOSSES.register("kl", "kl_divergence")
class KLDivergence(_OnSoftmax):
    """Σ t (log t − log softmax(z)) for logits z, against probabilities."""

    _less_entropy = True


class ElementwiseLoss(Loss):
    """The mean of a formula over all output values. Its options are the formula's."""

    _formula: ClassVar[LossFormula]

    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        y = arrays.as_batch(name, y[..., None] if (*y.shape[1:], 1) == shape else y, shape)
        return self._as_floats(name, y, dtype, ranks)

    def _check_one(self, name: str, y: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return super()._check_one(name, y, shape, dtype) if self._classifies else as_one(name, y, shape, dtype, True)

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        return primitives.Compare(self._formula, tuple(self._options().values()), self._in_ops)(output, target)

    def _in_ops(self, output: Node, target: Node) -> Node:
        """The formula's decomposition, for where its kernel does not apply."""
        return traced(self._formula.function, output, target, *self._options().values())


@LOSSES.register("mse", "mean_squared_error")
class MSE(ElementwiseLoss):
    """(output − target)²"""

    _formula = formulas.squared_error


@LOSSES.register("mae", "mean_absolute_error")
class MAE(ElementwiseLoss):
    """|output − target|"""

    _formula = formulas.absolute_error


@LOSSES.register("huber")
class Huber(ElementwiseLoss):
    """e² / 2 for an error e below `delta`, and delta (|e| − delta / 2) above."""

    _formula = formulas.huber

    def __init__(self, delta: float = 1.0) -> None:
        super().__init__()
        self.delta = checks.number("delta", delta, above=0)


@LOSSES.register("poisson")
class Poisson(ElementwiseLoss):
    """exp(z) − t z for counts t, where the output z is the logarithm of their rate."""

    _formula = formulas.poisson


@LOSSES.register("binary_cross_entropy", "bce")
class BinaryCrossEntropy(ElementwiseLoss):
    """−t log σ(z) − (1 − t) log(1 − σ(z)) for each logit z, with targets from 0 to 1."""

    _formula, _link, _classifies = formulas.binary_cross_entropy, "sigmoid", True

    def _in_ops(self, output: Node, target: Node) -> Node:
        return target * ops.softplus(-output) + (1 - target) * ops.softplus(output)

    def _check_values(self, name: str, y: np.ndarray, dtype: np.dtype) -> None:
        arrays.require_range(name, y, 0, 1, "targets from 0 to 1")


@LOSSES.register("hinge")
class Hinge(ElementwiseLoss):
    """max(0, 1 − t × output), for targets of 1 and of −1 or 0. Class indices are taken as one against the rest."""

    _formula, _classifies = formulas.hinge, True

    def _check_targets(
        self, name: str, y: np.ndarray, shape: Shape, dtype: np.dtype, ranks: Ranks = ALONE
    ) -> np.ndarray:
        if shape[-1] > 1 and y.shape[1:] != shape:
            y = (_class_indices(name, y, shape)[..., None] == np.arange(shape[-1])).reshape(len(y), *shape)
        return super()._check_targets(name, y, shape, dtype, ranks)

    def _check_values(self, name: str, y: np.ndarray, dtype: np.dtype) -> None:
        if (is_other := ~np.isin(y, (-1, 0, 1))).any():
            raise DataError(f"{name} must hold 1, and −1 or 0, but {arrays.first_of(name, y, is_other)}.")
