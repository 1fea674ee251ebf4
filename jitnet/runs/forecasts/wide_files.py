"""A table with a row for each series and a column for each time, as a pivot table has them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitnet.data.tables import cells
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.table import Column, Table, joined
from jitnet.data.tables.time_forms import day_of_period
from jitnet.runs.config.schema import Config

TIME, _VALUE, _ROW = "time", "value", "row"
_DIGITS = re.compile(r"(19|20)\d\d((0[1-9]|1[0-2])([0-3]\d)?)?")  # a year, perhaps with its month and day
_FEWEST_TIMES = 3


def time_columns(table: Table) -> list[Column]:
    """Those whose names are times, if there are enough for a wide table."""

    def is_time(name: str) -> bool:
        days = day_of_period(name), *(cells.parse_date(name, order) for order in cells.DATE_ORDERS)
        return bool(_DIGITS.fullmatch(name)) or not all(map(math.isnan, days))

    found = [column for column in table.columns if is_time(column.name)]
    return found if len(found) >= _FEWEST_TIMES else []


def as_long(table: Table, groups: Sequence[str], target: str) -> Table:
    """With a row for each cell that is not empty, and the columns `groups`, "time" and `target`."""
    rows = from_python({_ROW: table.records + 1})[0]
    keys = [rows if name == _ROW and name not in table.names else replace(table[name], name=name) for name in groups]
    pieces = []
    for column in time_columns(table):
        when = from_python({TIME: [float(column.name) if column.name.isdigit() else column.name]})[0]
        own = [*keys, when.take(np.zeros(len(table), int)), replace(column, name=target)]
        pieces.append(replace(table, columns=own, skipped={}).take(~np.isnan(column.numbers) | (column.codes >= 0)))
    return replace(joined(pieces), skipped=table.skipped)


def unpivoted(table: Table, config: Config) -> tuple[Table, Config] | None:
    """The long table and its config. None unless the table is wide and the target is none of its other columns."""
    times = {column.name for column in time_columns(table)}
    others = [column for column in table.columns if column.name not in times]
    names = {cells.name_key(name) for name in table.names}
    is_new = isinstance(config.target, str) and cells.name_key(config.target) not in names
    is_new &= math.isnan(cells.plain_number(str(config.target)))
    if not times or not (config.target is None or is_new or table[config.target].name in times):
        return None
    dropped = {table[each].name for each in config.drop}
    # Further columns of numbers are totals and the like, unless they come first.
    keys = [
        each.name for each in others if each.name not in dropped and (not each.is_plain or each is table.columns[0])
    ]
    groups = [table[each].name for each in config.groups] or keys or [_ROW]
    target = str(config.target) if is_new else _VALUE
    return as_long(table, groups, target), config.model_copy(update={"target": target, "group": groups, "drop": []})
