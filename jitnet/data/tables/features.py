"""From a table's columns to a network's inputs, with statistics that are fitted on the training rows."""

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pydantic

from jitnet.core.errors import DataError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.data.tables import cells, reading, stand_ins
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import Clock
from jitnet.data.tables.conventions import Conventions
from jitnet.data.tables.files import TableFile
from jitnet.data.tables.roles import Role, is_constant
from jitnet.data.tables.stored import Stored
from jitnet.data.tables.table import Column, Table
from jitnet.storage.files import PathLike

MOST_CATEGORIES = 100
_COLUMNS_AT_ONCE = 8  # one at a time would go through the whole matrix for each
_MOST_EMBEDDED, _FEWEST_USES = 10_000, 3
_ROWS_FOR_QUARTILES = 50_000
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
FARTHEST = 1e6  # in standard deviations, which keeps float32 sums finite


class Number(Stored):
    """(value − center) / scale, with 0 for a missing value. A `flagged` one also gives an input that is 1 if missing.

    For a date, the value is the `part` of d, the days since 1970: d itself, or the sine or cosine of 2π d / period.
    A value is held within its `bounds`. A column whose size differs between series is `relative` to each window.

    The `stand_ins` count as missing. Each of the `flagged_stand_ins` gives one more input, which tells it from the
    column's other missing values. The part "stand_in" is 1 for any of the `stand_ins`, and otherwise 0.
    """

    column: str
    part: str = pydantic.Field(default="number", pattern=r"^(number|stand_in|days|(year|week|day)_(sin|cos))$")
    center: float
    scale: float = pydantic.Field(gt=0)
    flagged: bool = False
    bounds: tuple[float, float] | None = None
    relative: bool = False
    stand_ins: list[float] = pydantic.Field(default_factory=list)
    flagged_stand_ins: list[float] = pydantic.Field(default_factory=list)

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds after scaling."""
        low, high = ((each - self.center) / self.scale for each in self.bounds or (-math.inf, math.inf))
        farthest = FARTHEST**2 if self.relative else FARTHEST
        return max(low, -farthest), min(high, farthest)

    def values(self, given: np.ndarray) -> np.ndarray:
        """From the column's numbers or days, unscaled."""
        if self.part == "stand_in":
            return np.isin(given, self.stand_ins).astype(np.float64)
        return date_part(stand_ins.without(given, self.stand_ins), self.part)


class Category(Stored):
    """The position of the cell among `values`, where None stands for a missing one; −1 for any other."""

    column: str
    values: list[str | None]


class Text(Stored):
    """Free text, which gives this many scores. The model that makes them is stored beside the network's weights."""

    column: str
    scores: int = pydantic.Field(ge=1, le=10_000)


def date_part(days: np.ndarray, part: str) -> np.ndarray:
    period, _, wave = part.partition("_")
    return getattr(np, wave)(2 * math.pi * (days / PERIODS[period] % 1)) if wave else days


def center_and_scale(values: np.ndarray) -> tuple[float, float]:
    present = values[~np.isnan(values)]
    size = np.abs(present).max(initial=0) or 1.0  # so that no square overflows
    if not len(present) or is_constant(present):
        return float(present[0]) if len(present) else 0.0, 1.0
    return float((present / size).mean() * size), float((present / size).std() * size)


def _median_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The spread is that between the quartiles, or half the range if they are equal."""
    present = values[~np.isnan(values)]
    if not len(present) or is_constant(present):
        return center_and_scale(values)
    low, median, high = np.quantile(present[:: 1 + len(present) // _ROWS_FOR_QUARTILES], (0.25, 0.5, 0.75))
    half_range = present.max() / 2 - present.min() / 2
    return float(median), float(high - low if high - low > half_range / FARTHEST else half_range)


def _bounds(values: np.ndarray) -> tuple[float, float] | None:
    """The range, widened on each side by its own width."""
    if np.isnan(values).all():
        return None
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return (2 * low - high, 2 * high - low) if math.isfinite(4 * (abs(low) + abs(high))) else None


def _fit_numbers(
    name: str, given: np.ndarray, role: Role, rows: np.ndarray, is_robust: bool, window: int | None
) -> list[Number]:
    """A column's one number, or the parts of its dates. The first has the flags."""
    values, numbers = stand_ins.without(given, role.stand_ins), []
    for part in _parts_of(values[rows], window) if role.kind == "date" else ["number"]:
        measure = _median_and_spread if is_robust else center_and_scale
        center, scale = (0.0, 0.5**0.5) if "_" in part else measure(values[rows])
        bounds = None if "_" in part or window else _bounds(values)  # a series may grow beyond all that it has been
        numbers.append(
            Number(column=name, part=part, center=center, scale=scale, bounds=bounds, stand_ins=[*role.stand_ins])
        )
    for first in numbers[:1]:
        seen = [value for value in role.stand_ins if value in given[rows]]
        first.flagged = bool(np.isnan(values[rows]).any())
        first.flagged_stand_ins = seen if np.isnan(given[rows]).any() else seen[1:]  # one kind needs no second flag
    return numbers


def _commonest(column: Column, rows: np.ndarray, style: TextStyle, embeds: bool) -> list[str | None]:
    codes, names = column.categories(style.missing)
    counts, values = np.bincount(codes[rows] + 1, minlength=len(names) + 1), [None, *names]
    kept = sorted(np.flatnonzero(counts), key=lambda i: (-counts[i], cells.category_key(values[i] or "")))
    # Rare values are left out of an embedding, so that its row for unseen ones gets trained.
    common = min(_MOST_EMBEDDED, int(np.count_nonzero(counts >= _FEWEST_USES))) if embeds else 0
    return [values[i] for i in kept[: max(MOST_CATEGORIES, common)]]


class TableInputs(Stored):
    """The network's input is the numbers, then the flags, the scores of the texts, and the categories."""

    kind: Literal["table"] = "table"
    columns: list[str]  # of the training file, for matching a file that has no header
    has_header: bool
    decimal: Literal[".", ","]
    missing: tuple[str, ...]
    date_orders: dict[str, str]
    units: dict[str, str]
    numbers: list[Number]
    categories: list[Category]
    texts: list[Text] = pydantic.Field(default_factory=list)
    window: int | None = pydantic.Field(default=None, ge=1)
    horizon: int = pydantic.Field(default=1, ge=1)
    group: str | list[str] | None = None  # of a time series
    clock: Clock | None = None
    fills: bool = False  # whether a series' missing numbers are the last ones before them
    # For each column of dates, the first year that two digits can stand for
    centuries: dict[str, int] = pydantic.Field(default_factory=dict)
    conventions: Conventions = Conventions()

    @classmethod
    def fit(
        cls, table: Table, roles: Mapping[str, Role], rows: np.ndarray, style: TextStyle, *, is_robust: bool = False,
        **fields: Any,
    ) -> "TableInputs":  # fmt: skip
        """`is_robust` scales by quartiles, and keeps enough of a category's values for an embedding."""
        numbers, categories, centuries = [], [], dict[str, int]()
        window = fields.get("window")
        for name, role in roles.items():
            column = table[name]
            if role.kind == "category":
                categories.append(Category(column=name, values=_commonest(column, rows, style, is_robust)))
            elif role.kind == "date":
                days = reading.as_dates(column, role.date_order, style.missing).values
                numbers += _fit_numbers(name, days, role, rows, is_robust, window)
                days = stand_ins.without(days, role.stand_ins)
                if (years := 1970 + days[~np.isnan(days)] / PERIODS["year"]).size and np.ptp(years) < 97:
                    centuries[name] = round((years.min() + years.max()) / 2) - 50
            elif role.kind == "number":
                given = reading.as_numbers(column, table.decimal, style.missing, role.unit).values
                numbers += _fit_numbers(name, given, role, rows, is_robust, window)
                if stand_ins.are_wanted(style):
                    expected = stand_ins.expected_stand_ins(stand_ins.without(given, role.stand_ins))
                    numbers[-1].stand_ins = sorted({*role.stand_ins, *expected})
        return cls(
            columns=table.names,
            has_header=table.has_header,
            decimal=table.decimal,  # type: ignore[arg-type]
            missing=style.missing,
            date_orders={name: role.date_order for name, role in roles.items() if role.kind == "date"},
            units={name: role.unit for name, role in roles.items() if role.unit},
            numbers=numbers,
            categories=categories,
            centuries=centuries,
            conventions=Conventions.of(table),
            **fields,
        )

    @property
    def groups(self) -> list[str]:
        return [self.group] if isinstance(self.group, str) else self.group or []

    @property
    def used(self) -> list[str]:
        names = (
            {each.column for each in self.numbers}
            | {each.column for each in self.categories}
            | {each.column for each in self.texts}
            | {*self.groups, *self.date_orders, *(self.clock.columns if self.clock else ())}
        )
        return [name for name in dict.fromkeys(self.columns) if name in names]

    @property
    def flags(self) -> list[tuple[int, float | None]]:
        """For each flag, the index of its number and the stand-in that it marks, or None for any missing value."""
        missing = [(index, None) for index, each in enumerate(self.numbers) if each.flagged]
        return [*missing, *((i, value) for i, each in enumerate(self.numbers) for value in each.flagged_stand_ins)]

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.flags) + sum(each.scores for each in self.texts) + len(self.categories)

    def _orders(self, target: str) -> list[list[str]]:
        """The columns that a file without names may have."""
        return [self.columns, [name for name in self.columns if name != target], self.used]

    def file(self, path: PathLike, style: TextStyle, target: str, classes: Sequence[str]) -> TableFile:
        """A file to predict from. It keeps the spelling of groups, and of columns with codes such as 1.10."""
        known = {target: classes} | {each.column: each.values for each in self.categories}
        names = [name for name, values in known.items() if any(map(cells.is_fraction_code, filter(None, values)))]
        names += [*self.groups, *(each.column for each in self.texts)]
        positions = [order.index(name) for order in self._orders(target) for name in names if name in order]
        decimal = self.decimal if self.conventions.shows_decimal else None
        return TableFile(path, style, names, self.columns if self.has_header else (), decimal, positions)

    def matched(self, table: Table, target: str) -> Table:
        """The table with its columns named and written as in training."""
        return self.conformed(self._named(table, target), target)

    def conformed(self, table: Table, target: str) -> Table:
        """For a table whose columns have their names."""
        names = {cells.name_key(name): name for name in (*self.used, target)}
        columns = [
            self.conventions.applied(table, column, name, name == target)
            if (name := names.get(cells.name_key(column.name)))
            else column
            for column in table.columns
        ]
        return replace(table, columns=columns)

    def _named(self, table: Table, target: str) -> Table:
        """Without names on either side, the columns go by position."""
        if not table.has_header or not (self.has_header or set(self.used) & set(table.names)):
            names = next((each for each in self._orders(target) if len(each) == len(table.columns)), None)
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
        century = self.centuries.get(name, cells.USUAL_CENTURY)
        return reading.as_dates(column, order, self.missing + style.missing, century).required(table, column, "dates")

    def require_one_date_order(self, table: Table, orders: dict[tuple[str, str], str]) -> None:
        """For a file that is read in pieces, of which one may show another order than training's and another none.

        `orders` remembers those of the earlier pieces.
        """
        for name, usual in self.date_orders.items():
            order = reading.date_order_of(table, table[name], usual)
            if {orders.setdefault((table.source, name), order), order} == set(cells.DATE_ORDERS):
                raise DataError(
                    f"In {table.source}, some dates of {name!r} have the day and the month in another order than in "
                    "training. Say which order the file has with --date-order dmy or --date-order mdy."
                )

    def times(self, table: Table, style: TextStyle) -> np.ndarray:
        assert self.clock
        return self.clock.times(table, replace(style, missing=self.missing + style.missing))

    def _given(self, table: Table, style: TextStyle) -> Iterator[np.ndarray]:
        """For each of the numbers, its column with the stand-ins still in it."""
        name = None
        for number in self.numbers:
            if number.column != name:
                name, column = number.column, table[number.column]
                if number.part == "number":
                    read = reading.as_numbers(
                        column, table.decimal, self.missing + style.missing, self.units.get(name, "")
                    )
                    read = reading.as_truths(column, read) if number.bounds == _bounds(np.arange(2.0)) else read
                    values = read.required(table, column, reading.kind_of(self.units.get(name, "")))
                else:
                    values = self.dates(table, name, style)
            yield values

    def values(self, table: Table, style: TextStyle) -> Iterator[np.ndarray]:
        """Of each of the numbers, unscaled."""
        return map(Number.values, self.numbers, self._given(table, style))

    def _columns(self, table: Table, style: TextStyle, odd: Counter[tuple[str, str]]) -> Iterator[np.ndarray]:
        flags, stand_in_flags, name = [], [], None
        for number, given in zip(self.numbers, self._given(table, style), strict=True):
            values = number.values(given)
            is_missing, scaled = np.isnan(values), (values - number.center) / number.scale
            held = np.clip(scaled, *number.limits)
            flags += [is_missing] if number.flagged else []
            stand_in_flags += [given == value for value in number.flagged_stand_ins]
            if name != number.column:
                is_new = is_missing & ~np.isnan(given) & (not number.flagged)
                odd["stand-ins such as -9999, and taken as missing", number.column] += int(np.count_nonzero(is_new))
                odd["missing", number.column] += int(np.count_nonzero(is_missing & ~is_new))
            odd["far outside the training range", number.column] += int(
                np.count_nonzero((held != scaled) & ~is_missing)
            )
            name = number.column
            yield held if self.fills else np.where(is_missing, 0, held)
        yield from flags + stand_in_flags
        yield from [np.zeros(len(table))] * sum(each.scores for each in self.texts)
        for category in self.categories:
            read = reading.as_indices(table[category.column], category.values, self.missing + style.missing)
            is_missing = read.values == (category.values.index(None) if None in category.values else -1)
            odd["missing", category.column] += int(np.count_nonzero(is_missing & ~read.is_odd))
            odd["unseen or rare in training", category.column] += int(np.count_nonzero(read.is_odd))
            yield read.values

    def matrix(
        self, table: Table, style: TextStyle, dtype: Any, odd: Counter[tuple[str, str]] | None = None
    ) -> np.ndarray:
        """With NaN for what a series is to fill, and zeros for the scores of the texts.

        `odd` counts the unusual cells, by their kind and their column.
        """
        matrix = np.empty((len(table), self.width), dtype)
        columns = self._columns(table, style, Counter() if odd is None else odd)
        for first in range(0, self.width, _COLUMNS_AT_ONCE):
            block = [column.astype(dtype) for column in itertools.islice(columns, _COLUMNS_AT_ONCE)]
            matrix[:, first : first + len(block)] = np.array(block).T
        return matrix

    def places(self) -> dict[str, list[int]]:
        """Where each column lies in the matrix."""
        texts = [each for each in self.texts for _ in range(each.scores)]
        owners = [*self.numbers, *(self.numbers[index] for index, _ in self.flags), *texts, *self.categories]
        found: dict[str, list[int]] = {}
        for place, each in enumerate(owners):
            found.setdefault(each.column, []).append(place)  # type: ignore[attr-defined]
        return found


def _parts_of(days: np.ndarray, window: int | None) -> list[str]:
    """The cycles that the dates go through. A forecast lies beyond all the training dates, so it gets no trend."""
    present = days[~np.isnan(days)]
    span = np.ptp(present) if len(present) else 0
    has_clock = bool((present % 1).any())
    cycles = [name for name, period in PERIODS.items() if span >= period * 0.99 and (name != "day" or has_clock)]
    return ([] if window else ["days"]) + [f"{name}_{wave}" for name in cycles for wave in ("sin", "cos")]
