"""Softmax over the last axis, and the cross-entropies that are fused with it."""

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.formulas.math import exp, exp_up_to_zero, log
from jitnet.kernels.losses import weight_of
from jitnet.kernels.reductions import row_maximum
from jitnet.kernels.strided import position_of
from jitnet.kernels.sums import row_dot, row_sum


@helper
def _shifted_exponentials(x: ndarray, classes: int, shifted: ndarray, y: ndarray) -> None:
    """shifted = x − its row's maximum, and y = exp(shifted) in one long loop, since rows are often too short."""
    for row in range(0, x.size, classes):
        largest = row_maximum(x, row, classes)
        for c in range(classes):
            shifted.flat[row + c] = x.flat[row + c] - largest
    for i in range(x.size):
        y.flat[i] = exp_up_to_zero(shifted.flat[i])


@kernel
def softmax(x: ndarray, classes: int, shifted: ndarray, y: ndarray) -> None:
    _shifted_exponentials(x, classes, shifted, y)
    for row in range(0, x.size, classes):
        inverse = x.dtype.type(1) / row_sum(y, row, classes)
        for c in range(classes):
            y.flat[row + c] *= inverse


@kernel
def softmax_gradient(y: ndarray, dy: ndarray, classes: int, dx: ndarray) -> None:
    for row in range(0, y.size, classes):
        expected = row_dot(y, row, dy, row, classes)
        for c in range(classes):
            dx.flat[row + c] = y.flat[row + c] * (dy.flat[row + c] - expected)


@kernel
def log_softmax(x: ndarray, classes: int, exponentials: ndarray, y: ndarray) -> None:
    _shifted_exponentials(x, classes, y, exponentials)
    for row in range(0, x.size, classes):
        normalizer = log(row_sum(exponentials, row, classes))
        for c in range(classes):
            y.flat[row + c] -= normalizer


@kernel
def log_softmax_gradient(y: ndarray, dy: ndarray, classes: int, dx: ndarray) -> None:
    for i in range(y.size):
        dx.flat[i] = exp(y.flat[i])
    for row in range(0, y.size, classes):
        total = row_sum(dy, row, classes)
        for c in range(classes):
            dx.flat[row + c] = dy.flat[row + c] - dx.flat[row + c] * total


@kernel
def cross_entropy(
    here: Here, logits: ndarray, labels: ndarray, weights: ndarray, scales: ndarray, smoothing: float,
    shifted: ndarray, losses: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    """Against class indices. `losses` gets one value for each label, and `gradient` is scaled by `scales[step]`."""
    positions, real = labels.shape[1], logits.dtype.type
    classes = logits.shape[1] // positions
    each, own = smoothing / real(classes), real(1) - smoothing
    _shifted_exponentials(logits, classes, shifted, gradient)
    for sample in range(len(logits)):
        for position in range(positions):
            row = (sample * positions + position) * classes
            weight = weight_of(weights, sample, position, positions)
            label = row + position_of(labels[sample, position], classes)
            exponentials = row_sum(gradient, row, classes)
            scale = weight * scales[here.step]
            loss = log(exponentials) - own * shifted.flat[label]
            if smoothing:
                loss -= each * row_sum(shifted, row, classes)
            losses[sample, position] = weight * loss
            factor, offset = scale / exponentials, scale * each
            for c in range(classes):
                gradient.flat[row + c] = gradient.flat[row + c] * factor - offset
            gradient.flat[label] -= scale * own


@kernel
def soft_cross_entropy(
    here: Here, logits: ndarray, targets: ndarray, weights: ndarray, scales: ndarray, smoothing: float,
    less_entropy: int, shifted: ndarray, losses: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    """Against probabilities. With `less_entropy` it is the Kullback-Leibler divergence."""
    positions, real = losses.shape[1], logits.dtype.type
    classes = logits.shape[1] // positions
    each, own = smoothing / real(classes), real(1) - smoothing
    _shifted_exponentials(logits, classes, shifted, gradient)
    for sample in range(len(logits)):
        for position in range(positions):
            row = (sample * positions + position) * classes
            weight = weight_of(weights, sample, position, positions)
            exponentials = row_sum(gradient, row, classes)
            scale = weight * scales[here.step]
            mass = own * row_sum(targets, row, classes) + smoothing
            normalizer = log(exponentials)
            loss = 0.0
            for c in range(row, row + classes):
                target = own * targets.flat[c] + each
                if target > 0:
                    loss += target * (normalizer - shifted.flat[c] + (log(target) if less_entropy else real(0)))
                gradient.flat[c] = scale * (gradient.flat[c] * mass / exponentials - target) if weight else real(0)
            losses[sample, position] = weight * loss if weight else 0.0
