"""Softmax over the last axis, and the cross-entropies that are fused with it. A thread takes a row."""

import math

from numpy import ndarray

from jitnet.cuda.losses import weight_of
from jitnet.cuda.runtime import STEP, all_threads, first_item, helper, kernel


@helper
def _normalizer(x: ndarray, row: int, classes: int) -> tuple[float, float]:
    """The row's maximum, and the logarithm of the sum of the exponentials of the differences from it."""
    largest, total = x.flat[row], x.dtype.type(0)
    for i in range(row, row + classes):
        largest = x.flat[i] if x.flat[i] > largest else largest
    for i in range(row, row + classes):
        total += math.exp(x.flat[i] - largest)
    return largest, math.log(total)


@kernel
def softmax(x: ndarray, classes: int, shifted: ndarray, y: ndarray) -> None:
    for row in range(first_item(), x.size // classes, all_threads()):
        largest, normalizer = _normalizer(x, row * classes, classes)
        for i in range(row * classes, (row + 1) * classes):
            y.flat[i] = math.exp(x.flat[i] - largest - normalizer)


@kernel
def softmax_gradient(y: ndarray, dy: ndarray, classes: int, dx: ndarray) -> None:
    for row in range(first_item(), y.size // classes, all_threads()):
        expected = y.dtype.type(0)
        for i in range(row * classes, (row + 1) * classes):
            expected += y.flat[i] * dy.flat[i]
        for i in range(row * classes, (row + 1) * classes):
            dx.flat[i] = y.flat[i] * (dy.flat[i] - expected)


@kernel
def log_softmax(x: ndarray, classes: int, exponentials: ndarray, y: ndarray) -> None:
    for row in range(first_item(), x.size // classes, all_threads()):
        largest, normalizer = _normalizer(x, row * classes, classes)
        for i in range(row * classes, (row + 1) * classes):
            y.flat[i] = x.flat[i] - largest - normalizer


@kernel
def log_softmax_gradient(y: ndarray, dy: ndarray, classes: int, dx: ndarray) -> None:
    for row in range(first_item(), y.size // classes, all_threads()):
        total = y.dtype.type(0)
        for i in range(row * classes, (row + 1) * classes):
            total += dy.flat[i]
        for i in range(row * classes, (row + 1) * classes):
            dx.flat[i] = dy.flat[i] - math.exp(y.flat[i]) * total


@kernel
def cross_entropy(
    here: ndarray,
    logits: ndarray,
    labels: ndarray,
    weights: ndarray,
    scales: ndarray,
    smoothing: float,
    shifted: ndarray,
    losses: ndarray,
    gradient: ndarray,
) -> None:
    classes, real = logits.size // losses.size, logits.dtype.type
    each, own = smoothing / real(classes), real(1) - smoothing
    for row in range(first_item(), losses.size, all_threads()):
        largest, normalizer = _normalizer(logits, row * classes, classes)
        weight, loss = weight_of(weights, row, losses.size), real(0)
        for c in range(classes):
            logarithm = logits.flat[row * classes + c] - largest - normalizer
            target = each + own if c == labels.flat[row] else each
            loss -= target * logarithm if target else real(0)
            gradient.flat[row * classes + c] = weight * scales[here[STEP]] * (math.exp(logarithm) - target)
        losses.flat[row] = weight * loss


@kernel
def soft_cross_entropy(
    here: ndarray,
    logits: ndarray,
    targets: ndarray,
    weights: ndarray,
    scales: ndarray,
    smoothing: float,
    less_entropy: int,
    shifted: ndarray,
    losses: ndarray,
    gradient: ndarray,
) -> None:
    classes, real = logits.size // losses.size, logits.dtype.type
    each, own = smoothing / real(classes), real(1) - smoothing
    for row in range(first_item(), losses.size, all_threads()):
        largest, normalizer = _normalizer(logits, row * classes, classes)
        weight = weight_of(weights, row, losses.size)
        loss = real(0)
        mass = smoothing
        for i in range(row * classes, (row + 1) * classes):
            mass += own * targets.flat[i]
        for i in range(row * classes, (row + 1) * classes):
            logarithm = logits.flat[i] - largest - normalizer
            target = own * targets.flat[i] + each
            if target > real(0):
                loss += target * ((math.log(target) if less_entropy else real(0)) - logarithm)
            gradient.flat[i] = (
                weight * scales[here[STEP]] * (math.exp(logarithm) * mass - target) if weight else real(0)
            )
        losses.flat[row] = weight * loss if weight else real(0)
