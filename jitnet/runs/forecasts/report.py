"""A forecast's report: the future first, and then the backtest."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from jitnet.data.tables.time_forms import moments_of
from jitnet.runs.forecasts.forecaster import Forecaster
from jitnet.runs.forecasts.series import Series
from jitnet.runs.forecasts.windows import Windows
from jitnet.runs.report import charts
from jitnet.runs.report.page import metrics_table, tag
from jitnet.runs.safe_text import printable

_SERIES_DRAWN = 4
RIVALS = {
    "baseline": "the last value",
    "last_season": "the last season",
    "smoothing": "exponential smoothing alone",
    "linear": "ridge regression",
}


def _some(indices: np.ndarray) -> np.ndarray:
    return np.unique(indices[np.linspace(0, len(indices) - 1, _SERIES_DRAWN).astype(int)]) if len(indices) else indices


def _chart(windows: Windows, series: Series, made: Mapping[int, np.ndarray], target: str) -> Markup:
    clock, times = windows.inputs.table.clock, series.times
    places = np.arange(len(times)) if not clock else moments_of(clock.as_shown(times)) if clock.is_dated else times
    title = printable(f"{target} {series.name}")
    return Markup(
        charts.forecasts(
            places, series.values[: series.end, 0], made, title, printable(clock.column) if clock else "step"
        )
    )


def future(model: Forecaster, windows: Windows) -> list[Any]:
    """A chart for each of a few series, but for those that lack what must be known ahead."""
    drawn = _some(np.flatnonzero([model.has_known_values(each) for each in windows.series]))
    if not len(drawn):
        return [tag("p", "To forecast, add rows for the steps ahead with the columns that are known.")]
    made, name = model.after_the_ends(windows, drawn), model.recipe.target.name
    chosen = [windows.series[index] for index in drawn]
    return [_chart(windows, series, {series.end: each}, name) for series, each in zip(chosen, made, strict=True)]


def past(windows: Windows, origins: np.ndarray, made: np.ndarray, target: str) -> list[Markup]:
    """The last few forecasts of the backtest that do not overlap, for some of the series."""
    steps, drawings = windows.inputs.steps, []
    for index in _some(np.unique(windows.owners[origins])):
        chosen: dict[int, np.ndarray] = {}
        for row in np.flatnonzero(windows.owners[origins] == index)[::-1]:
            start = int(windows.steps[origins[row]])
            if start + steps <= min(chosen, default=np.inf) and len(chosen) < max(4, 100 // steps):
                chosen[start] = windows.in_own_units(made[[row]], origins[[row]])[0]
        drawings.append(_chart(windows, windows.series[index], chosen, target))
    return drawings


def results(metrics: Mapping[str, Any], warnings: list[str]) -> list[Any]:
    labels = {"validation": "Backtest", "test": "Test"} | {key: name.capitalize() for key, name in RIVALS.items()}
    rows = {label: metrics[key] for key, label in labels.items() if key in metrics}
    return [*([metrics_table(rows)] if rows else []), *(tag("p", tag("strong", each)) for each in warnings)]
