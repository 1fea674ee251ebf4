"""A table's file, its target and the roles of its other columns, as a config has them."""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from jitnet.core.errors import ArgumentError, DataError
from jitnet.core.registry import suggest
from jitnet.data.tables import reading, stand_ins
from jitnet.data.tables.cells import number_text, plain_number
from jitnet.data.tables.clock import Clock
from jitnet.data.tables.clock_search import find_clock
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.files import TableFile
from jitnet.data.tables.roles import Role, holds_codes, holds_numbers, role_of
from jitnet.data.tables.table import Column, Table, joined
from jitnet.runs import problem
from jitnet.runs.config.schema import Config
from jitnet.runs.safe_text import say


def read_with_spellings(config: Config) -> Table:
    """To keep the text of every number would be slow, so the few files that turn out to need some are read twice."""
    as_text = [each for each in (config.target, *config.groups) if each is not None]
    is_named = isinstance(config.target, str) and math.isnan(plain_number(config.target))
    file = TableFile(config.data, config.text_style(), as_text, [str(config.target)] if is_named else [])
    table = joined(file.pieces(), say)
    chosen = {table[each].name for each in listed([*config.categorical, *config.text], table)}
    coded = [
        column.name
        for column in table.columns
        if (column.name in chosen or not column.is_plain) and (column.numbers[column.codes < 0] % 1 > 0).any()
        if column.name in chosen or reading.as_numbers(column, table.decimal, file.style.missing).is_odd.any()
    ]
    if not coded:
        return table
    del table
    return joined(replace(file, as_text=[*as_text, *coded]).pieces(), say)


def read_table(config: Config, earlier: TableInputs | None = None) -> Table:
    """A resumed run passes its `earlier` inputs, so that the cells mean what they meant when it began."""
    return checked_table(read_with_spellings(config), config, earlier)


def checked_table(table: Table, config: Config, earlier: TableInputs | None) -> Table:
    if len(table.columns) == 1 and not (config.window or config.forecast):
        hint = "Name another with --sheet" if table.remark else "Separate cells with commas, semicolons, tabs or bars"
        raise DataError(f"{table.source} has just one column. {hint}; or, to forecast it, add --forecast STEPS.")
    if config.target is None:
        raise ArgumentError(f"Name the column to predict with --target; -1 is the last. {suggest('', table.names)}")
    if earlier:
        return earlier.conformed(table, target_column(table, config).name)
    return without_stand_in_targets(table, config)


def without_stand_in_targets(table: Table, config: Config) -> Table:
    """With empty cells in their place. No flag can keep what a target meant, so a doubtful one stops the run."""
    column, style = target_column(table, config), config.text_style()
    task = "regression" if config.forecast else config.task
    if task == "classification" or not stand_ins.are_wanted(style):
        return table
    if not _target_holds_numbers(table, config.model_copy(update={"task": task})):
        return table
    values = reading.as_numbers(column, table.decimal, style.missing).values
    found = stand_ins.find_stand_ins(values)
    others = stand_ins.without(values, [each.value for each in found])
    if np.isnan(others).all():
        return table
    if (task or _task_for(column, others, config)) == "classification":  # where 99 may well name a class
        found = [each for each in found if each.is_certain and each.value < 0]
    for value, count, _ in (each for each in found if not each.is_certain):
        raise DataError(
            f"In {table.source}, the target {column.name!r} is {number_text(value)} in {count:,} rows, which stands "
            f"out from its other values ({np.nanmin(others):g} to {np.nanmax(others):g}). If that means a missing "
            f'value, add --missing {number_text(value)}. If it is a real one, add --missing="".'
        )
    emptied = column.with_numbers(np.isin(values, [each.value for each in found]), math.nan)
    found += [stand_ins.StandIn(value, 0, True) for value in stand_ins.expected_stand_ins(others)]
    columns = [emptied if each is column else each for each in table.columns]
    return replace(table, columns=columns, stand_ins={column.name: found})


def _task_for(column: Column, values: np.ndarray, config: Config) -> str:
    if not config.window and holds_codes(column, values):
        return "classification"
    return problem.task_for_numbers(values[~np.isnan(values)])


def clock_of(table: Table, config: Config, roles: dict[str, Role], groups: np.ndarray) -> Clock | None:
    """A column that was left out as an ID may well be the time."""
    target = target_column(table, config).name
    free = {
        name: role for name, role in roles.items() if name != target and role.remark not in ("as asked", "the group")
    }
    may_repeat = config.repeats is not None
    return find_clock(table, free, config.text_style(), groups, every=config.every, may_repeat=may_repeat)


def group_names(table: Table, config: Config) -> str | list[str] | None:
    """As `TableInputs` holds them."""
    names = list(dict.fromkeys(table[each].name for each in config.groups))
    return names[0] if len(names) == 1 else names or None


def target_column(table: Table, config: Config) -> Column:
    assert config.target is not None
    return table[config.target]


def missing_targets(table: Table, config: Config) -> np.ndarray:
    column, style = target_column(table, config), config.text_style()
    if config.task != "classification" and _target_holds_numbers(table, config):
        return np.isnan(reading.as_numbers(column, table.decimal, style.missing).values)
    return column.categories(style.missing)[0] < 0


def _target_holds_numbers(table: Table, config: Config) -> bool:
    column = target_column(table, config)
    if any(table[each] is column for each in config.categorical):
        return False
    if config.task == "regression":
        reading.as_numbers(column, table.decimal, config.text_style().missing).required(
            table, column, "the target's numbers"
        )
        return True
    return holds_numbers(table, column, config.text_style(), "; or, if they are classes, add --task classification")


def read_target(table: Table, config: Config) -> tuple[np.ndarray, list[str], bool]:
    """Class indices and their names, or values (n, 1) and no names; and whether the column holds numbers."""
    column = target_column(table, config)
    missing = config.text_style().missing
    if config.task != "classification" and _target_holds_numbers(table, config):
        values = reading.as_numbers(column, table.decimal, missing).values
        if (config.task or _task_for(column, values, config)) == "regression":
            return values[:, None], [], True
        return *problem.sorted_classes(*column.categories(missing)), True
    return *problem.sorted_classes(*column.categories(missing)), False


def roles_of(table: Table, config: Config, classifies: bool) -> dict[str, Role]:
    target = target_column(table, config).name
    chosen = {table[each].name: Role("category") for each in listed(config.categorical, table)}
    chosen |= {table[each].name: Role("text") for each in listed(config.text, table)}
    emptied = tuple(each.value for each in table.stand_ins.get(target, ()) if each.cells)
    chosen |= {target: Role("category") if classifies else Role("number", stand_ins=emptied)}
    chosen = {table[each].name: Role("left out", "the group") for each in config.groups} | chosen
    chosen |= {table[each].name: Role("left out", "as asked") for each in listed(config.drop, table)}
    columns = [table[column.name] for column in table.columns]  # which refuses two of one name
    is_series = bool(config.window or config.forecast)
    roles = {
        column.name: chosen.get(column.name) or role_of(table, column, config.text_style())
        for column in columns
        if is_series or column.name != target
    }
    return without_text(roles) if is_series else roles


def without_text(roles: dict[str, Role], kept: Container[str] = ()) -> dict[str, Role]:
    left_out = [name for name, role in roles.items() if role.kind == "text" and name not in kept]
    return roles | dict.fromkeys(left_out, Role("left out", "free text"))


def listed(given: list[str | int], table: Table) -> list[str | int]:
    """An entry may list several columns with commas, unless it is a column's name."""
    return [
        part for each in given for part in ([each] if isinstance(each, int) or each in table.names else each.split(","))
    ]
