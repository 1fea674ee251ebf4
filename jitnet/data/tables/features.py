"""From a table's columns to a network's inputs, with figures that are fitted on the training rows."""

import difflib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pydantic

from jitnet.core.errors import DataError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.data.tables import cells, reading, series
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table, position_of

MOST_CATEGORIES = 100
_COLUMNS_AT_ONCE = 8  # one at a time would go through the whole matrix for each
_NAMES_A_TIME = re.compile(r"year|date|time|timestamp|period|step", re.IGNORECASE)
_PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
FARTHEST = 1e6  # in standard deviations, which keeps float32 sums finite


class Stored(pydantic.BaseModel):
    """A part of a model file."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class Number(Stored):
    """(value − center) / scale, with 0 for a missing value. A `flagged` one also gives an input that is 1 if missing.

    For a date, the value is the `part` of d, the days since 1970: d itself, or the sine or cosine of 2π d / period.
    """

    column: str
    part: str = pydantic.Field(default="number", pattern=r"^(number|days|(year|week|day)_(sin|cos))$")
    center: float
    scale: float = pydantic.Field(gt=0)
    flagged: bool = False


class Category(Stored):
    """The position of the cell among `values`, where None stands for a missing one; −1 for any other."""

    column: str
    values: list[str | None]


def _date_part(days: np.ndarray, part: str) -> np.ndarray:
    period, _, wave = part.partition("_")
    return getattr(np, wave)(2 * math.pi * (days / _PERIODS[period] % 1)) if wave else days


def center_and_scale(values: np.ndarray) -> tuple[float, float]:
    present = values[~np.isnan(values)]
    size = np.abs(present).max(initial=0) or 1.0  # so that no square overflows
    if not len(present) or present.min() == present.max():
        return float(present[0]) if len(present) else 0.0, 1.0
    return float((present / size).mean() * size), float((present / size).std() * size)


class TableInputs(Stored):
    """The network's input is the numbers, then the flags, then the categories."""

    kind: Literal["table"] = "table"
    columns: list[str]  # of the training file, for matching a file that has no header
    has_header: bool
    decimal: Literal[".", ","]
    missing: tuple[str, ...]
    date_orders: dict[str, str]
    units: dict[str, str]
    numbers: list[Number]
    categories: list[Category]
    window: int | None = pydantic.Field(default=None, ge=1)
    horizon: int = pydantic.Field(default=1, ge=1)
    group: str | None = None  # of a time series

    @classmethod
    def fit(
        cls, table: Table, roles: Mapping[str, Role], rows: np.ndarray, style: TextStyle, **in_time: Any
    ) -> "TableInputs":
        numbers, categories = [], []
        for name, role in roles.items():
            column = table[name]
            if role.kind == "category":
                codes, names = column.categories(style.missing)
                counts = np.bincount(codes[rows] + 1, minlength=len(names) + 1)
                values = [None, *names]
                kept = sorted(np.flatnonzero(counts), key=lambda i: (-counts[i], cells.category_key(values[i] or "")))
                categories.append(Category(column=name, values=[values[i] for i in kept[:MOST_CATEGORIES]]))
            elif role.kind != "left out":
                is_date = role.kind == "date"
                read = (
                    reading.as_dates(column, role.date_order, style.missing)
                    if is_date
                    else reading.as_numbers(column, table.decimal, style.missing, role.unit)
                )
                own = read.values[rows]
                for index, part in enumerate(_parts_of(own, in_time.get("window")) if is_date else ["number"]):
                    center, scale = (0.0, 0.5**0.5) if "_" in part else center_and_scale(own)
                    flagged = not index and bool(np.isnan(own).any())
                    numbers.append(Number(column=name, part=part, center=center, scale=scale, flagged=flagged))
        return cls(
            columns=table.names,
            has_header=table.has_header,
            decimal=table.decimal,  # type: ignore[arg-type]
            missing=style.missing,
            date_orders={name: role.date_order for name, role in roles.items() if role.kind == "date"},
            units={name: role.unit for name, role in roles.items() if role.unit},
            numbers=numbers,
            categories=categories,
            **in_time,
        )

    @property
    def used(self) -> list[str]:
        names = (
            {each.column for each in self.numbers}
            | {each.column for each in self.categories}
            | {self.group, *self.date_orders}
        )
        return [name for name in dict.fromkeys(self.columns) if name in names]

    @property
    def width(self) -> int:
        return len(self.numbers) + sum(each.flagged for each in self.numbers) + len(self.categories)

    def matched(self, table: Table, target: str) -> Table:
        """The table with its columns named as in training. Without names on either side, they go by position."""
        if not table.has_header or not (self.has_header or set(self.used) & set(table.names)):
            choices = (self.columns, [name for name in self.columns if name != target], self.used)
            names = next((each for each in choices if len(each) == len(table.columns)), None)
            if names is None:
                raise DataError(
                    f"{table.source} has {len(table.columns)} columns that cannot be matched by name. By position, the "
                    f"model takes {len(self.columns)}, or {len(self.columns) - 1} without the target."
                )
            return replace(
                table, columns=[replace(column, name=name) for column, name in zip(table.columns, names, strict=True)]
            )
        keys = set(map(cells.name_key, table.names))
        if lacking := [name for name in self.used if cells.name_key(name) not in keys]:
            others = [name for name in table.names if name not in self.columns]
            near = f" {suggest(lacking[0], others)}" if others and difflib.get_close_matches(lacking[0], others) else ""
            raise UnknownNameError(
                f"{table.source} lacks columns that the model needs: {', '.join(map(repr, lacking))}.{near}"
            )
        return table

    def dates(self, table: Table, name: str, style: TextStyle) -> np.ndarray:
        column = table[name]
        order = style.date_order or reading.date_order_of(table, column, self.date_orders[name])
        return reading.as_dates(column, order, self.missing + style.missing).required(table, column, "dates")

    def require_time_order(self, table: Table, style: TextStyle, groups: np.ndarray) -> None:
        """By the first column of dates; or else by one of numbers that is named like a time and only ever falls."""
        for name in self.date_orders:
            days = self.dates(table, name, style)
            is_just_a_clock = not ((days < 0) | (days >= 1)).any()
            if not is_just_a_clock:
                return series.require_time_order(table, name, days, groups)
        for name in (each.column for each in self.numbers if _NAMES_A_TIME.fullmatch(each.column)):
            if (np.diff(times := table[name].numbers) <= 0).all():
                series.require_time_order(table, name, times, groups)
        return None

    def _values(self, table: Table, style: TextStyle) -> Iterator[np.ndarray]:
        name, positions = None, {name: index for index, name in enumerate(table.names)}
        for number in self.numbers:
            if number.column != name:
                name = number.column
                is_known = len(positions) == len(table.columns) and name in positions  # spares a search for each
                column = table.columns[positions[name] if is_known else position_of(name, table.names, table.source)]
                if number.part == "number":
                    values = reading.as_numbers(
                        column, table.decimal, self.missing + style.missing, self.units.get(name, "")
                    ).required(table, column, "numbers")
                else:
                    values = self.dates(table, name, style)
            yield _date_part(values, number.part)

    def _columns(self, table: Table, style: TextStyle) -> Iterator[np.ndarray]:
        flags = []
        for number, values in zip(self.numbers, self._values(table, style), strict=True):
            is_missing = np.isnan(values)
            flags += [is_missing] * number.flagged
            yield np.where(is_missing, 0, np.clip((values - number.center) / number.scale, -FARTHEST, FARTHEST))
        yield from flags
        for category in self.categories:
            yield reading.as_indices(table[category.column], category.values, self.missing + style.missing).values

    def matrix(self, table: Table, style: TextStyle, dtype: Any) -> np.ndarray:
        matrix = np.empty((len(table), self.width), dtype)
        columns = self._columns(table, style)
        for first in range(0, self.width, _COLUMNS_AT_ONCE):
            block = [column.astype(dtype) for column in itertools.islice(columns, _COLUMNS_AT_ONCE)]
            matrix[:, first : first + len(block)] = np.array(block).T
        return matrix


def _parts_of(days: np.ndarray, window: int | None) -> list[str]:
    """The cycles that the dates go through. A forecast lies beyond all the training dates, so it gets no trend."""
    present = days[~np.isnan(days)]
    span = np.ptp(present) if len(present) else 0
    has_clock = bool((present % 1).any())
    cycles = [name for name, period in _PERIODS.items() if span >= period * 0.99 and (name != "day" or has_clock)]
    return ["days"] * (not window) + [f"{name}_{wave}" for name in cycles for wave in ("sin", "cos")]
