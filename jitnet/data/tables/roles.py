"""Working out what each column is."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jitnet.data.tables import cells, reading, stand_ins
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.durations import DURATION, are_durations
from jitnet.data.tables.table import Column, Table

_NAMES_AN_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index|index_level_\d+_*)$|^unnamed: ?\d+$)|[a-z]I[dD]$")
_NAMES_PROSE = re.compile(r"(?i)comment|note|remark|description")
_NAMES_TEXT = re.compile(rf"{_NAMES_PROSE.pattern}|text|title|subject|message|review|query|question|product|item")
# Scripts without spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f]")
_MOST_SENTENCES = 100  # that can be the values of a category
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIME_WORD = re.compile(
    r"(?i)(age|date|datetime|day|hour|minute|month|period|quarter|second|stamp|step|time|timestamp|week|year)s?"
    r"|dd|doy|dy|hh|hhmm|hr|min|mm|mnth|mo|mon|qtr|sec|ss|t|ts|wk|yr|yy"
)
_FEW_VALUES = 20
_FEWEST_CODES = 5
_WITH_A_UNIT = re.compile(r"[-+]?[\d.,]*\d ?((?:[^\W\d_]|°)[^\d\s]{0,7})")
_OTHER_HINTS = "; or use --categorical or --drop on the column"


@dataclass(frozen=True)
class Role:
    kind: Literal["number", "date", "category", "text", "left out"]
    remark: str = ""
    date_order: str = ""
    unit: str = ""
    stand_ins: tuple[float, ...] = ()


def holds_numbers(table: Table, column: Column, style: TextStyle, hints: str = _OTHER_HINTS) -> bool:
    """Raises if it does but for a few odd cells."""
    tried = column.texts[: reading.TEXTS_TRIED]
    if np.isnan(column.numbers).all() and np.isnan([*map(reading.text_reader(tried, table.decimal), tried)]).all():
        return False
    read = reading.as_numbers(column, table.decimal, style.missing)
    numbers, odd = read.values[~np.isnan(read.values)], read.is_odd.sum()
    if odd and len(numbers) < 4 * odd and (len(numbers) < odd or (odd > 2 and len(np.unique(numbers)) <= _FEW_VALUES)):
        return False
    if odd and _are_codes(column, read, numbers):
        return False
    read.required(table, column, "numbers", hints)
    return len(numbers) > 0


def _are_codes(column: Column, read: reading.Reading, numbers: np.ndarray) -> bool:
    """Whether whole numbers lie among many different texts such as "PC 17599", which are no slips of the hand."""
    texts = [column.texts[code] for code in np.unique(column.codes[read.is_odd]) if code >= 0]
    codes = sum(text[:1].isalpha() for text in texts)
    return codes >= _FEWEST_CODES and read.is_odd.mean() >= 0.05 and not (numbers % 1).any()


def is_constant(values: np.ndarray) -> bool:
    """But for rounding, in float64 or in a float32 that the numbers once went through. They hold no NaN."""
    low, high = values.min(), values.max()
    is_rounded = 0 < abs(low) < 2**20 and np.float32(low) == np.float32(high) and len(np.unique(values)) == 2
    return bool(high / 2 - low / 2 <= 1e-15 * max(-low, high) * (low % 1 != 0 or high % 1 != 0) or is_rounded)


def _count_distinct(column: Column, values: np.ndarray) -> int:
    """Whole numbers that are too long for a float differ only in their texts."""
    is_long = (np.abs(values) >= cells.LARGEST_EXACT) & (column.codes >= 0)
    return len(np.unique(values[~is_long])) + len(np.unique(column.codes[is_long]))


def holds_codes(column: Column, values: np.ndarray) -> bool:
    """Whether whole numbers that recur have leading zeros, as postcodes do, or more digits than any quantity.

    Times are padded with zeros too. So are the amounts in some exports, but those seldom recur.
    """
    codes = [text for text in column.texts if cells.is_whole_code(text)]
    present = values[~np.isnan(values)]
    if not codes or (present % 1).any() or any(map(_TIME_WORD.fullmatch, _WORD.findall(column.name))):
        return False
    is_code = column.each_text(cells.is_whole_code, False)
    unpadded = np.count_nonzero(~is_code & (values < 10.0 ** (min(19, *map(len, codes)) - 1)))
    return bool(is_code.sum() > unpadded) and _count_distinct(column, values) <= max(_FEW_VALUES, len(present) / 2)


def _holds_dates(column: Column, style: TextStyle) -> bool:
    tried = [text for text in column.texts[: reading.TEXTS_TRIED] if not cells.is_gap(text, style.missing)]
    dates = sum(any(not np.isnan(cells.parse_date(text, order)) for order in cells.DATE_ORDERS) for text in tried)
    return 2 * dates > len(tried)


def _unit_of(column: Column, style: TextStyle) -> str:
    """The unit that follows nearly all of many numbers, as in "36.7 mm", or nothing."""
    tried = [text for text in column.texts[: reading.TEXTS_TRIED] if not cells.is_gap(text, style.missing)]
    units = Counter(found[1] for text in tried if (found := _WITH_A_UNIT.fullmatch(text)))
    unit = next((unit for unit, count in units.items() if count >= max(_FEW_VALUES, 0.8 * len(tried))), "")
    return DURATION if not (unit and units[unit] == len(tried)) and are_durations(tried) else unit


def _number_role(values: np.ndarray, style: TextStyle, unit: str = "") -> Role:
    found = stand_ins.find_stand_ins(values) if stand_ins.are_wanted(style) and unit != DURATION else []
    remark = "a length of time" if unit == DURATION else f"in {unit}" if unit else ""
    return Role("number", remark, unit=unit, stand_ins=tuple(each.value for each in found))


def _count_words(text: str) -> float:
    return len(text.split()) + len(_UNSPACED.findall(text)) / 2


def role_of(table: Table, column: Column, style: TextStyle) -> Role:
    if unit := _unit_of(column, style):
        read = reading.as_numbers(column, table.decimal, style.missing, unit)
        return _number_role(read.required(table, column, reading.kind_of(unit), _OTHER_HINTS), style, unit)
    if holds_numbers(table, column, style):
        values = reading.as_numbers(column, table.decimal, style.missing).values
        return _role_of_labels(column, values, table.is_curated) or _number_role(values, style)
    if _holds_dates(column, style):
        order = style.date_order or reading.date_order_of(table, column)
        days = reading.as_dates(column, order, style.missing).required(table, column, "dates", _OTHER_HINTS)
        if np.ptp(days) == 0:
            return Role("left out", "constant")
        found = stand_ins.find_stand_in_days(days) if stand_ins.are_wanted(style) else []
        return Role("date", date_order=order, stand_ins=tuple(found))
    codes, names = column.categories(style.missing)
    present = np.count_nonzero(codes >= 0)
    if not present or (len(names) == 1 and present == len(codes)):
        return Role("left out", "constant" if present else "empty")
    words = np.mean([_count_words(name) for name in names[: reading.TEXTS_TRIED]])
    is_varied = len(names) > max(_FEW_VALUES, present / 2) or len(names) == present >= _FEW_VALUES / 2
    is_sentences = words >= 4 and (len(names) > _MOST_SENTENCES or _NAMES_PROSE.search(column.name))
    if is_sentences or (is_varied and words >= (2 if _NAMES_TEXT.search(column.name) else 3)):
        return Role("text")
    if is_varied:
        return Role("left out", f"an ID, with {len(names):,} values in {present:,} rows")
    spellings = len({text for text in column.texts if not cells.is_missing(text, style.missing)})
    is_mixed = not np.isnan(column.numbers).all()
    return Role(
        "category",
        "numbers and text" if is_mixed else (f"from {spellings} spellings" if spellings > len(names) else ""),
    )


def _role_of_labels(column: Column, values: np.ndarray, is_curated: bool) -> Role | None:
    """For a column of numbers that measure nothing."""
    low, high = np.nanmin(values), np.nanmax(values)
    differ_in_text = abs(low) >= cells.LARGEST_EXACT and len(column.texts) > 1
    if not np.isnan(values).any() and is_constant(values) and not differ_in_text:
        return Role("left out", "constant")
    may_count_rows = not is_curated and low in (0, 1) and high - low + 1 == len(values) >= _FEW_VALUES
    is_named_so = bool(_NAMES_AN_ID.search(column.name))
    if (may_count_rows or is_named_so) and np.array_equal(values, np.rint(values), equal_nan=True):
        distinct = _count_distinct(column, values)
        if distinct == len(values) or (is_named_so and distinct > max(_FEW_VALUES, len(values) / 2)):
            return Role("left out", f"an ID, with {distinct:,} values in {len(values):,} rows")
        if is_named_so and not column.name.lower().endswith("index"):
            return Role("category", "named like an ID")
    return Role("category", "codes") if holds_codes(column, values) else None
