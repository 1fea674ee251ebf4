"""The network's inputs and targets, for forecasts from any point of any series."""

import itertools
from collections.abc import Sequence

import numpy as np

from jitnet.data.tables.features import date_part
from jitnet.data.tables.series import filled
from jitnet.runs.forecasts.series import Series
from jitnet.runs.recipe import GROWTH, SeriesInputs

_LARGEST_LOG = 300
_SHORTEST_BREAK = 5  # missing steps
RARE_FOR_OLD_ITEMS = 1e-4  # the chance below which the first zeros are taken to precede a launch


def _without_outliers(values: np.ndarray) -> np.ndarray:
    """Held within a thousand typical deviations of the median, so that a few of them cannot set a series' scale."""
    deviations = np.abs(values - (median := np.nanmedian(values)))
    reach = 1000 * np.median(deviations[deviations > 0]) if (deviations > 0).any() else 0
    return values.clip(median - reach, median + reach)


def _unit_of(values: np.ndarray, season: int) -> float:
    """The mean change over a season, which is also what MASE divides by."""
    for lag in (season, 1):
        if (changes := np.abs(values[lag:] - values[:-lag])[~np.isnan(values[lag:] + values[:-lag])]).any():
            return float(changes.mean())
    return float(np.nanmax(np.abs(values))) or 1.0


def _step_size(values: np.ndarray) -> float:
    """The root mean square of the changes from step to step, which RMSSE divides by."""
    changes = np.diff(values[~np.isnan(values)])
    return float(np.sqrt(np.square(changes).mean())) if changes.any() else _unit_of(values, 1)


def _launch(values: np.ndarray) -> int:
    """Where a new item went on sale: after its first zeros, if chance would hardly put all its sales behind them.

    An item whose zeros come back for a long stretch is seasonal, and not new.
    """
    sales = np.flatnonzero(np.nan_to_num(values))
    if not len(sales) or (values[: sales[0]] != 0).any():
        return 0
    count, earlier = np.flatnonzero(~np.isnan(values))[-1] + 1, np.arange(len(sales))
    if 2 * (np.diff(sales, append=count).max() - 1) >= sales[0]:
        return 0
    return int(sales[0]) if np.prod((count - sales[0] - earlier) / (count - earlier)) < RARE_FOR_OLD_ITEMS else 0


def longest_gap(inputs: SeriesInputs) -> int:
    """The most steps from one value to the next within a stretch."""
    return max(_SHORTEST_BREAK, inputs.learned_window // 2)


class Windows:
    """All the series in one array, each less its level and divided by its unit. An origin is a forecast's first row.

    A series begins anew after a long run of missing values. Before each such stretch lies a window of padding, which
    repeats its first season or its first value.
    """

    def __init__(self, series: Sequence[Series], inputs: SeriesInputs) -> None:
        self.inputs, self.series = inputs, series
        own = [each.values[:, 0] for each in series]
        self._is_logged = np.array([inputs.logarithmic and np.nanmin(each) > 0 for each in own])
        seen = [np.log(each) if is_logged else each for each, is_logged in zip(own, self._is_logged, strict=True)]
        tame = list(map(_without_outliers, seen))
        self._levels = np.array([np.nanmean(each) for each in tame])
        self._units, self.own_units = (
            np.array([_unit_of(each, inputs.season) for each in part]) for part in (tame, own)
        )
        self.step_sizes = np.array([_step_size(each) for each in own])
        parts = [part for index, each in enumerate(seen) for part in self._stretches(index, each)]
        self._values, self.truth, self._times, facts = map(np.concatenate, zip(*parts, strict=True))
        # For each row: its series, its step there, and how many steps of its stretch lie before it and from it on
        self.owners, self.steps, self.history, self.ahead = facts.T
        ends = np.flatnonzero((self.ahead == 0) & (self.steps == np.array([each.end for each in series])[self.owners]))
        self.ends = ends[np.unique(self.owners[ends], return_index=True)[1]]

    def _stretches(self, index: int, target: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        series, window, season, steps = self.series[index], self.inputs.window, self.inputs.season, self.inputs.steps
        values = np.pad(series.values, ((0, steps), (0, 0)), constant_values=np.nan)
        values[: len(target), 0] = (target - self._levels[index]) / self._units[index]
        whole = np.array([filled(column, np.zeros(len(values), int)) for column in values.T]).T
        present = np.flatnonzero(~np.isnan(values[:, 0]))
        present = present[present >= _launch(series.values[:, 0])] if self.inputs.lags else present
        breaks = np.flatnonzero(np.diff(present) > longest_gap(self.inputs))
        parts: list[tuple[np.ndarray, ...]] = []
        for first, last in zip(present[np.r_[0, breaks + 1]], present[np.r_[breaks, -1]], strict=True):
            count, places = last + 1 - first, np.arange(-window, last + 1 - first + steps)
            rows = first + np.where(places < 0, places % season * (count >= season), places)
            truth = np.where((places >= 0) & (places < count), values[rows, 0], np.nan)
            facts = np.array([np.full(len(rows), index), first + places, places, count - places], np.int32).T
            parts.append((whole[rows], truth, series.times[np.minimum(rows, len(series.times) - 1)], facts))
        return parts

    def origins(self, first: np.ndarray | int = 0, stop: np.ndarray | float = np.inf) -> np.ndarray:
        """Those whose steps all lie from `first` to before `stop`, which may be given for each series.

        Padding may be part of a window only where the stretch is short, and never shows what comes after the origin.
        """
        inputs, count = self.inputs, self.history + self.ahead
        first, stop = (np.broadcast_to(each, len(self.series))[self.owners] for each in (first, stop))
        least = np.clip(
            (count - 2 * inputs.steps) // 2, np.where(count >= inputs.season, inputs.season, 1), inputs.learned_window
        )
        is_inside = (self.ahead >= inputs.steps) & (self.steps >= first) & (self.steps + inputs.steps <= stop)
        return np.flatnonzero(is_inside & (self.history >= least) & ~np.isnan(self.truth))

    def past(self, origins: np.ndarray, count: int) -> np.ndarray:
        return self._values[origins[:, None] + np.arange(-count, 0), 0]

    def linear_inputs(self, origins: np.ndarray, length: int) -> np.ndarray:
        """The last values, and a constant through which logarithms can grow at a steady rate."""
        owners = self.owners[origins]
        return np.c_[self.past(origins, length), GROWTH * self._is_logged[owners] / self._units[owners]]

    def future(self, origins: np.ndarray) -> np.ndarray:
        """With what is missing filled in."""
        return self._values[origins[:, None] + np.arange(self.inputs.steps), 0]

    def x(self, origins: np.ndarray, dtype: np.dtype, only_lags: bool = False) -> np.ndarray:
        inputs, rows = self.inputs.without_smoothing() if only_lags else self.inputs, origins[:, None]
        zeros = np.where(self._is_logged, -np.inf, -self._levels / self._units)
        centers = [*(each.center for each in inputs.table.numbers[1:]), *[0] * inputs.covariates][: inputs.covariates]
        spans = [(column, np.arange(-inputs.recent, 0)) for column in range(inputs.covariates)]
        spans += [
            (column, np.arange(inputs.steps))
            for column in range(inputs.covariates)[inputs.covariates - inputs.known_count :]
        ]
        parts = itertools.chain(
            [self.linear_inputs(origins, inputs.window)],
            (np.nan_to_num(self._values[rows + span, 1 + column], nan=centers[column]) for column, span in spans),
            (date_part(self._times[rows], f"{cycle}_{wave}") for cycle in inputs.cycles for wave in ("sin", "cos")),
            [zeros[self.owners[rows]], np.minimum(self.history[rows], inputs.window)] if inputs.lags else [],
        )
        return np.concatenate([part.clip(-1e15, 1e15).astype(dtype) for part in parts], 1)

    def progress(self, origins: np.ndarray) -> np.ndarray:
        return self.steps[origins] / np.array([each.end for each in self.series])[self.owners[origins]]

    def y(self, origins: np.ndarray) -> np.ndarray:
        """(origins, steps), with NaN where the value is missing."""
        return self.truth[origins[:, None] + np.arange(self.inputs.steps)]

    def in_own_units(self, values: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """For an array whose first axis is that of the origins."""
        owners = self.owners[origins]
        seen = values.T * self._units[owners] + self._levels[owners]
        return np.where(self._is_logged[owners], np.exp(np.minimum(seen, _LARGEST_LOG)), seen).T


def thinned(origins: np.ndarray, most: int) -> np.ndarray:
    """At random, since every so many could fall in step with the season."""
    return origins if len(origins) <= most else np.sort(np.random.default_rng(0).choice(origins, most, replace=False))
