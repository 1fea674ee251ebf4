"""Finding which columns of a table give the time, and at what pace its rows follow each other."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, DataError
from jitnet.data.tables import cells, reading, zones
from jitnet.data.tables.calendars import monthly_calendar, weekly_calendar
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import (
    DOTTED_TIME,
    Clock,
    differences,
    holds_month_names,
    sorted_differences,
    times_of_day,
)
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Column, Table
from jitnet.data.tables.time_forms import (
    SHORT_MONTH,
    TICKS,
    day_of_period,
    first_of_fiscal_year,
    from_numbers,
    moments_of,
)

_NAMES_A_TIME = re.compile(r"(?i)(^|[\W_])(year|yr|date|datetime|time|timestamp|stamp|period|step|ds|dt|ts|t)($|[\W_])")
_NAMES_A_DATE = re.compile(r"(?i)(^|(?<!to)[\W_])date(time)?$")  # but not spend_to_date
_NAMES_A_COUNT = re.compile(r"(?i)(hour|day|week|month|quarter|minute|second|index)s?")
_PARTS_OF_A_YEAR = {"quarter": "quarter|qtr", "month": "month|mnth|mon", "week": "(iso)?week|wk|kw", "day": "day"}
_PARTS_OF_A_DAY = {"hour": "hour|hr", "minute": "minute|min"}
_NUMBER_OR_WORD = re.compile(r"\d+|[^\W\d_]+")
_USUAL_SHARE = 0.01  # of the steps, for a longer one such as a weekend to be no gap
_MOST_KEYS = 3  # columns that are tried together, as what tells series apart
_PERIODS = {"minute": 1 / 1440, "hour": 1 / 24, "day": 1, "week": 7, "fortnight": 14}  # in days
_MONTHS = {"month": 1, "quarter": 3, "year": 12}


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
    # Every column of numbers comes here, so the first value rules out most of them before any is converted.
    year_first = ["yyyy.h", "yyyy.q", "yyyy.mm"] if 1698 < present[0] < 2201 else []
    for form in ["mm.yyyy"] if 1 <= present[0] < 13 else year_first:
        days = np.unique(from_numbers(form, present[:9999]))  # NaN comes last
        is_form = -99_000 < days[0] < days[-1] < 84_000 and np.median(np.diff(days)) < 185  # from 1700 to 2200
        if is_form and (is_named or _NAMES_A_COUNT.fullmatch(name) or len(days) > 5):
            return form
    for form, ticks in TICKS.items():
        if 3650 < low / ticks < high / ticks < 50_000 and (is_named or is_even):
            return form
    # A spreadsheet's dates without their format, from 1982 on. Lower numbers may be YYDDD.
    if _NAMES_A_DATE.search(name) and 30_000 < low < high < 60_000 and (is_sorted or is_even or high - low < 4000):
        return "serial"
    are_years = cells.name_key(name) in ("year", "yr") and 1000 < low < high < 2200
    is_count = (is_named or _NAMES_A_COUNT.fullmatch(name)) and is_sorted
    is_stacked = _NAMES_A_TIME.fullmatch(name) and is_even and not (present % 1).any()
    return "number" if are_years or is_count or is_stacked else None


def possible_clocks(table: Table, roles: Mapping[str, Role], style: TextStyle, groups: np.ndarray) -> Iterator[Clock]:
    """Dates come first, then times as numbers and fiscal years, and last the time of day alone."""
    fiscal = [  # 2001/02 by itself could be a month, but not beside 2002/03
        name
        for name in roles
        if len(table[name].texts) > 1 and not any(np.isnan(first_of_fiscal_year(each)) for each in table[name].texts)
    ]
    dates = [
        Clock(column=name, form="date", order=role.date_order)
        for name, role in roles.items()
        if role.date_order and name not in fiscal
    ]
    hours = [each for each in dates if np.nanmax(np.abs(each.times(table, style) - 0.5)) <= 0.5]
    yield from (each for each in dates if each not in hours)
    for name in roles:
        if (texts := table[name].texts[: reading.TEXTS_TRIED]) and not np.isnan([*map(day_of_period, texts)]).any():
            steps = np.abs(differences((clock := Clock(column=name, form="period")).times(table, style), groups))
            # If 23-Dec is followed by 24-Dec, those are days without a year.
            if not SHORT_MONTH.fullmatch(texts[0]) or np.sum(steps > 360) < np.sum(steps > 0) / 2:
                yield clock
    numbered = [
        Clock(column=name, form=form)
        for name, role in roles.items()
        if not role.date_order and table[name].is_plain
        if (form := _form_of_numbers(name, table[name].numbers, groups))
    ]
    yield from sorted(numbered, key=lambda each: (each.form == "number", not _NAMES_A_TIME.fullmatch(each.column)))
    yield from (Clock(column=name, form="fiscal") for name in fiscal)
    yield from (each for each in hours if not (differences(each.times(table, style), groups) < 0).any())


def _refined(clock: Clock, table: Table, roles: Mapping[str, Role], style: TextStyle, groups: np.ndarray) -> Clock:
    """With the columns that tell apart the rows of one year or day."""
    times = clock.times(table, style)
    is_year = clock.form == "number" and 1000 < np.nanmin(times) < 2200
    if not (is_year or clock.is_dated) or not (sorted_differences(times, groups) == 0).any():
        return clock
    parts: dict[str, Any] = {}
    for name, role in roles.items():
        if name != clock.column and (role.date_order or DOTTED_TIME.fullmatch("".join(table[name].texts[:1]))):
            parts |= (
                {name: "clock"} if np.nanmax(np.abs(times_of_day(table[name], style) - 0.5), initial=0) <= 0.5 else {}
            )
        for part, names in ((_PARTS_OF_A_YEAR if is_year else {}) | _PARTS_OF_A_DAY).items():
            if (
                re.fullmatch(names, cells.name_key(name))
                and (table[name].is_plain or (part == "month" and holds_month_names(table[name])))
                and not (table[name].numbers > 60).any()
            ):
                parts[name] = part
    coarse = clock.model_copy(update={"parts": {name: part for name, part in parts.items() if part != "week"}})
    weeks = [table[name].numbers for name, part in parts.items() if part == "week"]
    if not weeks or "day" in parts.values() or np.nanmax(weeks[0]) <= 6:  # or they count within a month
        return coarse
    needs_weeks = (sorted_differences(coarse.times(table, style), groups) == 0).any()
    return clock.model_copy(update={"parts": parts}) if needs_weeks else coarse


def _on_one_day(times: np.ndarray) -> bool:
    """Whether all have the same day of the month."""
    days = moments_of(times).astype("M8[D]")
    return len(np.unique(days - days.astype("M8[M]"))) == 1


def _paced(clock: Clock, times: np.ndarray, groups: np.ndarray) -> Clock:
    """With the unit and the step in which most rows follow each other."""
    present, unit, weekdays = times[~np.isnan(times)], "plain", clock.weekdays
    steps = sorted_differences(times, groups)
    if not len(steps := steps[steps > 0]):
        return clock
    if clock.is_dated and steps.min() >= 7 and (calendar := monthly_calendar(np.unique(present))):
        clock = clock.model_copy(update={"calendar": calendar})
    elif clock.is_dated and steps.min() >= 28 and (np.median(steps) % 7 + np.ptp(steps) or _on_one_day(present)):
        is_end = moments_of(present + 1).astype("M8[M]") != moments_of(present).astype("M8[M]")
        unit = "month_end" if is_end.all() else "month"
    elif clock.is_dated and not (steps % 1).any() and np.ptp(present) > 7 and np.median(steps) < 7:
        uses = np.bincount((np.unique(present // 1).astype(int) + 3) % 7, minlength=7)
        weekdays = "".join("1" if 20 * each > uses.max() else "0" for each in uses)  # one odd Saturday is no rule
        unit = "weekday" if "0" in weekdays and (np.ptp(present) > 14 or weekdays == "1111100") else unit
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


def _require_plain_order(table: Table, column: Column, groups: np.ndarray) -> None:
    """Labels such as "Week 7" or "P03 FY24" cannot be sorted as times, so their numbers must mostly rise."""
    numbers = [
        [int(each) if each.isdecimal() else cells.month_named(each) for each in _NUMBER_OR_WORD.findall(text)]
        for text in column.texts
    ]
    rising = []
    for keys in ([tuple(each) for each in numbers], [tuple(each[::-1]) for each in numbers]):
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        steps = differences(np.array([*map(ranks.__getitem__, keys), np.nan])[column.codes], groups)
        rising.append(np.sum(steps > 0) >= 2 * np.sum(steps < 0))
    if not any(rising):
        raise DataError(
            f"In {table.source}, {column.name!r} seems to give the time, but {column.texts[0]!r} cannot be read as "
            "one, and the rows do not seem to run from old to new. Write its dates like 2023-12-31, or sort the "
            "rows. If it is not the time, --drop it."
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
        for name, role in roles.items():
            is_label = role.kind != "number" and not role.date_order and not table[name].is_plain
            is_varied = 2 * len(table[name].texts) * (groups.max() + 1) > len(table)  # unlike the days of the week
            if is_label and is_varied and (_NAMES_A_TIME.search(name) or _NAMES_A_COUNT.fullmatch(name)):
                _require_plain_order(table, table[name], groups)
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
