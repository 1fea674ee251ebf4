"""A table with a row for each series and a column for each time, as a pivot table has them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data.tables import cells
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.table import Column, Table, joined
from jitnet.data.tables.time_forms import day_of_period, first_of_fiscal_year
from jitnet.runs.config.schema import Config
from jitnet.runs.forecasts.series import MANY_ABSENT

TIME, _VALUE, _ROW = "time", "value", "row"
_DIGITS = re.compile(r"(19|20)\d\d(\.?(0[1-9]|1[0-2])([0-3]\d)?)?")  # a year, perhaps with its month and day
_FEWEST_TIMES = 3
_NO_STEPS = (None, "4 digits", "quarter", "month without a year")  # what may stand beside finer times, as totals do


def _kind_of_time(name: str) -> str | None:
    if _DIGITS.fullmatch(name):
        return f"{len(name)} digits"
    if cells.month_named(name):
        return "month without a year"
    if not math.isnan(day_of_period(name)):
        return "quarter" if "q" in name.lower() else "period"
    days = first_of_fiscal_year(name), *(cells.parse_date(name, order) for order in cells.DATE_ORDERS)
    return None if all(map(math.isnan, days)) else "date"


def time_columns(table: Table) -> list[Column]:
    """Those whose names are times, if there are enough for a wide table. Years or quarters among months are totals."""
    kinds = [_kind_of_time(name) for name in table.names]
    usual, count = max(Counter(filter(None, kinds)).items(), key=lambda each: each[1], default=(None, 0))
    return [each for each, kind in zip(table.columns, kinds, strict=True) if kind == usual and count >= _FEWEST_TIMES]


def _year_column(table: Table) -> Column | None:
    """The one that gives each row's year, where the other columns are months."""
    months = [cells.month_named(each.name) for each in time_columns(table)]
    years = [each for each in table.columns if cells.name_key(each.name) in ("year", "yr") and each.is_plain]
    if not (years and all(months)):
        return None
    if months != sorted(months):
        raise DataError(
            f"The months of {table.source} run across a new year, so {years[0].name!r} does not say which year each is "
            "in. Give each month a column with its year, such as 2023-04, or a row of its own."
        )
    return years[0]


def _is_filled(column: Column) -> np.ndarray:
    return np.asarray(~np.isnan(column.numbers) | (column.codes >= 0))


def as_long(table: Table, groups: Sequence[str], target: str, absent: str | None) -> Table:
    """With the columns `groups`, "time" and `target`. An empty cell gives a row only if `absent` makes it a zero."""
    rows, years, columns = from_python({_ROW: table.records + 1})[0], _year_column(table), time_columns(table)
    keys = [rows if name == _ROW and name not in table.names else replace(table[name], name=name) for name in groups]
    own_kinds = (*_NO_STEPS, _kind_of_time(columns[0].name))
    if other := next((name for name in table.names if _kind_of_time(name) not in own_kinds), None):
        raise DataError(
            f"The columns of {table.source} give times in two ways, {columns[0].name!r} and {other!r}. Write all alike."
        )
    pieces = []
    for place, column in enumerate(columns, 1):
        when: Any = [column.name if math.isnan(number := cells.plain_number(column.name)) else number] * len(table)
        if month := cells.month_named(column.name):
            when = 100 * years.numbers + month if years else [float(place)] * len(table)
        own = [*keys, from_python({TIME: when})[0], replace(column, name=target)]
        pieces.append(replace(table, columns=own, skipped={}))
    by_row = np.arange(len(columns) * len(table)).reshape(len(columns), -1).T.reshape(-1)
    long = replace(joined(pieces), skipped=table.skipped).take(by_row)
    return long if absent == "zero" else long.take(_is_filled(long[target]))


def _ask_about_blanks(table: Table) -> None:
    """A pivot table leaves a cell empty where nothing was sold."""
    columns = time_columns(table)
    is_filled = np.array([_is_filled(each) for each in columns])
    # Before a row's first value and after its last, the item may not have been on sale.
    is_within = np.logical_or.accumulate(is_filled) & np.logical_or.accumulate(is_filled[::-1])[::-1]
    blanks = np.sum(is_within & ~is_filled)
    if blanks >= max(3, MANY_ABSENT * is_within.sum()) and not any((each.numbers == 0).any() for each in columns):
        raise DataError(
            f"In {table.source}, {blanks:,} cells between others are empty, and none has a zero. If nothing was sold "
            "or counted then, add --absent zero. If those values are unknown, add --absent gap."
        )


def unpivoted(table: Table, config: Config) -> tuple[Table, Config] | None:
    """The long table and its config. None unless the table is wide and the target is none of its other columns."""
    times = {column.name for column in time_columns(table)}
    others = [column for column in table.columns if column.name not in times]
    names = {cells.name_key(name) for name in table.names}
    is_new = isinstance(config.target, str) and cells.name_key(config.target) not in names
    is_new &= math.isnan(cells.plain_number(str(config.target)))
    if not times or not (config.target is None or is_new or table[config.target].name in times):
        return None
    years = _year_column(table)
    dropped = {table[each].name for each in config.drop} | ({years.name} if years else set())
    others = [each for each in others if each.name not in dropped and not _kind_of_time(each.name)]
    # Further columns of numbers are totals and the like, unless they come first or are needed to tell rows apart.
    keys = [each.name for each in others if not each.is_plain or each is table.columns[0]]
    first_time = min(map(table.names.index, times))
    for name in (each.name for each in others if each.name not in keys and table.names.index(each.name) < first_time):
        identity = [*keys, *([years.name] if years else [])]
        keys += [name] if len(np.unique(table.groups(identity)[0])) < len(table) else []
    groups = [table[each].name for each in config.groups] or keys or ([] if years else [_ROW])
    target = str(config.target) if is_new else _VALUE
    if not config.absent:
        _ask_about_blanks(table)
    changes = {"target": target, "group": groups or None, "drop": []}
    return as_long(table, groups, target, config.absent), config.model_copy(update=changes)
