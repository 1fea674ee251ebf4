"""Working out what each column is."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jitnet.data.tables import cells, reading
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.table import Column, Table

_NAMES_AN_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index|index_level_\d+_*)$|^unnamed: ?\d+$)|[a-z]I[dD]$")
_NAMES_PROSE = re.compile(r"(?i)comment|note|remark|description")
_STAND_IN = re.compile(r"-?9{2,}(\.9+)?|-[1-9]0{2,}|-?9{2,}[78]|-1e\+\d+|-32768")
_FEW_VALUES = 20
_FEWEST_CODES = 5
_WITH_A_UNIT = re.compile(r"[-+]?[\d.,]*\d ?((?:[^\W\d_]|°)[^\d\s]{0,7})")
_OTHER_MENDS = "; or use --categorical or --drop on the column"


@dataclass(frozen=True)
class Role:
    kind: Literal["number", "date", "category", "left out"]
    remark: str = ""
    date_order: str = ""
    unit: str = ""


def holds_numbers(table: Table, column: Column, style: TextStyle, mends: str = _OTHER_MENDS) -> bool:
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
    read.required(table, column, "numbers", mends)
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


def stand_in_among(values: np.ndarray) -> float | None:
    """A number such as -9999 that recurs far outside all the others, and so probably stands for a missing value."""
    for value in (np.nanmin(values), np.nanmax(values)):
        if _STAND_IN.fullmatch(cells.number_text(value)) and (values == value).sum() > 1:
            others = values[(values != value) & ~np.isnan(values)]
            if len(np.unique(others[:1000])) > 2:
                low, high = others.min(), others.max()
                if max(low - value, value - high) > high - low or value < -1 < 0 <= low:
                    return float(value)
    return None


def _holds_dates(column: Column, style: TextStyle) -> bool:
    tried = [text for text in column.texts[: reading.TEXTS_TRIED] if not cells.is_gap(text, style.missing)]
    dates = sum(any(not np.isnan(cells.parse_date(text, order)) for order in cells.DATE_ORDERS) for text in tried)
    return 2 * dates > len(tried)


def _unit_of(column: Column, style: TextStyle) -> str:
    """The unit that follows nearly all of many numbers, as in "36.7 mm", or nothing."""
    tried = [text for text in column.texts[: reading.TEXTS_TRIED] if not cells.is_gap(text, style.missing)]
    units = Counter(found[1] for text in tried if (found := _WITH_A_UNIT.fullmatch(text)))
    return next((unit for unit, count in units.items() if count >= max(_FEW_VALUES, 0.8 * len(tried))), "")


def role_of(table: Table, column: Column, style: TextStyle) -> Role:
    if unit := _unit_of(column, style):
        reading.as_numbers(column, table.decimal, style.missing, unit).required(table, column, "numbers", _OTHER_MENDS)
        return Role("number", f"in {unit}", unit=unit)
    if holds_numbers(table, column, style):
        return _role_of_numbers(
            column, reading.as_numbers(column, table.decimal, style.missing).values, table.is_curated
        )
    if _holds_dates(column, style):
        order = style.date_order or reading.date_order_of(table, column, None)
        days = reading.as_dates(column, order, style.missing).required(table, column, "dates", _OTHER_MENDS)
        return Role("left out", "constant") if np.ptp(days) == 0 else Role("date", date_order=order)
    codes, names = column.categories(style.missing)
    present = np.count_nonzero(codes >= 0)
    if not present or (len(names) == 1 and present == len(codes)):
        return Role("left out", "constant" if present else "empty")
    is_wordy = np.mean([len(name.split()) for name in names[: reading.TEXTS_TRIED]]) >= 4
    is_varied = len(names) > max(_FEW_VALUES, present / 2) or len(names) == present >= _FEW_VALUES / 2
    if is_wordy and (is_varied or _NAMES_PROSE.search(column.name)):
        return Role("left out", "free text")
    if is_varied:
        return Role("left out", f"an ID, with {len(names):,} values in {present:,} rows")
    spellings = len({text for text in column.texts if not cells.is_missing(text, style.missing)})
    is_mixed = not np.isnan(column.numbers).all()
    return Role(
        "category", "numbers and text" if is_mixed else f"from {spellings} spellings" * (spellings > len(names))
    )


def _role_of_numbers(column: Column, values: np.ndarray, is_curated: bool) -> Role:
    low, high = np.nanmin(values), np.nanmax(values)
    if not np.isnan(values).any() and is_constant(values):
        return Role("left out", "constant")
    may_count_rows = not is_curated and low in (0, 1) and high - low + 1 == len(values) >= _FEW_VALUES
    is_named_so = bool(_NAMES_AN_ID.search(column.name))
    if (may_count_rows or is_named_so) and np.array_equal(values, np.rint(values), equal_nan=True):
        distinct = len(np.unique(values))
        if distinct == len(values) or (is_named_so and distinct > max(_FEW_VALUES, len(values) / 2)):
            return Role("left out", f"an ID, with {distinct:,} values in {len(values):,} rows")
        if is_named_so and not column.name.lower().endswith("index"):
            return Role("category", "named like an ID")
    return Role("number")
