"""A trained forecast on raw data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, DataError
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import describe_times
from jitnet.data.tables.table import joined
from jitnet.networks.network import Network
from jitnet.runs.forecasts.series import groups_of, read_series
from jitnet.runs.forecasts.windows import Windows, thinned
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.predict.examples import parts_of, tables_of
from jitnet.runs.recipe import Recipe, SeriesInputs

MOST_BACKTESTS = 10_000
_NAMES_SHOWN = 5
_FEWEST_FOR_A_BAND = 8
_P90 = 1.6  # of a normal distribution, in mean absolute deviations


def answers(net: Network, windows: Windows, origins: np.ndarray, precision: str = "full") -> np.ndarray:
    """(origins, steps, 3), in the windows' units."""
    parts = parts_of(len(origins), (windows.inputs.width,))
    return np.concatenate(
        [net.predict(windows.x(origins[part], net.dtype), precision=precision) for part in parts]
    ).astype(np.float64)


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
    }
    if predicted.ndim == 3:
        found["coverage"] = ((predicted[..., 1] <= y) & (y <= predicted[..., 2]))[is_there].mean()
    return {name: float(value) for name, value in found.items()}


def note_on_short_series(windows: Windows) -> list[str]:
    short = [
        each.name
        for each, end in zip(windows.series, windows.ends, strict=True)
        if windows.history[end] < windows.inputs.window
    ]
    names = ", ".join(short[:_NAMES_SHOWN]) + (", ..." if len(short) > _NAMES_SHOWN else "")
    whose = f"{len(short):,} series ({names}) end(s) in" if windows.inputs.table.group else "The series ends in"
    note = f"{whose} too short a stretch for the window of {windows.inputs.window} steps, so the forecast is less sure."
    return [note] if short else []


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
        pieces = (reader.matched(piece, name) for piece in tables_of(data, reader, self.recipe.target, style))
        table = joined(piece.with_only(reader.used) for piece in pieces)
        remarks.skipped.update(table.skipped)
        series, groups = read_series(table, self.inputs, style, remarks.odd), groups_of(table, reader.group)[0]
        remarks.notes += describe_times(
            reader.clock, table, replace(style, missing=reader.missing + style.missing), groups, ""
        )[1:]
        return Windows(series, self.inputs)

    def forecast(self, data: Any, style: TextStyle, remarks: DataNotes) -> dict[str, np.ndarray]:
        """Columns with a row for each step after each series' end."""
        windows, inputs, columns = self.windows(data, style, remarks), self.inputs, dict[str, np.ndarray]()
        self._require_known(windows, remarks)
        remarks.notes += note_on_short_series(windows)
        made = self._after_the_ends(windows).reshape(-1, 3)
        taken = {"step", "prediction", "p10", "p90"}

        def own(name: str) -> str:
            return f"{name}_given" if name in taken else name

        if inputs.table.group:
            columns[own(inputs.table.group)] = np.repeat([each.name for each in windows.series], inputs.steps)
        columns["step"] = np.tile(np.arange(1, inputs.steps + 1), len(windows.series))
        if clock := inputs.table.clock:
            times = np.concatenate([each.times[each.end : each.end + inputs.steps] for each in windows.series])
            columns["date" if clock.form == "number" and clock.parts else own(clock.column)] = np.array(
                clock.texts(times)
            )
        return columns | dict(zip(("prediction", "p10", "p90"), made.T, strict=True))

    def _after_the_ends(self, windows: Windows) -> np.ndarray:
        """(series, steps, 3). A series with too few values to show its noise gets a random walk's band at least."""
        made, inputs = (
            windows.in_own_units(answers(self.net, windows, windows.ends, self.precision), windows.ends),
            self.inputs,
        )
        is_new = windows.history[windows.ends] < _FEWEST_FOR_A_BAND
        reach = (
            is_new[:, None] * np.abs(made[..., 0]) * _P90 * inputs.usual_change * np.sqrt(1 + np.arange(inputs.steps))
        )
        made[..., 1], made[..., 2] = (
            np.minimum(made[..., 1], made[..., 0] - reach),
            np.maximum(made[..., 2], made[..., 0] + reach),
        )
        least = np.array([np.nanmin(each.values[:, 0]) for each in windows.series])
        has_floor = (least == 0) | ((least > 0) & inputs.never_negative)
        return np.maximum(made, np.where(has_floor, 0, -np.inf)[:, None, None])

    def _require_known(self, windows: Windows, remarks: DataNotes) -> None:
        inputs = self.inputs
        for each in windows.series if inputs.known else ():
            ahead = each.values[each.end : each.end + inputs.steps, -inputs.known_count :]
            if len(ahead) < inputs.steps or np.isnan(ahead).all(0).any():
                raise DataError(
                    f"The forecast needs {', '.join(map(repr, inputs.known))} for the {inputs.steps} steps "
                    f"after the end of {repr(each.name) if each.name else 'the series'}. Add those rows, with "
                    f"{self.recipe.target.name!r} left empty."
                )
            remarks.odd["missing", "the known columns' steps ahead"] += int(np.count_nonzero(np.isnan(ahead)))

    def backtest_origins(self, windows: Windows) -> np.ndarray:
        if not len(origins := thinned(windows.origins(), MOST_BACKTESTS)):
            raise DataError(
                f"No series is long enough to test a forecast of {self.inputs.steps} steps on. Give the history "
                f"too: {self.inputs.window} steps before them."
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
