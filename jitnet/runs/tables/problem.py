"""From a table to something to train on."""

from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.core.errors import ConfigError, DataError
from jitnet.data import splits
from jitnet.data.tables import series
from jitnet.data.tables.clock import describe_times, require_order
from jitnet.data.tables.features import TableInputs, Text
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.runs import problem
from jitnet.runs.config.schema import Config
from jitnet.runs.forecasts.scaling import relative_columns, series_weights
from jitnet.runs.predict.examples import rows_before
from jitnet.runs.problem import Problem
from jitnet.runs.recipe import Recipe
from jitnet.runs.tables import notes as table_notes
from jitnet.runs.tables.columns import (
    clock_of,
    group_names,
    missing_targets,
    read_target,
    roles_of,
    target_column,
    without_text,
)
from jitnet.runs.tables.split import TableSplit, split_table
from jitnet.runs.tables.target_scale import with_chosen_scale
from jitnet.runs.tables.text import fit_text, score_count

_FEWEST_ROWS = 5


def table_problem(table: Table, config: Config, earlier: TableInputs | None = None) -> Problem:
    """Each row with a target is a sample. A resumed run passes its `earlier` inputs, which are not fitted again."""
    is_missing = missing_targets(table, config)
    skipped = {**table.skipped, "no target": int(is_missing.sum())}
    read = _Reading(table.take(~is_missing) if is_missing.any() else table, config)
    if earlier:
        read.roles = without_text(read.roles, [each.column for each in earlier.texts])
    chosen = split_table(read.table, read.y, read.roles, config)
    scores = score_count(len(read.classes))
    texts = [Text(column=name, scores=scores) for name, role in read.roles.items() if role.kind == "text"]
    inputs = earlier or read.inputs(chosen.split[0], is_robust=config.model_is("tabular"), texts=texts)
    target = read.class_target or problem.value_target(read.name, read.y[chosen.split[0]])
    x = inputs.matrix(read.table, read.style, config.dtype)
    attachments, notes = fit_text(x, read.table, read.y, inputs, chosen, config)
    data = read.problem(x, Recipe(inputs=inputs, target=target), chosen, skipped)
    return with_chosen_scale(replace(data, attachments=attachments, notes=data.notes + notes), config)


def window_problem(table: Table, config: Config, earlier: TableInputs | None = None) -> Problem:
    """Each sample is the window of rows before a target."""
    assert config.window
    skipped, groups = dict(table.skipped), np.zeros(len(table), int)
    if config.groups:
        groups = table.groups(config.groups)[0]
        table, groups = table.take(order := np.argsort(groups, kind="stable")), groups[order]
    read, horizon = _Reading(table, config), config.horizon or 1
    clock = clock_of(table, config, read.roles, groups)
    if clock:
        require_order(table, clock.column, clock.times(table, read.style), groups)
    has_target, needed = read.y >= 0 if read.classes else ~np.isnan(read.y[:, 0]), config.window + horizon - 1
    split = _split_in_time(table, config, has_target, groups, needed)
    scaling, relative = _scaling(read, config, groups)
    if scaling == "window" and clock and clock.form != "date" and read.roles[clock.column].kind == "number":
        read.roles[clock.column] = Role("left out", "the time")  # a forecast lies beyond all of its values
    group = group_names(table, config)
    fitted_on = np.setdiff1d(np.arange(len(table)), split[1])
    inputs = earlier or read.inputs(
        fitted_on, window=config.window, horizon=horizon, group=group, clock=clock, fills=True
    )
    for number in inputs.numbers:
        if number.column in relative:
            number.center, number.scale, number.relative = 0.0, relative[number.column], True
    last = next((index for index, number in enumerate(inputs.numbers) if number.column == read.name), None)
    rows = inputs.matrix(table, read.style, config.dtype)
    steps = inputs.clock.in_steps(inputs.times(table, read.style)) if inputs.clock else np.zeros(len(table))
    is_whole = rows_before(inputs, rows, groups, steps, last)[0] >= needed
    training, validation = (part[is_whole[part]] for part in split)
    if len(training) < min(_FEWEST_ROWS, len(split[0])):
        raise DataError(
            f"Few rows of {table.source} have {needed} rows before them with no gap. Use a smaller --window."
        )
    x = series.windows_of(rows, config.window, horizon)
    recipe = Recipe(inputs=inputs, target=read.class_target or problem.value_target(read.name, read.y[training], last))
    weights = None
    if last is not None:
        changes = read.y - recipe.last_values(x)
        recipe.target = problem.value_target(read.name, changes[training], last)
        weights = series_weights(read.y[:, 0], changes[:, 0], groups, training) if read.name in relative else None
        if scaling == "window":  # where an output of zero must mean no change, whatever the series' size
            square = np.average(changes[training, 0] ** 2, weights=None if weights is None else weights[training])
            recipe.target.center, recipe.target.scale = [0.0], [float(square**0.5) or 1.0]
    skipped["no target or too few rows before it"] = len(table) - len(training) - len(validation)
    notes = describe_times(clock, table, read.style, groups, "No window reaches across one.")
    if relative:
        notes.append(f"The series differ in size, so each window scales these by itself: {', '.join(relative)}")
    data = read.problem(x, recipe, TableSplit((training, validation), "the last in time", notes), skipped)
    return replace(data, sample_weight=weights, scaling=scaling, progress=_progress(groups))


class _Reading:
    """A table's target, and what its other columns are."""

    def __init__(self, table: Table, config: Config) -> None:
        self.table, self._config, self.style = table, config, config.text_style()
        self.name = target_column(table, config).name
        if len(table) < _FEWEST_ROWS:
            raise DataError(
                f"{table.source} has {len(table)} rows with a value for {self.name!r}, "
                f"and training needs {_FEWEST_ROWS}."
            )
        self.y, self.classes, self._is_numeric = read_target(table, config)
        self.class_target = problem.class_target(self.name, self.y[self.y >= 0], self.classes) if self.classes else None
        self.roles = roles_of(table, config, bool(self.classes))

    def inputs(self, rows: np.ndarray, **options: Any) -> TableInputs:
        inputs = TableInputs.fit(self.table, self.roles, rows, self.style, **options)
        if not inputs.width:
            columns = " ".join(table_notes.describe_columns(self.table, self.roles, inputs))
            raise DataError(f"{self.table.source} has no column to learn from. {columns}")
        return inputs

    def problem(self, x: np.ndarray, recipe: Recipe, chosen: TableSplit, skipped: dict[str, int]) -> Problem:
        split, how, more_notes, folds, backtest, _ = chosen
        table, y, classes, inputs = self.table, self.y, self.classes, recipe.inputs
        assert isinstance(inputs, TableInputs)
        shown, used = [table[name] for name in inputs.used[: table_notes.NAMES_SHOWN]], y[np.concatenate(split)]

        def describe(row: int) -> tuple[str, str]:
            return table.place(int(table.records[row])), ", ".join(
                f"{each.name}: {each.text_at(row)}" for each in shown
            )

        notes = [
            table_notes.describe_rows(table, split, len(folds), how, skipped),
            *problem.describe_target(recipe.target, used, self._config, self._is_numeric and not (used % 1).any()),
            *table_notes.describe_columns(table, self.roles, inputs),
            *more_notes,
        ]
        if classes and len(spellings := set(table[self.name].take(y >= 0).texts)) > len(classes):
            others = ", ".join(sorted(spellings - set(classes))[: table_notes.NAMES_SHOWN])
            notes.append(f"Taken as other spellings of those classes: {others}")
        scored = backtest.later if backtest else split[1]
        if classes and len(scored) and (absent := np.setdiff1d(y[split[0]], y[scored])).size:
            notes.append(f"No validation row has the class {classes[absent[0]]}, so the metrics say nothing about it.")
        sizes = [len(category.values) for category in inputs.categories]
        first_layer = {"type": "one_hot", "sizes": sizes} if sizes else {"type": "identity"}
        return Problem(x, y, recipe, split, first_layer, notes, describe, folds=folds, backtest=backtest)


def _progress(groups: np.ndarray) -> np.ndarray:
    before, after = series.positions_in_groups(groups)
    return before / (before + after + 1)


def _scaling(read: _Reading, config: Config, groups: np.ndarray) -> tuple[str, dict[str, float]]:
    """How windows are scaled, and the relative columns. A user's own model is left alone unless sizes differ."""
    is_stepwise = config.truncate or config.algorithm == "rtrl"
    if is_stepwise and config.scaling == "window":
        raise ConfigError("scaling: window needs a whole window at once, so it cannot go with truncate or RTRL.")
    if is_stepwise or config.scaling == "training":
        return "training", {}
    relative = relative_columns(read.table, read.roles, groups, read.style)
    is_chosen = config.model is None and not config.quick and not read.classes
    return "window" if config.scaling or is_chosen or relative else "training", relative


def _split_in_time(
    table: Table, config: Config, has_target: np.ndarray, groups: np.ndarray, needed: int
) -> splits.Split:
    """Each series gives its last rows for validation."""
    before, after = series.positions_in_groups(groups)
    is_used = has_target & (before >= needed)
    if is_used.sum() < _FEWEST_ROWS:
        raise DataError(
            f"Only {is_used.sum()} rows of {table.source} have a target and {needed} rows before them. Use a smaller "
            "--window."
        )
    is_late = after < problem.validation_fraction(config, int(is_used.sum())) * (before + after + 1 - needed)
    if not (is_used & ~is_late).any():
        raise DataError(f"The series in {table.source} are too short to hold out their ends. Use a smaller --window.")
    return np.flatnonzero(is_used & ~is_late), np.flatnonzero(is_used & is_late)
