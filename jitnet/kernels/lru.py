"""The linear recurrent unit's modes: x = λ x + γ u, for complex numbers that are held as two real parts.

A step of `given` (the input u), `before` and `y` is all the real parts and then all the imaginary ones.
"""

import math

from numpy import float64, ndarray

from jitnet.core.compile import helper, portable_kernel
from jitnet.kernels.portable import add_first, clear_from, own_cells, own_samples, own_units
from jitnet.kernels.steps import length_of
from jitnet.kernels.vector import lanes, load_first, splat, store_first

# Rows of the table, which has a column for each mode: λ = REAL + i IMAGINARY = exp(−DECAY + i PHASE), and γ = GAIN
REAL, IMAGINARY, GAIN, DECAY, PHASE, TABLE_ROWS = range(6)


@portable_kernel
def fill_table(nu_log: ndarray, theta_log: ndarray, gamma_log: ndarray, table: ndarray) -> None:
    for j in own_cells(len(nu_log)):
        decay = math.exp(float64(nu_log[j]))
        phase = math.exp(float64(theta_log[j]))
        table[REAL, j], table[IMAGINARY, j] = math.exp(-decay) * math.cos(phase), math.exp(-decay) * math.sin(phase)
        table[GAIN, j], table[DECAY, j], table[PHASE, j] = math.exp(float64(gamma_log[j])), decay, phase


@helper
def _pair(x: ndarray, at: int, gap: int, count: int) -> tuple:
    return load_first(x, at, count), load_first(x, at + gap, count)


@helper
def _store_pair(x: ndarray, at: int, gap: int, pair: tuple, count: int) -> None:
    store_first(x, at, pair[0], count)
    store_first(x, at + gap, pair[1], count)


@portable_kernel
def scan(
    given: ndarray, lengths: ndarray, table: ndarray, reverse: int, real: ndarray, imaginary: ndarray,
    before: ndarray, y: ndarray,
) -> None:  # fmt: skip
    """The two parts go in as the first state and come out as the last. `y` may have no columns."""
    n = table.shape[1]
    for sample in own_samples(len(given)):
        length = length_of(lengths, sample, given.shape[1] // (2 * n))
        for turn in range(length):
            place = sample * given.shape[1] + 2 * n * (length - 1 - turn if reverse else turn)
            for j in own_units(n, lanes(given)):
                count, own = n - j, sample * n + j
                a, b = _pair(table, j, n, count)
                gain = load_first(table, GAIN * n + j, count)
                x, z = load_first(real, own, count), load_first(imaginary, own, count)
                u, v = _pair(given, place + j, n, count)
                _store_pair(before, place + j, n, (x, z), count)
                x, z = a * x - b * z + gain * u, a * z + b * x + gain * v
                store_first(real, own, x, count)
                store_first(imaginary, own, z, count)
                if y.shape[1]:
                    _store_pair(y, place + j, n, (x, z), count)
        clear_from(y, sample, 2 * n * length)


@portable_kernel
def scan_backward(
    dy: ndarray, lengths: ndarray, table: ndarray, reverse: int, given: ndarray, before: ndarray, d_real: ndarray,
    d_imaginary: ndarray, d_given: ndarray, d_nu: ndarray, d_theta: ndarray, d_gamma: ndarray,
) -> None:  # fmt: skip
    """The two parts' gradients go in as the last state's and come out as the first's. `dy` may have no columns."""
    n = table.shape[1]
    for sample in own_samples(len(given)):
        length = length_of(lengths, sample, given.shape[1] // (2 * n))
        for j in own_units(n, lanes(given)):
            count, own = n - j, sample * n + j
            a, b = _pair(table, j, n, count)
            gain = load_first(table, GAIN * n + j, count)
            dx = load_first(d_real, own, count)
            dz = load_first(d_imaginary, own, count)
            by_radius = by_angle = by_gain = splat(given, 0)
            for turn in range(length):
                place = sample * given.shape[1] + 2 * n * (turn if reverse else length - 1 - turn) + j
                if dy.shape[1]:
                    dx = dx + load_first(dy, place, count)
                    dz = dz + load_first(dy, place + n, count)
                x, z = _pair(before, place, n, count)
                u, v = _pair(given, place, n, count)
                _store_pair(d_given, place, n, (gain * dx, gain * dz), count)
                by_gain += dx * u + dz * v
                dx, dz = a * dx + b * dz, a * dz - b * dx
                by_radius -= dx * x + dz * z
                by_angle += dz * x - dx * z
            store_first(d_real, own, dx, count)
            store_first(d_imaginary, own, dz, count)
            add_first(d_nu, j, by_radius * load_first(table, DECAY * n + j, count), count)
            add_first(d_theta, j, by_angle * load_first(table, PHASE * n + j, count), count)
            add_first(d_gamma, j, by_gain * gain, count)
        clear_from(d_given, sample, 2 * n * length)


@portable_kernel
def step_jacobians(
    table: ndarray, given: ndarray, before: ndarray, within_unit: ndarray, by_given: ndarray, by_nu: ndarray,
    by_theta: ndarray, by_gamma: ndarray,
) -> None:  # fmt: skip
    """The derivatives of a single step, as `engine.carry.StepJacobians` has them."""
    n = table.shape[1]
    for sample in own_samples(len(given)):
        for j in own_units(n, 1):
            a, b, gain = table[REAL, j], table[IMAGINARY, j], table[GAIN, j]
            x = a * before[sample, j] - b * before[sample, n + j]
            z = a * before[sample, n + j] + b * before[sample, j]
            for block, derivative in enumerate((a, -b, b, a)):
                within_unit[sample, block * n + j] = derivative
                by_given[sample, block * n + j] = gain if block % 3 == 0 else table.dtype.type(0)
            by_nu[sample, j], by_nu[sample, n + j] = -table[DECAY, j] * x, -table[DECAY, j] * z
            by_theta[sample, j], by_theta[sample, n + j] = -table[PHASE, j] * z, table[PHASE, j] * x
            by_gamma[sample, j], by_gamma[sample, n + j] = gain * given[sample, j], gain * given[sample, n + j]
