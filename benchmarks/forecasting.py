"""`jitnet bench forecasts`: the end of each series, by jitnet and by statsforecast's AutoETS and AutoTheta."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jitnet.benchmarks.harness.machine import describe_machine, is_installed

from jitnet.core.errors import DataError
from jitnet.core.ranks import ALONE
from jitnet.data.tables.series import filled
from jitnet.runs.config.request import Request
from jitnet.runs.config.schema import Config, checked
from jitnet.runs.folder import plain
from jitnet.runs.forecasts import run as forecasts
from jitnet.runs.forecasts.forecaster import Forecaster
from jitnet.runs.forecasts.problem import problem_of, read_for_forecast, season_for
from jitnet.runs.forecasts.series import Series
from jitnet.runs.recipe import SeriesInputs
from jitnet.runs.resumable_fits import Fits
from jitnet.runs.tables.columns import read_with_spellings

RIVALS = ("AutoETS", "AutoTheta")
_FEWEST_VALUES = 4  # before the end that is held out


def _without_end(series: Series, steps: int) -> Series:
    return replace(series, values=series.values[: series.end - steps], end=series.end - steps)


def _with_jitnet(series: list[Series], inputs: SeriesInputs, config: Config) -> np.ndarray:
    data = problem_of(series, inputs.model_copy(), config, [])
    config, _, trainer = forecasts.complete(Request(config, {}, None, None), data, math.inf, ALONE)
    net, _, _ = forecasts.fitted(Fits(config, math.inf, is_shown=False), data, trainer)
    return Forecaster(net, data.recipe).after_the_ends(data.windows, np.arange(len(series)))


def _last_season(y: np.ndarray, season: int, steps: int) -> np.ndarray:
    middle = y[-season:][np.arange(steps) % min(season, len(y))]
    return np.c_[middle, np.full((steps, 2), np.nan)]


def _with_rival(name: str, y: np.ndarray, season: int, steps: int) -> np.ndarray:
    from statsforecast import models

    try:
        with warnings.catch_warnings(action="ignore"):
            made = getattr(models, name)(season_length=season).forecast(y, steps, level=[80])
    except Exception:  # it raises this very class for a series that it cannot fit
        return np.full((steps, 3), np.nan)
    return np.c_[made["mean"], made["lo-80"], made["hi-80"]]


def _scores(made: np.ndarray, pasts: Sequence[np.ndarray], true: np.ndarray, season: int) -> dict[str, float]:
    """Means over the series that have a forecast, and that have ever changed."""
    changes = [(y[season:] - y[:-season] if len(y) > season else np.diff(y), np.diff(y)) for y in pasts]
    by_season, by_step = np.array([(np.abs(own).mean(), np.sqrt(np.square(one).mean())) for own, one in changes]).T
    is_refused = np.isnan(made[:, 0, 0])
    rows = ~is_refused & (by_season > 0)
    (middle, low, high), true = np.moveaxis(made[rows], 2, 0), true[rows]
    errors = np.abs(middle - true)
    return {
        "mase": float(np.mean(np.nanmean(errors, 1) / by_season[rows])),
        "smape": float(200 * np.nanmean(errors / (np.abs(middle) + np.abs(true) + 1e-300))),
        "rmsse": float(np.mean(np.sqrt(np.nanmean(errors**2, 1)) / by_step[rows])),
        "total": float(middle[~np.isnan(true)].sum() / np.nansum(true)),
        "coverage": math.nan
        if np.isnan(low).all()
        else float(((low <= true) & (true <= high))[~np.isnan(true)].mean()),
        "refused": int(is_refused.sum()),
    }


def run(settings: dict[str, Any], each_alone: bool, say: Callable[[str], None]) -> dict[str, Any]:
    """`settings` are keys of a config. Only the target's own past is used."""
    config = checked(settings, {key: f"--{key.replace('_', '-')}" for key in settings})
    whole, inputs, _ = read_for_forecast(read_with_spellings(config), config, None)
    inputs.table, steps = inputs.table.model_copy(update={"numbers": inputs.table.numbers[:1]}), inputs.steps
    whole = [replace(each, values=each.values[:, :1]) for each in whole if each.end >= steps + _FEWEST_VALUES]
    if not (whole := [each for each in whole if not np.isnan(each.values[each.end - steps - 1, 0])]):
        raise DataError(f"No series has {_FEWEST_VALUES} values before the {steps} that are to be held out.")
    series, true = (
        [_without_end(each, steps) for each in whole],
        np.array([each.values[each.end - steps : each.end, 0] for each in whole]),
    )
    pasts, season = (
        [filled(each.values[:, 0], np.zeros(each.end, int)) for each in series],
        season_for(series, inputs, config),
    )

    def one_by_one(forecast: Callable[..., np.ndarray]) -> np.ndarray:
        return np.array([forecast(y, season, steps) for y in pasts])

    parts = [[each] for each in series] if each_alone else [series]
    engines: dict[str, Callable[[], np.ndarray]] = {
        "jitnet": lambda: np.concatenate([_with_jitnet(part, inputs, config) for part in parts]),
        "last season": functools.partial(one_by_one, _last_season),
    }
    for name in RIVALS if is_installed("statsforecast") else ():
        engines[name] = functools.partial(one_by_one, functools.partial(_with_rival, name))
    results = {}
    for engine, forecast in engines.items():
        say(f"Forecasting {len(series):,} series with {engine}")
        began, made = time.perf_counter(), forecast()
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # there may be no series to score
            results[engine] = _scores(made, pasts, true, season) | {"seconds": time.perf_counter() - began}
    sizes = {"series": len(series), "steps": steps, "season": season, "each_alone": each_alone}
    return {"machine": describe_machine(settings["threads"]), **sizes, "engines": plain(results)}
