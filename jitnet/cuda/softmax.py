"""Softmax over the last axis, and the cross-entropies that are fused with it. A team of threads takes a row."""

import math

from numpy import ndarray

from jitnet.cuda.losses import weight_of
from jitnet.cuda.rows import leads, own_cells, places, team_for, team_maximum, team_sum
from jitnet.cuda.runtime import STEP, all_threads, first_item, helper, twin_of
from jitnet.kernels import softmax as cpu


@helper
def _normalizer(x: ndarray, start: int, stop: int, team: int) -> tuple[float, float]:
    """The row's maximum, and the logarithm of the sum of the exponentials of the differences from it."""
    largest, total = x.dtype.type(-math.inf), x.dtype.type(0)
    for i in range(start, stop, team):
        largest = x.flat[i] if x.flat[i] > largest else largest
    largest = team_maximum(largest, x, team)
    for i in range(start, stop, team):
        total += math.exp(x.flat[i] - largest)
    total = team_sum(total, x, team)
    return largest, math.log(total) if total else total  # a spare team's is zero


@helper
def _row_sum(x: ndarray, start: int, stop: int, team: int) -> float:
    total = x.dtype.type(0)
    for i in range(start, stop, team):
        total += x.flat[i]
    return team_sum(total, x, team)


@twin_of(cpu.softmax)
def softmax(x: ndarray, classes: int, shifted: ndarray, y: ndarray) -> None:
    rows, team = x.size // classes, team_for(classes)
    for place in range(first_item(), places(rows, team), all_threads()):
        _, start, stop = own_cells(place, rows, classes, team)
        largest, normalizer = _normalizer(x, start, stop, team)
        for i in range(start, stop, team):
            y.flat[i] = math.exp(x.flat[i] - largest - normalizer)


@twin_of(cpu.softmax_gradient)
def softmax_gradient(y: ndarray, dy: ndarray, classes: int, dx: ndarray) -> None:
    rows, team = y.size // classes, team_for(classes)
    for place in range(first_item(), places(rows, team), all_threads()):
        _, start, stop = own_cells(place, rows, classes, team)
        expected = y.dtype.type(0)
        for i in range(start, stop, team):
            expected += y.flat[i] * dy.flat[i]
        expected = team_sum(expected, y, team)
        for i in range(start, stop, team):
            dx.flat[i] = y.flat[i] * (dy.flat[i] - expected)


@twin_of(cpu.log_softmax)
def log_softmax(x: ndarray, classes: int, exponentials: ndarray, y: ndarray) -> None:
    rows, team = x.size // classes, team_for(classes)
    for place in range(first_item(), places(rows, team), all_threads()):
        _, start, stop = own_cells(place, rows, classes, team)
        largest, normalizer = _normalizer(x, start, stop, team)
        for i in range(start, stop, team):
            y.flat[i] = x.flat[i] - largest - normalizer


@twin_of(cpu.log_softmax_gradient)
def log_softmax_gradient(y: ndarray, dy: ndarray, classes: int, dx: ndarray) -> None:
    rows, team = y.size // classes, team_for(classes)
    for place in range(first_item(), places(rows, team), all_threads()):
        _, start, stop = own_cells(place, rows, classes, team)
        total = _row_sum(dy, start, stop, team)
        for i in range(start, stop, team):
            dx.flat[i] = dy.flat[i] - math.exp(y.flat[i]) * total


@twin_of(cpu.cross_entropy)
def cross_entropy(
    here: ndarray, logits: ndarray, labels: ndarray, weights: ndarray, scales: ndarray, smoothing: float,
    shifted: ndarray, losses: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    rows, classes, real = losses.size, logits.size // losses.size, logits.dtype.type
    each, own, team = smoothing / real(classes), real(1) - smoothing, team_for(classes)
    for place in range(first_item(), places(rows, team), all_threads()):
        row, start, stop = own_cells(place, rows, classes, team)
        largest, normalizer = _normalizer(logits, start, stop, team)
        weight, loss = weight_of(weights, row, rows), real(0)
        for i in range(start, stop, team):
            logarithm = logits.flat[i] - largest - normalizer
            target = each + own if i - row * classes == int(labels.flat[row]) else each
            loss -= target * logarithm if target else real(0)
            gradient.flat[i] = weight * scales[here[STEP]] * (math.exp(logarithm) - target)
        loss = team_sum(loss, logits, team)
        if leads(place, rows, team):
            losses.flat[row] = weight * loss


@twin_of(cpu.soft_cross_entropy)
def soft_cross_entropy(
    here: ndarray, logits: ndarray, targets: ndarray, weights: ndarray, scales: ndarray, smoothing: float,
    less_entropy: int, shifted: ndarray, losses: ndarray, gradient: ndarray,
) -> None:  # fmt: skip
    rows, classes, real = losses.size, logits.size // losses.size, logits.dtype.type
    each, own, team = smoothing / real(classes), real(1) - smoothing, team_for(classes)
    for place in range(first_item(), places(rows, team), all_threads()):
        row, start, stop = own_cells(place, rows, classes, team)
        largest, normalizer = _normalizer(logits, start, stop, team)
        mass = own * _row_sum(targets, start, stop, team) + smoothing
        weight, loss = weight_of(weights, row, rows), real(0)
        for i in range(start, stop, team):
            logarithm = logits.flat[i] - largest - normalizer
            target = own * targets.flat[i] + each
            if target > real(0):
                loss += target * ((math.log(target) if less_entropy else real(0)) - logarithm)
            slope = math.exp(logarithm) * mass - target
            gradient.flat[i] = weight * scales[here[STEP]] * slope if weight else real(0)
        loss = team_sum(loss, logits, team)
        if leads(place, rows, team):
            losses.flat[row] = weight * loss if weight else real(0)
