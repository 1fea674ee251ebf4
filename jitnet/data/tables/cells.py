"""What the text of one cell means."""

import calendar
import datetime
import math
import re
import unicodedata
from dataclasses import dataclass

_MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "."})
# A spreadsheet's error values, such as #DIV/0! and #NAME?, which Excel translates
_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z][^\Wa-z]*(/0)?[!?]|#(NV|N/[BD]|GETTING_DATA)|Err:\d{3}")
# These may be categories, but among numbers or dates they can only be gaps.
_GAP = re.compile(r"[\W_]*|none|nil|missing|unknown", re.IGNORECASE)

_AROUND_DIGITS = re.compile(r"(?P<before>[-+($€£¥₹₩ ]*)(?P<digits>[\d.,'’_ ]+(?:[eE][-+]?\d+)?)(?P<after>[)%$€£¥₹₩ ]*)")
_GROUPED = {  # in threes, or as in India
    mark: re.compile(
        rf"[1-9](?:\d{{0,2}}(?:[{other}'’_ ]\d{{3}})+|\d?(?:[{other}]\d\d)+[{other}]\d{{3}})(?:[{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}
_ACCOUNTING_ZERO = re.compile(r"[$€£¥₹₩] *[-\u2013\u2014]|[-\u2013\u2014] *[$€£¥₹₩]")
LARGEST_EXACT = 2**53  # float64 rounds some whole numbers from here on
_WHOLE_CODE = re.compile(r"0\d+|-?\d{16,}")
_FRACTION_CODE = re.compile(r"0\d+\.\d+|\d+\.\d*[1-9]0+")
_TRUTHS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)
_SHORT_TRUTHS = {"t": True, "y": True, "f": False, "n": False}
USUAL_CENTURY = 1969  # the first of the hundred years that two digits stand for

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})\.?[-/. ](\d{1,2}|[a-z]{3,9})(?:\.?,?[-/. ](\d{1,4}))?"
    r"(?:,?[ t](\d{1,2})[:.h](\d\d)(?:[:.](\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:z|utc|[-+]\d\d(?::?\d\d)?)?)?"
)
_CLOCK = re.compile(r"\d{1,2}[:h]\d\d")
_MONTH_AND_YEAR = re.compile(r"([a-z]{3,9})\.?[-/ '’]{0,2}(\d\d|\d{4})")
_YEAR_AND_MONTH = re.compile(r"(\d{4})[-/ ]?([a-z]{3,9})|(\d{4}) ?[m/](\d\d)")
_EPOCH = datetime.date(1970, 1, 1).toordinal()
DATE_ORDERS = ("dmy", "mdy")
UNKNOWN_ORDER = "unknown"  # of dates that read alike in both, such as 2024-03-01


@dataclass(frozen=True)
class TextStyle:
    """How a file is written. None stands for what the file itself shows."""

    encoding: str = "utf-8"
    header: bool | None = None
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] = ()  # besides the usual spellings
    sheet: str | None = None  # of a workbook


def is_missing(text: str, others: tuple[str, ...] = ()) -> bool:
    return text.lower() in _MISSING or text in others or bool(_ERROR.fullmatch(text))


def is_gap(text: str, others: tuple[str, ...] = ()) -> bool:
    return is_missing(text, others) or bool(_GAP.fullmatch(text))


def plain_number(text: str) -> float:
    """NaN unless Python would take it for a finite number. But 1_12 and 11_2 are not both 112."""
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) and "_" not in text else math.nan


def truth_of(text: str, *, may_be_short: bool = False) -> bool | None:
    key = category_key(text).casefold()
    return _TRUTHS.get(key, _SHORT_TRUTHS.get(key) if may_be_short else None)


def parse_number(text: str, decimal: str) -> float:
    """As a spreadsheet shows one: with groups of thousands, a currency sign, a per cent sign or brackets. Or NaN."""
    found = _AROUND_DIGITS.fullmatch(unicodedata.normalize("NFKC", text).replace("−", "-"))
    if not found or not found["digits"].strip():
        return 0.0 if _ACCOUNTING_ZERO.fullmatch(" ".join(text.split())) else math.nan
    digits = found["digits"].strip()
    around = found["before"] + found["after"]
    if _GROUPED[decimal].fullmatch(digits):
        digits = re.sub(rf"[^\d{decimal}]", "", digits)
    number = plain_number(digits.replace(decimal, "."))
    return number * (-1 if "-" in around or "(" in around else 1)


def decimal_mark_in(text: str) -> str | None:
    """The mark, if this number can be read in only one way; "?" if it can be read in two."""
    point, comma = parse_number(text, "."), parse_number(text, ",")
    if math.isnan(point) or math.isnan(comma):
        return None if math.isnan(point) and math.isnan(comma) else "," if math.isnan(point) else "."
    return "?" if point != comma else "." if "." in text else None


def month_named(text: str) -> int:
    """From 1, or 0 unless it is a month's English name or at least three letters of that."""
    return next(
        (number for number, name in enumerate(_MONTHS, 1) if len(text) > 2 and name.startswith(text.lower())), 0
    )


def parse_date(text: str, order: str, century: int = USUAL_CENTURY) -> float:
    """Days since 1970 by the clock shown, or NaN. `order` settles whether 01/02/2024 has the day or the month first."""
    text = text.lower()
    if _CLOCK.match(text):
        text = f"1970-01-01 {text}"
    elif found := _MONTH_AND_YEAR.fullmatch(text):
        text = f"1 {found[1]} {found[2]}"
    elif found := _YEAR_AND_MONTH.fullmatch(text):
        text = f"{found[1] or found[3]}-{found[2] or found[4]}-1"
    found = _DATE.fullmatch(text)
    if not found:
        return math.nan
    first, second, third, hour, minute, seconds, half = found.groups()
    if first.isdigit() and len(first) == 4:
        year = first
        month = second
        day = third or ("1" if len(second) > 1 and "-" in text else "")
    else:
        is_day_first = not second.isdigit() or (first.isdigit() and order == "dmy")
        year = third or ""
        day, month = (first, second) if is_day_first else (second, first)
    if not (day.isdigit() and len(year) in (2, 4)):
        return math.nan
    full_year = century + (int(year) - century) % 100 if len(year) == 2 else int(year)
    month_number = int(month) if month.isdigit() else month_named(month)
    if not (full_year and 1 <= month_number <= 12 and 1 <= int(day) <= calendar.monthrange(full_year, month_number)[1]):
        return math.nan
    hours = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    days = datetime.date(full_year, month_number, int(day)).toordinal() - _EPOCH
    return days + (hours + (int(minute or 0) + float(seconds or 0) / 60) / 60) / 24


def number_text(number: float) -> str:
    return repr(float(number) + 0.0).removesuffix(".0")


def category_key(text: str) -> str:
    """What spellings of one category have in common. Case counts only in short codes, such as "aa" and "Aa"."""
    if not math.isnan(number := plain_number(text)) and abs(number) < LARGEST_EXACT:
        return number_text(number)
    key = " ".join(unicodedata.normalize("NFKC", text).split())
    key = key.removesuffix(".") or key
    return key.casefold() if len(key) > 2 or key.casefold() == "no" else key


def is_whole_code(text: str) -> bool:
    """Whether a whole number has digits that a float would lose: leading zeros, or too many."""
    return bool(_WHOLE_CODE.fullmatch(text)) and (text[0] == "0" or abs(float(text)) >= LARGEST_EXACT)


def is_fraction_code(text: str) -> bool:
    """Whether a number with a point has zeros that a float would lose, as 1.10 and 003.1 have."""
    return bool(_FRACTION_CODE.fullmatch(text))


def code_key(text: str) -> str:
    """As `category_key`, but zeros tell codes apart: 007 from 07, and 1.10 from 1.1. Still, 2.0 is 2."""
    return text if is_whole_code(text) or is_fraction_code(text) else category_key(text)


def name_key(name: str) -> str:
    """What spellings of one column's name have in common."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def group_key(text: str) -> str:
    """As `category_key`, but 1.1 and 1.10 name two things."""
    return text if plain_number(text) % 1 > 0 else category_key(text)
