"""A trained forecast on raw data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, DataError
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import describe_times
from jitnet.data.tables.table import Table, joined
from jitnet.networks.network import Network
from jitnet.runs.forecasts.series import Series, groups_of, read_series
from jitnet.runs.forecasts.wide_files import as_long, time_columns
from jitnet.runs.forecasts.windows import Windows, thinned
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.predict.examples import parts_of, tables_of
from jitnet.runs.recipe import Recipe, SeriesInputs

MOST_BACKTESTS = 10_000
_NAMES_SHOWN = 5
FEWEST_FOR_A_BAND = 8
_P90 = 1.6  # of a normal distribution, in mean absolute deviations


def reach_of_random_walk(inputs: SeriesInputs) -> np.ndarray:
    """For each step ahead, half the band's width as a share of the prediction."""
    return _P90 * inputs.usual_change * np.sqrt(1 + np.arange(inputs.steps))


def answers(
    net: Network, windows: Windows, origins: np.ndarray, precision: str = "full", *, only_lags: bool = False
) -> np.ndarray:
    """(origins, steps, 3), in the windows' units. With `only_lags`, the network is one without the smoothing."""
    rows = (windows.x(origins[part], net.dtype, only_lags) for part in parts_of(len(origins), (windows.inputs.width,)))
    return np.concatenate([net.predict(x, precision=precision) for x in rows]).astype(np.float64)


def forecast_metrics(windows: Windows, origins: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """For (origins, steps) in the windows' units, or (origins, steps, 3) with a band."""
    y, middle = windows.y(origins), predicted[..., 0] if predicted.ndim == 3 else predicted
    is_there = ~np.isnan(y)
    true, made = (windows.in_own_units(each, origins) for each in (y, middle))
    errors = np.abs(true - made)
    found = {
        "mase": (errors / windows.own_units[windows.owners[origins], None])[is_there].mean(),
        "smape": 200 * (errors / (np.abs(true) + np.abs(made) + 1e-300))[is_there].mean(),
        "rmse": np.sqrt(np.square(errors[is_there]).mean()),
        "mae": errors[is_there].mean(),
        "rmsse": np.sqrt(np.square(errors / windows.step_sizes[windows.owners[origins], None])[is_there].mean()),
    }
    if predicted.ndim == 3:
        found["coverage"] = ((predicted[..., 1] - 1e-5 <= y) & (y <= predicted[..., 2] + 1e-5))[is_there].mean()
    return {name: float(value) for name, value in found.items()}


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


def notes_on_ends(windows: Windows) -> list[str]:
    """On the series that end in a short stretch, or long before the others."""
    inputs, series, notes = windows.inputs, windows.series, []
    if short := [
        series[i].name for i in np.flatnonzero(windows.history[windows.ends] < inputs.learned_window).tolist()
    ]:
        whose = f"{len(short):,} series ({_some_of(short)}) end(s) in" if inputs.table.group else "The series ends in"
        notes.append(
            f"{whose} too short a stretch for the window of {inputs.learned_window} steps, so the forecast is "
            "less sure."
        )
    if clock := inputs.table.clock:
        ends = clock.in_steps(np.array([each.times[each.end - 1] for each in series]))
        behind = np.rint(np.quantile(ends, 0.5, method="higher") - ends)
        unit = "months" if clock.unit.startswith("month") and clock.step == 1 else "steps"
        is_shared = clock.is_dated or min(each.times[0] for each in series) > 1000  # else each may count its own steps
        early = np.flatnonzero((behind >= inputs.steps) & is_shared)
        if ended := [f"{series[i].name} ({behind[i]:,.0f} {unit})" for i in early.tolist()]:
            notes.append(
                f"{len(ended):,} series ended before the others: {_some_of(ended)}. Each is forecast from its own end, "
                "so those dates have passed. If it has sold nothing since, train with --absent zero."
            )
    return notes


def notes_on_times(table: Table, inputs: SeriesInputs, style: TextStyle, hint: str = "") -> list[str]:
    """The first says what the time is."""
    clock, groups = inputs.table.clock, groups_of(table, inputs.table.groups)[0]
    if clock and (inputs.adds_up or inputs.absent == "zero"):
        how = f"; the {inputs.repeats} of each step's rows" if inputs.adds_up else ""
        return [
            f"Time: {clock.describe()}{how}; a step without a row is {'zero' if inputs.absent == 'zero' else 'a gap'}"
        ]
    return describe_times(clock, table, replace(style, missing=inputs.table.missing + style.missing), groups, hint)


@dataclass(frozen=True)
class Forecaster:
    net: Network
    recipe: Recipe
    precision: str = "full"

    @property
    def inputs(self) -> SeriesInputs:
        assert isinstance(self.recipe.inputs, SeriesInputs)
        return self.recipe.inputs

    def windows(self, data: Any, style: TextStyle, remarks: DataNotes) -> Windows:
        """Several files are one table."""
        reader, name = self.inputs.table, self.recipe.target.name
        tables = tables_of(data, reader, self.recipe.target, style)
        if self.inputs.is_wide:
            tables = (
                as_long(each, reader.groups, name, self.inputs.absent) if time_columns(each) else each
                for each in tables
            )
        table = joined(reader.matched(piece, name).with_only(reader.used) for piece in tables)
        remarks.skipped.update(table.skipped)
        series = read_series(table, self.inputs, style, remarks.odd, remarks.notes)
        remarks.notes += notes_on_times(table, self.inputs, style)[1:]
        return Windows(series, self.inputs)

    def forecast(self, data: Any, style: TextStyle, remarks: DataNotes) -> dict[str, np.ndarray]:
        """Columns with a row for each step after each series' end."""
        windows, inputs, columns = self.windows(data, style, remarks), self.inputs, dict[str, np.ndarray]()
        self._require_known(windows, remarks)
        remarks.notes += notes_on_ends(windows)
        made = self.after_the_ends(windows, np.arange(len(windows.series))).reshape(-1, 3)
        taken = {"step", "prediction", "p10", "p90"}

        def own(name: str) -> str:
            return f"{name}_given" if name in taken else name

        for index, name in enumerate(inputs.table.groups):
            columns[own(name)] = np.repeat([each.keys[index] for each in windows.series], inputs.steps)
        columns["step"] = np.tile(np.arange(1, inputs.steps + 1), len(windows.series))
        if clock := inputs.table.clock:
            times = np.concatenate([each.times[each.end : each.end + inputs.steps] for each in windows.series])
            columns["date" if clock.form == "number" and clock.parts else own(clock.column)] = np.array(
                clock.texts(times)
            )
        return columns | dict(zip(("prediction", "p10", "p90"), made.T, strict=True))

    def after_the_ends(self, windows: Windows, chosen: np.ndarray) -> np.ndarray:
        """(series, steps, 3). A series with too few values to show its noise gets a random walk's band at least."""
        ends, inputs = windows.ends[chosen], self.inputs
        made = windows.in_own_units(answers(self.net, windows, ends, self.precision), ends)
        is_new = windows.history[ends] < FEWEST_FOR_A_BAND
        reach = is_new[:, None] * np.abs(made[..., 0]) * reach_of_random_walk(inputs)
        made[..., 1], made[..., 2] = (
            np.minimum(made[..., 1], made[..., 0] - reach),
            np.maximum(made[..., 2], made[..., 0] + reach),
        )
        least = np.array([np.nanmin(windows.series[index].values[:, 0]) for index in chosen])
        has_floor = (least == 0) | ((least > 0) & inputs.never_negative)
        # A slow mover's band lies at values that it has had, but for float32's rounding.
        is_count = np.abs(made - np.rint(made)) < 1e-5 * windows.own_units[chosen, None, None].clip(max=100)
        made = np.where(is_count & (least == 0)[:, None, None], np.rint(made), made)
        return np.maximum(made, np.where(has_floor, 0, -np.inf)[:, None, None])

    def _known_values(self, series: Series) -> np.ndarray:
        return series.values[series.end : series.end + self.inputs.steps, -self.inputs.known_count :]

    def has_known_values(self, series: Series) -> bool:
        ahead = self._known_values(series)
        return not self.inputs.known or (len(ahead) == self.inputs.steps and not np.isnan(ahead).all(0).any())

    def _require_known(self, windows: Windows, remarks: DataNotes) -> None:
        inputs = self.inputs
        for each in windows.series if inputs.known else ():
            if not self.has_known_values(each):
                raise DataError(
                    f"The forecast needs {', '.join(map(repr, inputs.known))} for the {inputs.steps} steps "
                    f"after the end of {repr(each.name) if each.name else 'the series'}. Add those rows, with "
                    f"{self.recipe.target.name!r} left empty."
                )
            remarks.odd["missing", "the known columns' steps ahead"] += int(np.isnan(self._known_values(each)).sum())

    def backtest_origins(self, windows: Windows) -> np.ndarray:
        if not len(origins := thinned(windows.origins(), MOST_BACKTESTS)):
            raise DataError(
                f"No series is long enough to test a forecast of {self.inputs.steps} steps on. Give the history "
                f"too: {self.inputs.learned_window} steps before them."
            )
        return origins

    def evaluate(self, data: Any, style: TextStyle, y: Any, remarks: DataNotes) -> dict[str, float]:
        """Of forecasts from each point of the data that has all their steps after it."""
        if y is not None:
            raise ArgumentError(
                f"A forecast takes its targets from the column {self.recipe.target.name!r}, not from y."
            )
        origins = self.backtest_origins(windows := self.windows(data, style, remarks))
        return forecast_metrics(windows, origins, answers(self.net, windows, origins, self.precision))
