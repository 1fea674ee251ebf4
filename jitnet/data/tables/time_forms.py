"""Times that are not written as dates, in days since 1970."""

import re
from typing import Any

import numpy as np

from jitnet.data.tables.cells import parse_date

TICKS = {"unix": 86_400, "unix_ms": 86_400e3, "unix_us": 86_400e6, "unix_ns": 86_400e9}  # in a day
_SERIAL_1970 = 25_569  # as spreadsheets count days
_PERIOD = re.compile(r"(?i)(?P<year>\d{4})[-/ ]?(?P<kind>[qw])(?P<count>\d\d?)")
_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])[-/.](\d{4})")
_FISCAL_YEAR = re.compile(r"(?i)(?:fy ?)?(\d{4})[-/\u2013](\d\d|\d{4})")
SHORT_MONTH = re.compile(r"(?i)(\d\d)-([a-z]{3})")  # as a spreadsheet shows December 2023: 23-Dec
_YEAR_LAST = re.compile(r"(?i)([qw]\d\d?)[-/ ](\d{4})")


def days_of(year: np.ndarray, month: Any, day: Any) -> np.ndarray:
    """NaN for what is no date."""
    is_date = (year >= 1) & (year <= 9999) & (month >= 1) & (month <= 12) & (day >= 1) & (day % 1 == 0)
    months = np.where(is_date, (year - 1970) * 12 + month - 1, 0).astype(np.int64)
    first, following = ((months + each).astype("M8[M]").astype("M8[D]").astype(np.int64) for each in (0, 1))
    return np.where(is_date & (first + day <= following), first + day - 1.0, np.nan)


def moments_of(days: np.ndarray) -> np.ndarray:
    return np.rint(days * 86_400e3).astype("M8[ms]")


def from_numbers(form: str, values: np.ndarray) -> np.ndarray:
    if form == "yyyymmdd":
        return days_of(values // 10_000, values // 100 % 100, values % 100)
    if form == "yyyymm":
        return days_of(values // 100, values % 100, 1)
    if form == "yyyyww":
        return monday_of(values // 100, values % 100)
    if form in ("yyyy.mm", "mm.yyyy"):
        whole, digits = values // 1, np.round(values % 1 * (100 if form == "yyyy.mm" else 10_000), 6)
        year, month = (whole, digits) if form == "yyyy.mm" else (digits, whole)
        return np.where(digits % 1 == 0, days_of(year, month, 1), np.nan)
    if form in ("yyyy.q", "yyyy.h"):  # quarters and half-years
        part, months = np.round(values % 1 * 10, 6), 3 if form == "yyyy.q" else 6
        return np.where(part % 1 == 0, days_of(values // 1, months * (part - 1) + 1, 1), np.nan)
    return values - _SERIAL_1970 if form == "serial" else values / TICKS.get(form, 1)


def monday_of(year: Any, week: Any) -> np.ndarray:
    """In ISO 8601, the first week holds 4 January."""
    fourth = days_of(year, 1, 4)
    return np.where((week >= 1) & (week <= 53), fourth - (fourth + 3) % 7 + 7 * (week - 1), np.nan)


def day_of_period(text: str) -> float:
    """The first day of 2019Q4, Q4 2019, 2022-W05, 12/2023 or 23-Dec; or NaN."""
    if found := SHORT_MONTH.fullmatch(text):
        return parse_date(f"1 {found[2]} {found[1]}", "dmy")
    if found := _MONTH_AND_YEAR.fullmatch(text):
        return float(days_of(np.array(int(found[2])), int(found[1]), 1))
    if not (found := _PERIOD.fullmatch(_YEAR_LAST.sub(r"\2\1", text))):
        return np.nan
    year, count = np.array(int(found["year"])), int(found["count"])
    return float(days_of(year, 3 * count - 2, 1) if found["kind"] in "qQ" else monday_of(year, count))


def first_of_fiscal_year(text: str) -> float:
    """2023 for 2023-24, 2023/2024 or FY2023-24; or NaN."""
    found = _FISCAL_YEAR.fullmatch(text)
    return float(found[1]) if found and str(int(found[1]) + 1).endswith(found[2]) else np.nan
