"""The season, the window and the linear path, from the data."""

from collections.abc import Sequence

import numpy as np

from jitnet.data.tables.clock import Clock
from jitnet.runs.forecasts import scaling
from jitnet.runs.forecasts.forecaster import forecast_metrics
from jitnet.runs.forecasts.series import Series
from jitnet.runs.forecasts.windows import Windows, thinned
from jitnet.runs.tables import linear

_LONGEST_SEASON = 400
_LONGEST_WINDOW = 720
_USUAL_SEASONS = [4, 7, 12, 24, 52]  # of series without dates
_FEWEST_VALUES, _UNKNOWN_CHANGE = 8, 0.1
_SERIES_TRIED = 200
_ORIGINS_FOR_RIDGE = 10_000


def _autocorrelations(series: Sequence[Series]) -> tuple[np.ndarray, int]:
    """Of the changes from step to step, so that a trend does not count; and the number of changes."""
    sums, total = np.zeros(_LONGEST_SEASON + 2), 0
    for each in series[:: 1 + len(series) // _SERIES_TRIED]:
        changes = np.diff(each.values[: each.end, 0])[-20_000:]
        if len(present := changes[~np.isnan(changes)]) > 3 and present.std():
            changes = np.clip(np.nan_to_num(changes - present.mean()) / present.std(), -4, 4)
            products = np.fft.irfft(np.abs(np.fft.rfft(changes, 2 * len(changes))) ** 2)[
                : min(len(sums), len(changes) // 2 + 2)
            ]
            sums[: len(products)] += products
            total += len(present)
    return sums / (sums[0] or 1), total


def _calendar_seasons(clock: Clock | None) -> list[int]:
    if not clock or not clock.is_dated:
        return []
    if clock.calendar:
        return [round(each / clock.step) for each in clock.calendar.seasons if each > clock.step]
    within_day = 1 if clock.step * _LONGEST_SEASON >= 1 else 1 / 24  # a day's pattern includes that of each hour
    periods = {"plain": (within_day, 7, 364), "weekday": (clock.weekdays.count("1"),)}.get(clock.unit, (12,))
    return [
        round(count) for period in periods if (count := period / clock.step) > 1.5 and abs(count - round(count)) < 0.01
    ]


def _shut_share(series: Sequence[Series], season: int) -> float:
    """Of the places in the season, those that have been zero in each of at least three cycles."""
    cycles = [each.values[each.end % season : each.end, 0].reshape(-1, season) for each in series[:_SERIES_TRIED]]
    return float(np.mean([(each == 0).all(0).mean() * (len(each) >= 3) for each in cycles]))


def season_of(series: Sequence[Series], clock: Clock | None) -> int:
    """The shortest strong peak of the autocorrelation, or 1. One that the calendar expects needs less evidence.

    Failing both, it is the calendar's first that the data goes through twice. Smoothing takes only what it finds of it.
    """
    found, count = _autocorrelations(series)
    peaks = [lag for lag in range(2, len(found) - 1) if found[lag - 1] < found[lag] >= found[lag + 1]]
    noise, highest = max(count, 1) ** -0.5, max((found[lag] for lag in peaks), default=0)
    calendar = _calendar_seasons(clock)
    usual, least = calendar, max(2 * noise, highest / 2)
    if not (clock and clock.is_dated):
        usual, least = _USUAL_SEASONS, max(3 * noise, 0.8 * highest)
    expected = (lag for lag in usual if lag in peaks and found[lag] > max(0.04, least))
    possible = [lag for lag in calendar if 2 * lag <= max(each.end for each in series) and lag <= _LONGEST_SEASON]
    strong = (lag for lag in peaks if found[lag] > max(0.15, 4 * noise, 0.8 * highest))
    own = next(expected, None) or next((lag for lag in strong if not possible or possible[0] % lag), None)
    season = own or next(iter(possible), 1)
    # A shop that is shut on Sundays needs the week, although the day is the stronger pattern.
    longer = (lag for lag in possible if lag > season and lag % season == 0)
    return next((lag for lag in longer if _shut_share(series, lag) > _shut_share(series, season) + 0.02), season)


def usual_change(series: Sequence[Series]) -> float:
    present = [each.values[~np.isnan(each.values[:, 0]), 0] for each in series]
    shares = [np.abs(np.diff(each)).mean() / np.abs(each).mean() for each in present if np.ptp(each)]
    return float(max(np.median(shares or [0]), _UNKNOWN_CHANGE if sum(map(len, present)) < _FEWEST_VALUES else 0))


def smoothing_window(series: Sequence[Series], season: int) -> int:
    """The longest series, within limits that leave room for a short one to grow."""
    return int(np.clip(max(each.end for each in series), max(32, 3 * season), max(200, min(14 * season, 1200))))


def window_lengths(series: Sequence[Series], season: int, steps: int) -> list[int]:
    """Those worth trying, from the shortest."""
    lengths = [season * count + 1 for count in (1, 2, 3, 7, 14)] if season > 1 else []
    lengths += [length for length in (4, 8, 16, 32, 64, 128, 256) if season == 1 or length > 15 * season]
    most = min(_LONGEST_WINDOW, 0.45 * (np.median([each.end for each in series]) - steps))
    return [length for length in lengths if length <= most] or [max(2, season + 1)]


def _ridge(windows: Windows, origins: np.ndarray, length: int) -> tuple[np.ndarray, float]:
    """Weights for `linear_inputs` that use the last `length` values, and their error on the late origins."""
    origins, inputs = thinned(origins, len(linear.affordable(origins, length, _ORIGINS_FOR_RIDGE))), windows.inputs
    x, y = windows.linear_inputs(origins, length), windows.future(origins)
    weights, error = scaling.ridge_around_level(x, y, length, inputs.season, windows.progress(origins))
    return np.pad(weights, ((inputs.learned_window - length, 0), (0, 0))), error


def linear_path(windows: Windows, origins: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Ridge regression from `linear_inputs` to all the steps: the mean of one for each length."""
    return np.mean([_ridge(windows, origins, length)[0] for length in lengths], 0)


def doubt(windows: Windows, origins: np.ndarray) -> float:
    """Roughly the relative difference between two errors on these origins that chance would explain."""
    spans = np.minimum(np.diff(origins, append=origins[-1] + windows.inputs.steps), windows.inputs.steps)
    forecasts = spans.sum() / windows.inputs.steps  # that do not overlap
    return 0.3 / forecasts**0.5 + 2 / forecasts**2


def best_lengths(windows: Windows, origins: np.ndarray, lengths: Sequence[int]) -> list[int]:
    """All that the late origins cannot tell from the best."""
    errors = [_ridge(windows, origins, length)[1] for length in lengths]
    late = origins[is_late] if (is_late := scaling.is_late(windows.progress(origins))).any() else origins
    return [
        each for each, error in zip(lengths, errors, strict=True) if error <= min(errors) * (1 + doubt(windows, late))
    ]


def suits_logarithms(plain: Windows, logged: Windows, origins: np.ndarray) -> bool:
    """Unless the linear path is plainly worse with them on the late origins, by the mean of MASE and sMAPE in ratio."""
    if not (is_late := scaling.is_late(plain.progress(origins))).any():
        return True
    late, errors = thinned(origins[is_late], _ORIGINS_FOR_RIDGE), []
    for windows in (plain, logged):
        weights, _ = _ridge(windows, origins[~is_late], windows.inputs.window)
        found = forecast_metrics(windows, late, windows.linear_inputs(late, windows.inputs.window) @ weights)
        errors.append((found["mase"] * found["smape"]) ** 0.5)
    return errors[1] <= errors[0] * (1 + doubt(plain, late))
