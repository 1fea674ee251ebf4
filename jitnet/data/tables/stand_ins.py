"""Numbers such as -9999 that stand for a missing value."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitnet.data.tables.cells import TextStyle, number_text

# A measurement is hardly ever one of the first kind by chance, but a price or a count can be one of the second.
_RESERVED = re.compile(r"-9{2,}(\.9+)?|-999\.25|-32768|-2147483648|-1e\+\d+|-3\.40282\d*e\+38")
_POSSIBLE = re.compile(r"9{2,}(\.9+)?|-?(9+[678]|7{2,}|8{2,})|-[1-9]0{2,}|32767|65535|2147483647|1e\+\d+")
_COMMONEST = (-999.0, -9999.0, -99999.0, -32768.0)
# The first and last days of databases' and spreadsheets' calendars
_LIMIT_DAYS = np.array(["0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "9999-12-31"], "M8[D]").astype(np.int64)
_VERY_FAR = 10  # in widths of the other values' range


class StandIn(NamedTuple):
    value: float
    cells: int
    is_certain: bool


def are_wanted(style: TextStyle) -> bool:
    """`--missing=""` says that every number is a real value."""
    return "" not in style.missing


def without(values: np.ndarray, stand_ins: Sequence[float]) -> np.ndarray:
    """With NaN in their place."""
    return np.where(np.isin(values, stand_ins), np.nan, values) if stand_ins else values


def _may_stand_in(value: float) -> bool:
    return bool(_RESERVED.fullmatch(text := number_text(value)) or _POSSIBLE.fullmatch(text))


def _is_far(value: float, low: float, high: float) -> bool:
    return max(low - value, value - high) > high - low or value < -1 < 0 <= low


def find_stand_ins(values: np.ndarray) -> list[StandIn]:
    """Those that lie far outside a column's other values, or that are much commoner than their neighbours."""
    present = values[~np.isnan(values)]
    if not len(present) or not (_may_stand_in(present.min()) or _may_stand_in(present.max()) or present.min() < -999):
        return []
    distinct, counts = np.unique(present, return_counts=True)
    lowest, highest = (len([*itertools.takewhile(_may_stand_in, each)]) for each in (distinct, distinct[::-1]))
    if len(others := distinct[lowest : len(distinct) - highest]) < 2:
        return []
    low, middle, high = float(others[0]), float(np.median(others)), float(others[-1])
    is_tried = (distinct < low) | (distinct > high) | np.isin(distinct, _COMMONEST)
    found = []
    for index in np.flatnonzero(is_tried).tolist():
        value, count = float(distinct[index]), int(counts[index])
        gap, is_reserved = max(low - value, value - high), bool(_RESERVED.fullmatch(number_text(value)))
        if gap > _VERY_FAR * (high - low) or (is_reserved and (gap > middle - low or low >= 0)):
            found.append(StandIn(value, count, is_certain=True))
        elif (count > 1 and _is_far(value, low, high)) or (is_reserved and _is_spike(counts, index)):
            found.append(StandIn(value, count, is_certain=False))
    return found


def find_stand_in_days(days: np.ndarray) -> list[float]:
    """Dates such as 9999-12-31 that lie far outside all the others. Alone, such a day only carries times of day."""
    is_limit = np.isin(np.floor(days), _LIMIT_DAYS)
    if not is_limit.any() or not len(others := days[~is_limit & ~np.isnan(days)]):
        return []
    low, high = others.min(), others.max()
    return [day for day in np.unique(days[is_limit]).tolist() if max(low - day, day - high) > max(high - low, 3650)]


def _is_spike(counts: np.ndarray, index: int) -> bool:
    neighbours = np.r_[counts[max(0, index - 2) : index], counts[index + 1 : index + 3]]
    return bool(counts[index] > 3 * neighbours.max() + 2)


def expected_stand_ins(values: np.ndarray) -> list[float]:
    """The commonest stand-ins that later data could hold, since they lie far outside these values."""
    if np.isnan(values).all():
        return []
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return [value for value in _COMMONEST if value < low and _is_far(value, low, high)]
