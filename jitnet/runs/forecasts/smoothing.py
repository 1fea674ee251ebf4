"""Exponential smoothing and the Theta method, as a graph that fits itself to each window that it is given.

One loop runs a grid of settings side by side. Their forecasts are averaged by their likelihood, which is steadier than
choosing the best. So nothing is trained, and a series that was not there in training is fitted like any other.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jitnet import ops
from jitnet.ir.nodes import Node
from jitnet.runs.recipe import GROWTH, SeriesInputs

_THETA, _LEVEL, _DAMPED, _SLOW = range(4)
_ALPHAS = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1)
_TRENDS = [*itertools.product((0, 0.1, 0.4), (0.85, 0.95, 0.99))]  # the share of alpha that is beta, and the damping
# For each setting: its family, alpha, beta, the damping, and the share of the window's slope that its trend starts with
_FAMILY, _ALPHA, _BETA, _DAMPING, _DRIFT = np.array(
    [
        *((_THETA, alpha, 0, 1, 0.5) for alpha in _ALPHAS),  # smoothing with half the slope (Hyndman and Billah, 2003)
        *((_LEVEL, alpha, 0, 1, 0) for alpha in _ALPHAS),
        *((_DAMPED, alpha, share * alpha, damping, 1) for alpha in _ALPHAS for share, damping in _TRENDS),
        *((_SLOW, alpha, 0, 1, 0) for alpha in (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)),
    ]
).T
_LOG_PRIOR = np.where(_FAMILY == _DAMPED, -1 - np.log(len(_TRENDS)), 0)  # a trend must earn its further parameters
_SEASON_DECAY = 0.75  # of an earlier season's weight
_SLOW_SHARE = 0.3  # of the values that are zero
_RECENT_COUNTS = 104  # from which a slow mover's band is taken
_P90 = 1.2  # in standard deviations; less than the normal distribution's 1.28, since errors have heavier tails
_TINY, _NEVER = 1e-20, -1e30


class Smoothed(NamedTuple):
    forecast: Node  # (steps, 3): the prediction, p10 and p90
    is_slow: Node  # (1,)
    is_final: Node  # (steps,): where nothing that was learned may be added to it


def smoothed(x: Node, inputs: SeriesInputs, slow_factor: float = 1.0) -> Smoothed:
    """From the row that `SeriesInputs` describes. A slow mover's smoothed mean is multiplied by the factor."""
    length, season, ahead = inputs.window, inputs.season, np.arange(inputs.steps)
    window, growth, zero, count = x[:, :length], x[:, length, None], x[:, -2:-1], x[:, -1:]
    ages = count - np.arange(length)[::-1]  # 1 at the series' first value, and less in the padding before it
    is_data, is_slow = ages > 0, _is_slow(ops.equal(window, zero), ages, season)
    values = (window - window[:, -1:]) * is_data
    seasonal, doubt = ops.zeros_like(count), ops.zeros_like(count)
    if season > 1:
        pattern, doubt = _season(values, ages, season, 1 + is_slow)
        values, seasonal = values - pattern[:, (np.arange(length) - length) % season], pattern[:, ahead % season]

    views, unit = [values], GROWTH / ops.maximum(growth, _TINY) * (growth > 0) + (growth <= 0)
    if inputs.logarithmic:  # a trend may add or multiply, so both are tried and averaged
        views.append(ops.where(growth > 0, ops.expm1(ops.clip(values * unit, -20, 20)) / unit, values))
    means, variances = _fitted(ops.stack(views, 2), ages, inputs.steps, is_slow)
    middle = means[:, 0]
    if inputs.logarithmic:
        mixed = (ops.expm1(ops.clip(middle * unit, -20, 20)) + ops.maximum(means[:, 1] * unit, -1)) / 2
        middle = ops.where(growth > 0, ops.log1p(ops.maximum(mixed, -0.999999)) / unit, middle)
    middle = window[:, -1:] + middle + seasonal
    reach = _P90 * ops.sqrt(variances[:, 0] * (1 + doubt) + _TINY)
    usual = ops.stack([middle, middle - reach, middle + reach], 2)
    expected = zero + slow_factor * ops.maximum(middle - zero, 0)
    slow = _with_band_of_counts(expected, window[:, -_RECENT_COUNTS:], is_data[:, -_RECENT_COUNTS:])
    is_shut = _is_shut(ops.equal(window, zero), is_data, season, inputs.steps)
    forecast = ops.where(is_shut[..., None], zero[..., None], ops.where(is_slow[..., None], slow, usual))
    return Smoothed(forecast, is_slow, is_slow | is_shut)


def _sum(x: Node) -> Node:
    return ops.sum(x, 1, keepdims=True)


def _is_slow(is_zero: Node, ages: Node, season: int) -> Node:
    """Whether many values are zero, and not just at the same times of each season, as a shop's are at night."""
    count, is_zero = _sum(ages > 0), ops.astype(is_zero, "float32")
    share = _sum(is_zero * (ages > 0)) / count
    if season == 1:
        return share >= _SLOW_SHARE
    changes = _sum(ops.abs(is_zero[:, season:] - is_zero[:, :-season]) * (ages[:, :-season] > 0))
    return (share >= _SLOW_SHARE) & (changes >= share * (1 - share) * (count - season))  # half of what chance gives


def _by_cycle(x: Node, season: int) -> Node:
    """From (time,) to (cycles, season), with zeros before it. The last cycle is whole."""
    cycles = -(-x.shape[0] // season)
    return ops.reshape(ops.pad(x, ((0, 0), (cycles * season - x.shape[0], 0))), (-1, cycles, season))


def _is_shut(is_zero: Node, is_data: Node, season: int, steps: int) -> Node:
    """The steps ahead whose place in the season has been zero more often than chance would explain, and never else."""
    seen, zeros = (ops.sum(_by_cycle(each * 1.0, season), 1) for each in (is_data, is_data & is_zero))
    is_open = zeros < seen
    chance = (_sum(zeros * is_open) + 1) / (_sum(seen * is_open) + 2)  # of a zero while it is open
    return (~is_open & (seen >= 2) & (seen * ops.log(chance) < np.log(1e-3)))[:, np.arange(steps) % season]


def _season(values: Node, ages: Node, season: int, caution: Node) -> tuple[Node, Node]:
    """The next season's offsets, shrunk by as much as noise explains them; and the variance that their error adds."""
    length, is_data, has_pair = values.shape[0], ages > 0, ages[:, :-season] > 0
    slope = _sum((values[:, season:] - values[:, :-season]) * has_pair) / ops.maximum(_sum(has_pair), 1) / season
    level = (values - slope * np.arange(1 - length, 1)) * is_data
    sums = ops.cumsum(ops.pad(level, ((0, 0), (1, 0))), 1)
    averages, own_ages = (sums[:, season:] - sums[:, :-season]) / season, ages[:, : length + 1 - season]
    averages = ops.where(own_ages > 0, averages, _sum(averages * ops.equal(own_ages, 1)))
    # The moving average is centred, and held at its ends.
    before, after = ((np.arange(length) - shift).clip(0, length - season) for shift in (season // 2, (season - 1) // 2))
    rest, cycles = level - (averages[:, before] + averages[:, after]) / 2, -(-length // season)
    rest = _by_cycle(rest, season)
    weights = _by_cycle(is_data * 1.0, season) * _SEASON_DECAY ** np.arange(cycles)[::-1, None]
    weights = weights / (_sum(weights) + _TINY)
    pattern = _sum(weights * rest)
    own_share = ops.minimum(ops.mean(ops.sum(weights * weights, 1), 1, keepdims=True), 0.6)  # of a value in its offset
    noise = ops.mean(ops.sum(weights * ops.square(rest - pattern), 1), 1, keepdims=True) / (1 - own_share)
    pattern = pattern[:, 0] - ops.mean(pattern[:, 0], 1, keepdims=True)
    rounding = 1e-10 * ops.mean(values * values, 1, keepdims=True)  # a straight line must not get a season from it
    kept = 1 - (caution * noise * own_share + rounding) / (ops.mean(pattern * pattern, 1, keepdims=True) + _TINY)
    kept = ops.maximum(kept, 0) * (ages[:, -1:] >= 2 * season)
    # The errors within the window understate those ahead, since each value has pulled its own offset towards itself.
    return pattern * kept, kept * own_share / (1 - own_share)


def _fitted(values: Node, ages: Node, steps: int, is_slow: Node) -> tuple[Node, Node]:
    """From (time, views) to the forecasts and their variances, both (views, steps)."""
    count, is_data = ages[:, -1:, None], (ages > 0)[..., None]
    times = (ages[..., None] - (count + 1) / 2) * is_data
    slope = ops.sum(times * values, 1) / (ops.sum(times * times, 1) + _TINY) * (count[:, 0] > 2)

    def step(state: tuple[Node, ...], given: tuple[Node, ...]) -> tuple[tuple[Node, ...], None]:
        (level, trend, squares), (value, age) = state, (given[0][..., None], given[1][..., None])
        # Until alpha takes over, the level is the mean so far. That stands in for fitting the first one.
        expected, gain, has_begun = level + _DAMPING * trend, ops.maximum(1 / ops.maximum(age, 1), _ALPHA), age > 1
        error = value - expected
        trend = ops.where(has_begun, _DAMPING * trend + _BETA * error, trend)
        return (expected + gain * error, trend, squares + has_begun * error * error), None

    first = slope[..., None] * _DRIFT
    (level, trend, squares), _ = ops.scan(step, (first * 0, first, first * 0), (values, ages[..., None]))
    relative = squares / (ops.min(squares, 2, keepdims=True) + _TINY)
    scores = _LOG_PRIOR - (count - 1) / 2 * ops.log(ops.clip(relative, 1, 1e20))

    def within(*families: int) -> Node:
        return ops.softmax(scores + np.where(np.isin(_FAMILY, families), 0, _NEVER))

    weights = ops.where(is_slow[..., None], within(_SLOW), (within(_THETA) + within(_LEVEL, _DAMPED)) / 2)
    reaches = np.cumsum(_DAMPING[:, None] ** np.arange(1, steps + 1), 1)  # of the trend, for each setting and step
    means = ops.sum(weights * level, 2, keepdims=True) + (weights * trend) @ reaches
    # An error stays in the level and the trend (Hyndman et al., 2008), and the slope has an error of its own.
    echoes = np.square(_ALPHA[:, None] + _BETA[:, None] * reaches)
    noise = weights * squares / ops.maximum(count - 3, 1)
    variances = noise @ (1 + np.cumsum(echoes, 1) - echoes) + noise @ np.square(_ALPHA[:, None] * reaches) / count
    return means, variances


def _with_band_of_counts(expected: Node, recent: Node, is_data: Node) -> Node:
    """The band lies between values that have recently occurred, and holds the expected value."""
    ordered, count = ops.sort(ops.where(is_data, recent, -_NEVER)), _sum(is_data)
    places = np.arange(recent.shape[0])
    low, high = (_sum(ops.where(ops.equal(ops.floor(share * count), places), ordered, 0)) for share in (0.1001, 0.8999))
    candidates = ops.where(ordered[:, None] >= expected[..., None], ordered[:, None], -_NEVER)
    above = ops.min(candidates, 2)
    high = ops.maximum(high, ops.where(above < -_NEVER / 2, above, expected))
    return ops.stack([expected, ops.minimum(low, expected), high], 2)
