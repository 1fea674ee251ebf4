"""The linear recurrent unit's modes. A thread takes one mode of one sample through all the steps."""

from numpy import ndarray

from jitnet.cuda.runtime import add_at, all_threads, first_item, helper, kernel
from jitnet.cuda.steps import length_of
from jitnet.kernels import lru
from jitnet.kernels.lru import DECAY, GAIN, IMAGINARY, PHASE, REAL

_fill_column = helper(lru.fill_column)
_mode_jacobians = helper(lru.mode_jacobians)


@kernel
def fill_table(nu_log: ndarray, theta_log: ndarray, gamma_log: ndarray, table: ndarray) -> None:
    for j in range(first_item(), len(nu_log), all_threads()):
        _fill_column(nu_log, theta_log, gamma_log, table, j)


@kernel
def scan(
    given: ndarray,
    lengths: ndarray,
    table: ndarray,
    reverse: int,
    real: ndarray,
    imaginary: ndarray,
    before: ndarray,
    y: ndarray,
) -> None:
    n = table.shape[1]
    for i in range(first_item(), real.size, all_threads()):
        sample, j = divmod(i, n)
        a, b, gain, x, z = table[REAL, j], table[IMAGINARY, j], table[GAIN, j], real.flat[i], imaginary.flat[i]
        length = length_of(lengths, sample, given.shape[1] // (2 * n))
        for turn in range(length):
            at = 2 * n * (length - 1 - turn if reverse else turn) + j
            before[sample, at], before[sample, at + n] = x, z
            x, z = a * x - b * z + gain * given[sample, at], a * z + b * x + gain * given[sample, at + n]
            if y.shape[1]:
                y[sample, at], y[sample, at + n] = x, z
        real.flat[i], imaginary.flat[i] = x, z
        for at in range(2 * n * length + j, y.shape[1], n):
            y[sample, at] = 0


@kernel
def scan_backward(
    dy: ndarray,
    lengths: ndarray,
    table: ndarray,
    reverse: int,
    given: ndarray,
    before: ndarray,
    d_real: ndarray,
    d_imaginary: ndarray,
    d_given: ndarray,
    d_nu: ndarray,
    d_theta: ndarray,
    d_gamma: ndarray,
) -> None:
    n = table.shape[1]
    for i in range(first_item(), d_real.size, all_threads()):
        sample, j = divmod(i, n)
        a, b, gain, dx, dz = table[REAL, j], table[IMAGINARY, j], table[GAIN, j], d_real.flat[i], d_imaginary.flat[i]
        length = length_of(lengths, sample, given.shape[1] // (2 * n))
        by_radius = by_angle = by_gain = given.dtype.type(0)
        for turn in range(length):
            at = 2 * n * (turn if reverse else length - 1 - turn) + j
            if dy.shape[1]:
                dx, dz = dx + dy[sample, at], dz + dy[sample, at + n]
            d_given[sample, at], d_given[sample, at + n] = gain * dx, gain * dz
            by_gain += dx * given[sample, at] + dz * given[sample, at + n]
            dx, dz = a * dx + b * dz, a * dz - b * dx
            by_radius -= dx * before[sample, at] + dz * before[sample, at + n]
            by_angle += dz * before[sample, at] - dx * before[sample, at + n]
        d_real.flat[i], d_imaginary.flat[i] = dx, dz
        add_at(d_nu, j, by_radius * table[DECAY, j])
        add_at(d_theta, j, by_angle * table[PHASE, j])
        add_at(d_gamma, j, by_gain * gain)
        for at in range(2 * n * length + j, d_given.shape[1], n):
            d_given[sample, at] = 0


@kernel
def step_jacobians(
    table: ndarray,
    given: ndarray,
    before: ndarray,
    within_unit: ndarray,
    by_given: ndarray,
    by_nu: ndarray,
    by_theta: ndarray,
    by_gamma: ndarray,
) -> None:
    for i in range(first_item(), len(given) * table.shape[1], all_threads()):
        _mode_jacobians(
            table,
            given,
            before,
            (within_unit, by_given, by_nu, by_theta, by_gamma),
            i // table.shape[1],
            i % table.shape[1],
        )
