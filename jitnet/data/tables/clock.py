"""The time of each row of a series: which columns give it, in what form, and how far apart the rows lie."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pydantic

from jitnet.core.errors import ArgumentError, DataError
from jitnet.data.tables import cells, reading, zones
from jitnet.data.tables.calendars import MONDAY, Calendar, monthly_calendar, months_of, weekly_calendar
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.roles import Role
from jitnet.data.tables.stored import Stored
from jitnet.data.tables.table import Column, Table
from jitnet.data.tables.time_forms import TICKS, day_of_period, days_of, from_numbers, moments_of

_NAMES_A_TIME = re.compile(r"(?i)(^|[\W_])(year|yr|date|datetime|time|timestamp|stamp|period|step|ds|dt|ts|t)($|[\W_])")
_NAMES_A_COUNT = re.compile(r"(?i)(hour|day|week|month|quarter|minute|second|index)s?")
_FINER = {"quarter": "quarter|qtr", "month": "month|mnth|mon", "day": "day", "hour": "hour|hr", "minute": "minute|min"}
_USUAL_SHARE = 0.01  # of the steps, for a longer one such as a weekend to be no gap
_MOST_KEYS = 3  # columns that are tried together, as what tells series apart
_DOTTED_TIME = re.compile(r"([01]?\d|2[0-4])\.([0-5]\d)\.([0-5]\d)")
_PERIODS = {"minute": 1 / 1440, "hour": 1 / 24, "day": 1, "week": 7, "fortnight": 14}  # in days
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
TimePart = Literal["quarter", "month", "day", "hour", "minute", "clock"]


class Clock(Stored):
    """A time is in days since 1970, unless it is a plain number. A series goes `step` of its `unit` at a time.

    `parts` are columns that refine the first, such as the hour beside a date. More than `longest` steps are a gap.
    A `calendar` takes the place of the unit. With a `zone`, times are in UTC.
    """

    column: str
    form: Literal["date", "yyyymmdd", "yyyymm", "yyyyww", "period", "unix", "unix_ms", "unix_us", "unix_ns", "number"]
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
        return self.form != "number" or bool(self.parts)

    def times(self, table: Table, style: TextStyle) -> np.ndarray:
        def numbers(name: str) -> np.ndarray:
            if self.parts.get(name) == "month" and _holds_month_names(table[name]):
                return table[name].each_text(cells.month_named, np.nan)
            return reading.as_numbers(table[name], table.decimal, style.missing).required(table, table[name], "numbers")

        column = table[self.column]
        if self.form == "date":
            order = style.date_order or reading.date_order_of(table, column, self.order)
            times = reading.as_dates(column, order, style.missing).required(table, column, "dates")
            times = zones.in_utc(times, column, self.zone) if self.zone else times
        elif self.form == "period":
            times = column.each_text(day_of_period, np.nan)
            reading.Reading(times, np.isnan(times) & (column.codes >= 0)).required(table, column, "periods")
        else:
            times = from_numbers(self.form, values := numbers(self.column))
            reading.Reading(times, np.isnan(times) & ~np.isnan(values)).required(table, column, "dates")
        parts = {
            part: _times_of_day(table[name], style) if part == "clock" else numbers(name)
            for name, part in self.parts.items()
        }
        if self.form == "number" and parts:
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


def _holds_month_names(column: Column) -> bool:
    return bool(column.texts) and all(map(cells.month_named, column.texts))


def _times_of_day(column: Column, style: TextStyle) -> np.ndarray:
    """Also 18.00.00, which by itself could be a date, but not beside one."""
    if column.texts and all(map(_DOTTED_TIME.fullmatch, column.texts)):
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


def _form_of_numbers(name: str, values: np.ndarray, groups: np.ndarray) -> Any:
    """None unless they are plainly times: by their form, or by their name and their order."""
    steps, present = differences(values, groups), values[~np.isnan(values)]
    steps, is_named = steps[np.abs(steps) > 0], bool(_NAMES_A_TIME.search(name))
    if not len(steps):
        return None
    low, high, is_sorted = present.min(), present.max(), (steps > 0).all() or (steps < 0).all()
    is_even = 2 * np.unique(steps, return_counts=True)[1].max() > len(steps) > 3
    for form, scale in (("yyyymmdd", 10_000), ("yyyymm", 100), ("yyyyww", 100)):
        is_form = 1700 * scale < low < high < 2200 * scale and not np.isnan(from_numbers(form, present[:9999])).any()
        if is_form and (is_named or is_even) and not (form == "yyyymm" and "week" in name.lower()):
            return form
    for form, ticks in TICKS.items():
        if 3650 < low / ticks < high / ticks < 50_000 and (is_named or is_even):
            return form
    are_years = cells.name_key(name) in ("year", "yr") and 1000 < low < high < 2200
    is_count = (is_named or _NAMES_A_COUNT.fullmatch(name)) and is_sorted
    is_stacked = _NAMES_A_TIME.fullmatch(name) and is_even and not (present % 1).any()
    return "number" if are_years or is_count or is_stacked else None


def possible_clocks(table: Table, roles: Mapping[str, Role], style: TextStyle, groups: np.ndarray) -> Iterator[Clock]:
    """Dates come first, then times as numbers, and last the time of day alone."""
    dates = [Clock(column=name, form="date", order=role.date_order) for name, role in roles.items() if role.date_order]
    hours = [each for each in dates if np.nanmax(np.abs(each.times(table, style) - 0.5)) <= 0.5]
    yield from (each for each in dates if each not in hours)
    for name in roles:
        if (texts := table[name].texts[: reading.TEXTS_TRIED]) and not np.isnan([*map(day_of_period, texts)]).any():
            yield Clock(column=name, form="period")
    numbered = [
        Clock(column=name, form=form)
        for name, role in roles.items()
        if not role.date_order and table[name].is_plain
        if (form := _form_of_numbers(name, table[name].numbers, groups))
    ]
    yield from sorted(numbered, key=lambda each: (each.form == "number", not _NAMES_A_TIME.fullmatch(each.column)))
    yield from (each for each in hours if not (differences(each.times(table, style), groups) < 0).any())


def sorted_differences(times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The `differences` once each series is sorted."""
    order = np.lexsort((times, groups))
    return differences(times[order], groups[order])


def _refined(clock: Clock, table: Table, roles: Mapping[str, Role], style: TextStyle, groups: np.ndarray) -> Clock:
    """With the columns that tell apart the rows of one year or day."""
    times = clock.times(table, style)
    is_year = clock.form == "number" and 1000 < np.nanmin(times) < 2200
    if not (is_year or clock.is_dated) or not (sorted_differences(times, groups) == 0).any():
        return clock
    parts: dict[str, Any] = {}
    for name, role in roles.items():
        if name != clock.column and (role.date_order or _DOTTED_TIME.fullmatch("".join(table[name].texts[:1]))):
            parts |= (
                {name: "clock"} if np.nanmax(np.abs(_times_of_day(table[name], style) - 0.5), initial=0) <= 0.5 else {}
            )
        for part, names in list(_FINER.items())[0 if is_year else 3 :]:
            if (
                re.fullmatch(names, cells.name_key(name))
                and (table[name].is_plain or (part == "month" and _holds_month_names(table[name])))
                and not (table[name].numbers > 60).any()
            ):
                parts[name] = part
    return clock.model_copy(update={"parts": parts})


def _paced(clock: Clock, times: np.ndarray, groups: np.ndarray) -> Clock:
    """With the unit and the step in which most rows follow each other."""
    present, unit, weekdays = times[~np.isnan(times)], "plain", clock.weekdays
    steps = sorted_differences(times, groups)
    if not len(steps := steps[steps > 0]):
        return clock
    if clock.is_dated and steps.min() >= 7 and (calendar := monthly_calendar(np.unique(present))):
        clock = clock.model_copy(update={"calendar": calendar})
    elif clock.is_dated and steps.min() >= 28 and np.median(steps) % 7 + np.ptp(steps) > 0:
        is_end = moments_of(present + 1).astype("M8[M]") != moments_of(present).astype("M8[M]")
        unit = "month_end" if is_end.all() else "month"
    elif clock.is_dated and not (steps % 1).any() and np.ptp(present) > 14 and np.median(steps) < 7:
        uses = np.bincount((np.unique(present // 1).astype(int) + 3) % 7, minlength=7)
        weekdays = "".join("1" if 20 * each > uses.max() else "0" for each in uses)  # one odd Saturday is no rule
        unit = "weekday" if "0" in weekdays else unit
    clock = clock.model_copy(update={"unit": unit, "weekdays": weekdays})
    steps = sorted_differences(clock.in_steps(times), groups)
    exact = np.rint(steps * 86_400e3) / 86_400e3 if clock.is_dated and unit == "plain" else np.round(steps, 9)
    sizes, counts = np.unique(exact := exact[exact > 0], return_counts=True)
    if not len(sizes):
        return clock
    step = sizes[counts.argmax()] if 2 * counts.max() > counts.sum() else float(np.median(exact))
    multiples = sizes / sizes[0]
    if 2 * counts.max() <= counts.sum() < 20 * counts[0] and np.allclose(multiples, np.rint(multiples)):
        step = sizes[0]  # and most steps have no row
    elif clock.calendar:
        step = np.rint(step)
    elif clock.is_dated and unit == "plain" and step < 0.99 and (calendar := weekly_calendar(np.unique(present), step)):
        steps = sorted_differences(calendar.steps_of(present), groups[~np.isnan(times)])
        clock, step, exact = clock.model_copy(update={"calendar": calendar}), 1, steps[steps > 0]
    usual = np.quantile(exact, 1 - max(_USUAL_SHARE, min(0.5, 3 / counts.sum())), method="lower")
    return clock.model_copy(update={"step": float(step), "longest": 1.5 * max(1.0, float(usual / step))})


def _refuse_mixed_series(
    table: Table, roles: Mapping[str, Role], clock: Clock, times: np.ndarray, groups: np.ndarray
) -> None:
    """Where each time comes once for each value of some other columns, there are several series."""
    moments = np.unique(np.unique(times, return_inverse=True)[1] * (groups.max() + 2) + groups, return_inverse=True)[1]
    if 1.5 * (moments.max() + 1) > len(table):
        return
    codes = {name: table[name].categories(())[0].astype(np.int64) + 1 for name in roles if name not in clock.columns}
    keys = [
        name
        for name, own in codes.items()
        if own.max() <= 2 * np.bincount(moments).max() or roles[name].kind == "category"
    ]
    keys = sorted(keys, key=lambda name: roles[name].kind != "category")[:10]
    for names in (each for count in range(1, _MOST_KEYS + 1) for each in itertools.combinations(keys, count)):
        if np.unique([moments, *(codes[name] for name in names)], axis=1).shape[1] == len(table):
            raise DataError(
                f"{table.source} has a row for each {clock.column!r} and {' and '.join(map(repr, names))}, which makes "
                f"several series. Add {' '.join(f'--group {name!r}' for name in names)}. A forecast can also add "
                "them all up, with --every."
            )


def _with_period(clock: Clock, every: str) -> Clock:
    found = re.fullmatch(r"(\d*) ?([a-z]+?)s?", every.strip().lower().replace("daily", "day").removesuffix("ly"))
    count, name = (int(found[1] or 1), {"min": "minute", "h": "hour"}.get(found[2], found[2])) if found else (0, "")
    if not count or name not in _PERIODS | _MONTHS:
        raise ArgumentError(f"--every must be one of {', '.join(_PERIODS | _MONTHS)}, or such as 15min, got {every!r}.")
    if not clock.is_dated:
        raise DataError(f"--every needs dates, but {clock.column!r} holds plain numbers. To add up, use --repeats sum.")
    step = count * (_PERIODS | _MONTHS)[name]
    changes = {"unit": "month" if name in _MONTHS else "plain", "step": float(step)}
    return clock.model_copy(update=changes | {"zone": clock.zone if step < 1 else None})


def find_clock(
    table: Table, roles: Mapping[str, Role], style: TextStyle, groups: np.ndarray, *, every: str | None = None,
    may_repeat: bool = False,
) -> Clock | None:  # fmt: skip
    """Among the columns of `roles`. The rows may be in any order. `every` sets the step."""
    if not (clock := next(possible_clocks(table, roles, style, groups), None)):
        return None
    times = clock.times(table, style)
    if clock.form == "date" and np.nanmin(np.diff(np.unique(times)), initial=1) < 0.9:  # a day goes by the local clock
        clock = clock.model_copy(update={"zone": zones.zone_of(times, table[clock.column])})
    clock = _refined(clock, table, roles, style, groups)
    if every:
        return _with_period(clock, every)
    times = clock.times(table, style)
    if not may_repeat:
        _refuse_mixed_series(table, roles, clock, times, groups)
    if clock.zone:  # opening hours go by the local clock too
        local = clock.model_copy(update={"zone": None})
        if (local := _paced(local, local.times(table, style), groups)).calendar:
            return local
    return _paced(clock, times, groups)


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
