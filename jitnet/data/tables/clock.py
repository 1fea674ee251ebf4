"""The time of each row of a series: which columns give it, in what form, and how far apart the rows lie."""

import re
from typing import Any, Literal

import numpy as np
import pydantic

from jitnet.core.errors import DataError
from jitnet.data.tables import cells, reading, zones
from jitnet.data.tables.calendars import MONDAY, Calendar, months_of
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.stored import Stored
from jitnet.data.tables.table import Column, Table
from jitnet.data.tables.time_forms import (
    TICKS,
    day_of_period,
    days_of,
    first_of_fiscal_year,
    from_numbers,
    moments_of,
    monday_of,
)

DOTTED_TIME = re.compile(r"([01]?\d|2[0-4])\.([0-5]\d)\.([0-5]\d)")
TimePart = Literal["quarter", "month", "week", "day", "hour", "minute", "clock"]


class Clock(Stored):
    """A time is in days since 1970, unless it is a plain number. A series goes `step` of its `unit` at a time.

    `parts` are columns that refine the first, such as the hour beside a date. More than `longest` steps are a gap.
    A `calendar` takes the place of the unit. With a `zone`, times are in UTC.
    """

    column: str
    form: Literal[
        "date", "period", "fiscal", "number", "yyyymmdd", "yyyymm", "yyyyww", "yyyy.mm", "mm.yyyy", "yyyy.q", "yyyy.h",
        "serial", "unix", "unix_ms", "unix_us", "unix_ns",
    ]  # fmt: skip
    order: str = "dmy"
    parts: dict[str, TimePart] = pydantic.Field(default_factory=dict)
    unit: Literal["plain", "weekday", "month", "month_end"] = "plain"
    weekdays: str = pydantic.Field(default="1111100", pattern="^0*1[01]*$", min_length=7, max_length=7)  # from Monday
    step: float = pydantic.Field(default=1, gt=0)
    longest: float = pydantic.Field(default=1.5, gt=0)
    calendar: Calendar | None = None
    zone: str | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column, *self.parts]

    @property
    def is_dated(self) -> bool:
        return self.form not in ("number", "fiscal") or bool(self.parts)

    def times(self, table: Table, style: TextStyle) -> np.ndarray:
        def numbers(name: str) -> np.ndarray:
            if self.parts.get(name) == "month" and holds_month_names(table[name]):
                return table[name].each_text(cells.month_named, np.nan)
            return reading.as_numbers(table[name], table.decimal, style.missing).required(table, table[name], "numbers")

        column = table[self.column]
        if self.form == "date":
            order = style.date_order or reading.date_order_of(table, column, self.order)
            times = reading.as_dates(column, order, style.missing).required(table, column, "dates")
            times = zones.in_utc(times, column, self.zone) if self.zone else times
        elif self.form in ("period", "fiscal"):
            times = column.each_text(day_of_period if self.form == "period" else first_of_fiscal_year, np.nan)
            reading.Reading(times, np.isnan(times) & (column.codes >= 0)).required(table, column, "periods")
        else:
            times = from_numbers(self.form, values := numbers(self.column))
            reading.Reading(times, np.isnan(times) & ~np.isnan(values)).required(table, column, "dates")
        parts = {
            part: times_of_day(table[name], style) if part == "clock" else numbers(name)
            for name, part in self.parts.items()
        }
        if "week" in parts:
            times = monday_of(times, parts["week"])
        elif self.form == "number" and parts:
            times = days_of(times, parts.get("month", 3 * parts.get("quarter", 1) - 2), parts.get("day", 1))
        return times + parts.get("hour", 0) / 24 + parts.get("minute", 0) / 1440 + parts.get("clock", 0)

    def in_steps(self, times: np.ndarray) -> np.ndarray:
        """Only differences between these have a meaning."""
        if self.calendar:
            return np.where(np.isnan(times), np.nan, self.calendar.steps_of(np.nan_to_num(times)) / self.step)
        if self.unit == "plain":
            return times / self.step
        moments = moments_of(np.nan_to_num(times))
        if self.unit == "weekday":
            counted = np.busday_count("1970-01-01", moments.astype("M8[D]"), self.weekdays)
        else:
            counted = moments.astype("M8[M]").astype(np.int64)
        return np.where(np.isnan(times), np.nan, counted / self.step)

    def moved(self, time: float, steps: np.ndarray) -> np.ndarray:
        """The times that lie these whole numbers of steps after one."""
        if self.calendar:
            dates = self.calendar.times_of(
                int(self.calendar.steps_of(np.array([time]))[0] // 1) + steps * round(self.step)
            )
            return dates if self.calendar.rule == "week" else dates + time % 1
        if self.unit == "plain":
            return time + steps * self.step
        day, units = np.datetime64(int(time // 1), "D"), np.rint(steps * self.step).astype(np.int64)
        if self.unit == "weekday":
            return np.busday_offset(day, units, "backward", self.weekdays).astype(np.int64) + time % 1
        month = day.astype("M8[M]")
        first, following = ((month + units + each).astype("M8[D]").astype(np.int64) for each in (0, 1))
        within = 31 if self.unit == "month_end" else (day - month.astype("M8[D]")).astype(np.int64)
        return np.minimum(first + within, following - 1) + time % 1

    def floored(self, times: np.ndarray) -> np.ndarray:
        """The start of each time's step. Weeks begin on Monday, and quarters in January."""
        if self.unit == "plain":
            return MONDAY + np.floor((times - MONDAY) / self.step + 1e-6) * self.step
        months = (months_of(times) // self.step * self.step).astype(np.int64)
        return months.astype("M8[M]").astype("M8[D]").astype(np.int64).astype(float)

    def as_shown(self, times: np.ndarray) -> np.ndarray:
        """By the local clock."""
        return times + [zones.offset_at(time, self.zone) for time in times] if self.zone else times

    def texts(self, times: np.ndarray) -> list[str]:
        """Numbers in their own form, and dates as ISO 8601 has them."""
        if self.zone:
            return [str(zones.in_zone(time, self.zone)) for time in times]
        if self.form == "fiscal":
            return [f"{year:.0f}-{(year + 1) % 100:02.0f}" for year in times]
        if self.form in TICKS or not self.is_dated:
            values = np.rint(times * TICKS[self.form]) if self.form in TICKS else times
            return [f"{value:.0f}" if value % 1 == 0 else f"{value:.12g}" for value in values]
        if self.form == "yyyyww":
            return [f"{day:%G%V}" for day in moments_of(times).tolist()]
        has_clock = (self.unit == "plain" and self.step % 1 > 0) or (times % 1).any()
        unit: Any = ("ms" if self.step * 86_400 < 0.999 else "s") if has_clock else "D"
        texts = [text.replace("T", " ") for text in np.datetime_as_string(moments_of(times + 1e-9), unit)]
        if self.form in ("yyyymmdd", "yyyymm") and not self.parts:
            return [text.replace("-", "")[: len(self.form)] for text in texts]
        return texts

    def describe(self) -> str:
        if self.calendar:
            return f"{' and '.join(self.columns)}, {self.calendar.describe(round(self.step))}"
        days = self.step if self.unit == "plain" and self.is_dated else 0
        sizes = {"day": 1, "hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86_400}
        name = next((name for name, size in sizes.items() if days >= size * 0.999), "second" if days else self.unit)
        count = f"{self.step / sizes.get(name, 1):.6g}"
        unit = "" if name == "plain" else f" {name.removesuffix('_end')}{'' if count == '1' else 's'}"
        return f"{' and '.join(self.columns)}, in steps of {count}{unit}"


def holds_month_names(column: Column) -> bool:
    return bool(column.texts) and all(map(cells.month_named, column.texts))


def times_of_day(column: Column, style: TextStyle) -> np.ndarray:
    """Also 18.00.00, which by itself could be a date, but not beside one."""
    if column.texts and all(map(DOTTED_TIME.fullmatch, column.texts)):
        return column.each_text(lambda text: cells.parse_date(text.replace(".", ":"), "dmy"), np.nan)
    return reading.as_dates(column, "dmy", style.missing).values


def differences(times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """How much later each row is than the one before it in its series. NaN for a first one."""
    order, result = np.argsort(groups, kind="stable"), np.full(len(times), np.nan)
    result[order[1:]] = np.where(np.diff(groups[order]) == 0, np.diff(times[order]), np.nan)
    return result


def require_order(table: Table, name: str, times: np.ndarray, groups: np.ndarray) -> None:
    if (goes_back := differences(times, groups) < 0).any():
        cell = table.name_cells(table[name], np.arange(len(table)) == goes_back.argmax())
        raise DataError(
            f"A time series must run from old to new, but in {table.source}, {name!r} goes back in time where {cell}. "
            "Sort the rows; name the column that tells several series apart with --group; or --drop this one if it is "
            "not the time."
        )


def sorted_differences(times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The `differences` once each series is sorted."""
    order = np.lexsort((times, groups))
    return differences(times[order], groups[order])


def describe_times(clock: Clock | None, table: Table, style: TextStyle, groups: np.ndarray, hint: str) -> list[str]:
    """`hint` says what becomes of a gap."""
    if not clock:
        return ["No column gives the time, so the rows are taken to be in order and evenly spaced"]
    times = clock.in_steps(clock.times(table, style))
    order, notes = np.lexsort((times, groups)), [f"Time: {clock.describe()}"]
    steps, records = differences(times[order], groups[order]), table.records[order]
    if (gaps := steps > clock.longest).any():
        place = table.place(int(records[row := np.nanargmax(steps)]))
        notes.append(
            f"The time has {gaps.sum():,} gap(s); the longest, of {steps[row] - 1:,.0f} steps, "
            f"is before {place}. {hint}".strip()
        )
    if (repeats := steps == 0).any():
        place = table.place(int(records[repeats.argmax()]))
        notes.append(f"{repeats.sum():,} row(s) repeat the time before them, the first in {place}")
    return notes
