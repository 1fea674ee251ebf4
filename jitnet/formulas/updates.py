"""Update rules: `rule(weight, gradient, *state, *coefficients)` returns the new weight and state.

State starts at zero. Whatever depends only on the step, such as a bias correction, arrives as a coefficient that
the optimizer has worked out in float64. A `gain` is one minus a decay rate, for the same reason.
"""

from jitnet.core.compile import formula
from jitnet.formulas.math import Scalar, clip, sign, sqrt

Scalars = tuple[Scalar, ...]


@formula
def _ratio(numerator: Scalar, denominator: Scalar) -> Scalar:
    """Zero for 0 / 0, which a gradient that is always zero gives when epsilon is zero."""
    return 0.0 if denominator == 0 else numerator / denominator


@formula
def sgd(w: Scalar, g: Scalar, lr: Scalar) -> Scalar:
    return w - lr * g


@formula
def momentum(
    w: Scalar, g: Scalar, velocity: Scalar, decay: Scalar, gain: Scalar, lr_velocity: Scalar, lr_gradient: Scalar
) -> Scalars:
    velocity = decay * velocity + gain * g
    return w - (lr_velocity * velocity + lr_gradient * g), velocity


@formula
def adagrad(w: Scalar, g: Scalar, squares: Scalar, lr: Scalar, initial: Scalar, eps: Scalar) -> Scalars:
    squares += g * g
    return w - lr * _ratio(g, sqrt(squares + initial) + eps), squares


@formula
def adadelta(w: Scalar, g: Scalar, squares: Scalar, moves: Scalar, lr: Scalar, gain: Scalar, eps: Scalar) -> Scalars:
    squares += gain * (g * g - squares)
    move = g * sqrt(_ratio(moves + eps, squares + eps))
    return w - lr * move, squares, moves + gain * (move * move - moves)


@formula
def rmsprop(w: Scalar, g: Scalar, squares: Scalar, lr: Scalar, gain: Scalar, eps: Scalar) -> Scalars:
    squares += gain * (g * g - squares)
    return w - lr * _ratio(g, sqrt(squares) + eps), squares


@formula
def rmsprop_in_full(
    w: Scalar, g: Scalar, squares: Scalar, mean: Scalar, velocity: Scalar,
    lr: Scalar, gain: Scalar, eps: Scalar, mean_gain: Scalar, decay: Scalar,
) -> Scalars:  # fmt: skip
    """With momentum, and centred unless `mean_gain` is zero."""
    squares += gain * (g * g - squares)
    mean += mean_gain * (g - mean)
    variance = squares - mean * mean
    velocity = decay * velocity + _ratio(g, sqrt(0.0 if variance < 0 else variance) + eps)
    return w - lr * velocity, squares, mean, velocity


@formula
def adam(
    w: Scalar, g: Scalar, mean: Scalar, squares: Scalar, gain1: Scalar, gain2: Scalar, lr: Scalar, eps: Scalar
) -> Scalars:
    mean += gain1 * (g - mean)
    squares += gain2 * (g * g - squares)
    return w - lr * _ratio(mean, sqrt(squares) + eps), mean, squares


@formula
def amsgrad(
    w: Scalar, g: Scalar, mean: Scalar, squares: Scalar, peak: Scalar,
    gain1: Scalar, gain2: Scalar, lr: Scalar, eps: Scalar,
) -> Scalars:  # fmt: skip
    mean += gain1 * (g - mean)
    squares += gain2 * (g * g - squares)
    peak = peak if peak > squares else squares
    return w - lr * _ratio(mean, sqrt(peak) + eps), mean, squares, peak


@formula
def adamax(
    w: Scalar, g: Scalar, mean: Scalar, peak: Scalar, gain1: Scalar, beta2: Scalar, lr: Scalar, eps: Scalar
) -> Scalars:
    mean += gain1 * (g - mean)
    peak = beta2 * peak if beta2 * peak > abs(g) + eps else abs(g) + eps
    return w - lr * _ratio(mean, peak), mean, peak


@formula
def nadam(
    w: Scalar, g: Scalar, mean: Scalar, squares: Scalar,
    gain1: Scalar, gain2: Scalar, lr_mean: Scalar, lr_gradient: Scalar, eps: Scalar,
) -> Scalars:  # fmt: skip
    mean += gain1 * (g - mean)
    squares += gain2 * (g * g - squares)
    return w - _ratio(lr_mean * mean + lr_gradient * g, sqrt(squares) + eps), mean, squares


@formula
def rprop(
    w: Scalar, g: Scalar, direction: Scalar, size: Scalar,
    lr: Scalar, shrink: Scalar, grow: Scalar, smallest: Scalar, largest: Scalar,
) -> Scalars:  # fmt: skip
    agreement = sign(g) * direction
    size = (lr if size == 0 else size) * (grow if agreement > 0 else shrink if agreement < 0 else 1.0)
    size = clip(size, smallest, largest)
    direction = 0.0 if agreement < 0 else sign(g)
    return w - direction * size, direction, size


@formula
def muon(
    w: Scalar, g: Scalar, mean: Scalar, direction: Scalar, gain1: Scalar, gain2: Scalar, lr: Scalar, eps: Scalar,
    gain: Scalar, look_ahead: Scalar, rate: Scalar,
) -> Scalars:  # fmt: skip
    """It leaves the direction for the calls that follow. The first four coefficients are for Adam's rule."""
    mean += gain * (g - mean)
    return w, mean, mean + look_ahead * (g - mean)
