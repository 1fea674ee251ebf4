"""From a table to something to train on."""

import math

import numpy as np

from jitnet.core.errors import ArgumentError, DataError
from jitnet.core.registry import suggest
from jitnet.data import splits
from jitnet.data.tables import reading, series
from jitnet.data.tables.cells import plain_number
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.files import TableFile
from jitnet.data.tables.roles import Role, holds_numbers, role_of
from jitnet.data.tables.table import Column, Table, joined
from jitnet.runs import problem
from jitnet.runs.config import Config
from jitnet.runs.problem import Problem
from jitnet.runs.recipe import Recipe
from jitnet.runs.table_notes import NAMES_SHOWN, describe_columns, describe_rows

_FEWEST_ROWS = 5


def table_problem(config: Config) -> Problem:
    style = config.text_style()
    as_text = [each for each in (config.target, config.group) if each is not None]
    is_named = isinstance(config.target, str) and math.isnan(plain_number(config.target))
    table = joined(TableFile(config.data, style, as_text, [str(config.target)] * is_named).pieces())
    if len(table.columns) == 1 and not config.window:
        raise DataError(
            f"{table.source} has just one column. Separate cells with commas, semicolons, tabs or bars; or, to "
            "forecast it, add --window."
        )
    if config.target is None:
        raise ArgumentError(f"Name the column to predict with --target; -1 is the last. {suggest('', table.names)}")
    skipped, name = dict(table.skipped), table[config.target].name
    if not config.window:
        is_missing = _missing_targets(table, config)
        skipped |= {"no target": int(is_missing.sum())}
        table = table.take(~is_missing) if is_missing.any() else table
    if len(table) < _FEWEST_ROWS:
        raise DataError(
            f"{table.source} has {len(table)} rows with a value for {name!r}, and training needs {_FEWEST_ROWS}."
        )
    groups = None if config.group is None else table[config.group].categories(())[0]
    if groups is not None and not config.window:
        groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)  # rows without one have nothing in common
    if config.window and groups is not None:
        table = table.take(order := np.argsort(groups, kind="stable"))
        groups = groups[order]
    y, classes, is_numeric = _read_target(table, config)
    target = problem.class_target(name, y[y >= 0], classes) if classes else None
    roles = _roles(table, config, bool(classes))

    if config.window:
        split = _split_in_time(table, config, y >= 0 if classes else ~np.isnan(y[:, 0]), groups)
        skipped |= {"no target or too few rows before it": len(table) - sum(map(len, split))}
        fitted_on = np.setdiff1d(np.arange(len(table)), split[1])
    else:
        split = problem.split_rows(config, len(table), y if classes else None, groups)
        fitted_on = split[0]
    group = table[config.group].name if config.window and config.group is not None else None
    inputs = TableInputs.fit(
        table, roles, fitted_on, style, window=config.window, horizon=config.horizon or 1, group=group
    )
    if not inputs.width:
        raise DataError(f"{table.source} has no column to learn from. {' '.join(describe_columns(roles, inputs))}")
    x = inputs.matrix(table, style, config.dtype)
    used = np.concatenate(split)
    if config.window:
        inputs.require_time_order(table, style, np.zeros(len(table), int) if groups is None else groups)
        if groups is None:
            _refuse_mixed_series(table, inputs, config)
        x = series.windows_of(x, config.window, inputs.horizon)

    if target:
        recipe = Recipe(inputs=inputs, target=target)
    else:
        last = next((index for index, number in enumerate(inputs.numbers) if number.column == name), None)
        recipe = Recipe(inputs=inputs, target=problem.value_target(name, y[split[0]], last))
        if last is not None:
            recipe.target = problem.value_target(name, (y - recipe.last_values(x))[split[0]], last)

    def describe(row: int) -> tuple[str, str]:
        shown = [column for column in table.columns if column.name in inputs.used][:NAMES_SHOWN]
        return table.place(int(table.records[row])), ", ".join(f"{each.name}: {each.text_at(row)}" for each in shown)

    notes = [
        describe_rows(table, split, skipped, config),
        *problem.describe_target(recipe.target, y[used], config, is_numeric and bool((y[used] % 1 == 0).all())),
        *describe_columns(roles, inputs),
    ]
    if classes and len(spellings := set(table[name].take(y >= 0).texts)) > len(classes):
        notes.append(
            f"Taken as other spellings of those classes: {', '.join(sorted(spellings - set(classes))[:NAMES_SHOWN])}"
        )
    if classes and len(split[1]) and (absent := np.setdiff1d(y[split[0]], y[split[1]])).size:
        notes.append(f"No validation row has the class {classes[absent[0]]}, so the figures say nothing about it.")
    sizes = [len(category.values) for category in inputs.categories]
    first_layer = {"type": "one_hot", "sizes": sizes} if sizes else {"type": "identity"}
    return Problem(x, y, recipe, split, first_layer, notes, describe)


def _target_column(table: Table, config: Config) -> Column:
    assert config.target is not None
    return table[config.target]


def _missing_targets(table: Table, config: Config) -> np.ndarray:
    column, style = _target_column(table, config), config.text_style()
    if config.task != "classification" and _target_holds_numbers(table, config):
        return np.isnan(reading.as_numbers(column, table.decimal, style.missing).values)
    return column.categories(style.missing)[0] < 0


def _target_holds_numbers(table: Table, config: Config) -> bool:
    column = _target_column(table, config)
    if any(table[each] is column for each in config.categorical):
        return False
    if config.task == "regression":
        reading.as_numbers(column, table.decimal, config.text_style().missing).required(
            table, column, "the target's numbers"
        )
        return True
    return holds_numbers(table, column, config.text_style(), "; or, if they are classes, add --task classification")


def _read_target(table: Table, config: Config) -> tuple[np.ndarray, list[str], bool]:
    """Class indices and their names, or values (n, 1) and no names; and whether the column holds numbers."""
    column = _target_column(table, config)
    missing = config.text_style().missing
    if config.task != "classification" and _target_holds_numbers(table, config):
        values = reading.as_numbers(column, table.decimal, missing).values
        if (config.task or problem.task_for_numbers(values[~np.isnan(values)])) == "regression":
            return values[:, None], [], True
        return *problem.sorted_classes(*column.categories(missing)), True
    return *problem.sorted_classes(*column.categories(missing)), False


def _roles(table: Table, config: Config, classifies: bool) -> dict[str, Role]:
    target = _target_column(table, config).name
    chosen = {table[each].name: Role("category") for each in _listed(config.categorical, table)}
    chosen |= {target: Role("category" if classifies else "number")}
    if config.group is not None and table[config.group].name not in chosen:
        chosen[table[config.group].name] = Role("left out", "the group")
    chosen |= {table[each].name: Role("left out", "as asked") for each in _listed(config.drop, table)}
    columns = [table[column.name] if table.names.count(column.name) > 1 else column for column in table.columns]
    return {
        column.name: chosen.get(column.name) or role_of(table, column, config.text_style())
        for column in columns
        if config.window or column.name != target
    }


def _listed(given: list[str | int], table: Table) -> list[str | int]:
    """An entry may list several columns with commas, unless it is a column's name."""
    return [
        part for each in given for part in ([each] if isinstance(each, int) or each in table.names else each.split(","))
    ]


def _split_in_time(table: Table, config: Config, has_target: np.ndarray, groups: np.ndarray | None) -> splits.Split:
    """Each series gives its last rows for validation."""
    needed = (config.window or 0) + (config.horizon or 1) - 1
    before, after = series.positions_in_groups(np.zeros(len(table), int) if groups is None else groups)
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


def _refuse_mixed_series(table: Table, inputs: TableInputs, config: Config) -> None:
    """Where each date comes once for each value of a category, there are several series."""
    for name in list(inputs.date_orders)[:1]:
        dates = np.unique(inputs.dates(table, name, config.text_style()), return_inverse=True)[1]
        for category in inputs.categories if 2 * (dates.max() + 1) <= len(table) else ():
            codes = table[category.column].categories(())[0] + 1
            if len(np.unique(dates * (codes.max() + 1) + codes)) == len(table):
                raise DataError(
                    f"{table.source} has a row for each {name!r} and {category.column!r}, which makes several series. "
                    f"Add --group {category.column!r}, or --drop that column."
                )
