"""Lengths of time, such as "2h 50m", "1 day, 2:30:00" and "PT2H50M", in seconds."""

import math
import re
from collections.abc import Sequence

from jitnet.data.tables.cells import plain_number

DURATION = "length of time"  # in place of a column's unit, which has no spaces
_YEAR = 365.2425 * 86_400
_UNITS = {
    name: seconds
    for names, seconds in {
        "y yr yrs year years": _YEAR,
        "mo mos mon mons month months": _YEAR / 12,
        "w wk wks week weeks": 7 * 86_400,
        "d day days": 86_400,
        "h hr hrs hour hours": 3600,
        "m min mins minute minutes": 60,
        "s sec secs second seconds": 1,
        "ms millisecond milliseconds": 1e-3,
        "us µs microsecond microseconds": 1e-6,
        "ns nanosecond nanoseconds": 1e-9,
    }.items()
    for name in names.split()
}
_PART = re.compile(r"(\d+(?:[.,]\d+)?) ?([a-zµ]+)\.?(?:,? and |[,:]? *)")
_WHOLE = re.compile(
    rf"(?P<sign>-?)(?P<parts>(?:{_PART.pattern})*)(?P<plus>\+?)(?P<clock>\d+:\d\d(?::\d\d(?:\.\d+)?)?)?"
)
_ISO = re.compile(r"(-?)p((?:[\d.]+[ymwd])*)(?:t((?:[\d.]+[hms])+))?")
_FEWEST_VALUES = 20


def _terms(text: str) -> list[tuple[float, str]]:
    """Each amount with its unit, where a clock's reading has the unit ":". Empty if the text is no length of time."""
    text = " ".join(text.lower().split())
    if found := _ISO.fullmatch(text):
        text = found[1] + found[2].replace("m", "mo") + (found[3] or "")
    if not (found := _WHOLE.fullmatch(text)):
        return []
    sign = -1 if found["sign"] else 1
    terms = [(sign * _amount(amount), unit) for amount, unit in _PART.findall(found["parts"])]
    if any(unit not in _UNITS for _, unit in terms):
        return []
    if found["clock"]:
        seconds = sum(float(part) * size for part, size in zip(found["clock"].split(":"), (3600, 60, 1), strict=False))
        # Python and pandas write an hour less than nothing as "-1 day, 23:00:00"
        terms.append((seconds * (1 if terms else sign), ":"))
    return terms


def _amount(text: str) -> float:
    """NaN for "1,500", whose comma could mark decimals or thousands."""
    return math.nan if re.fullmatch(r"[1-9]\d*,\d{3}", text) else plain_number(text.replace(",", "."))


def parse_duration(text: str) -> float:
    """Or NaN."""
    terms = _terms(text)
    return sum(amount * _UNITS.get(unit, 1) for amount, unit in terms) if terms else math.nan


def are_durations(texts: Sequence[str]) -> bool:
    """For a column's distinct texts. A few such as "1d" and "3m" are better categories, and clocks alone are times."""
    found = [terms for terms in map(_terms, texts) if terms]
    units = {unit for terms in found for _, unit in terms}
    # Beside years an "m" is a month or a minute, and nothing shows which
    if len(found) < 0.8 * len(texts) or not units - {":"} or {"y", "m"} <= units:
        return False
    return len(found) >= _FEWEST_VALUES or any(len(terms) > 1 for terms in found)


def duration_text(seconds: float) -> str:
    """As a spreadsheet shows it, such as 26:10:00."""
    minutes, rest = divmod(abs(seconds), 60)
    return f"{'-' if seconds < 0 else ''}{minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:06.3f}".removesuffix(".000")
