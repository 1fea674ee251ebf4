"""Times with an offset from UTC that changes, as the clocks do in summer. Times are in days since 1970."""

import contextlib
import datetime
import zoneinfo
from collections import defaultdict

import numpy as np

from jitnet.data.tables.table import Column

_DAY = datetime.timedelta(days=1)
_EPOCH = datetime.datetime(1970, 1, 1)


def zoned(text: str) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):
        moment = datetime.datetime.fromisoformat(text.replace(" UTC", "Z"))
        return moment if moment.tzinfo else None
    return None


def _offset_of(moment: datetime.datetime) -> float:
    return (moment.utcoffset() or 0 * _DAY) / _DAY


def offsets_in(column: Column) -> np.ndarray:
    """NaN for a cell that has none."""
    return column.each_text(lambda text: _offset_of(moment) if (moment := zoned(text)) else np.nan, np.nan)


def in_zone(time: float, zone: str) -> datetime.datetime:
    moment = _EPOCH.replace(tzinfo=datetime.UTC) + datetime.timedelta(seconds=round(time * 86_400))
    return moment.astimezone(zoneinfo.ZoneInfo(zone))


def offset_at(time: float, zone: str) -> float:
    return _offset_of(in_zone(time, zone))


def in_utc(local: np.ndarray, column: Column, zone: str) -> np.ndarray:
    """A cell without an offset is taken to be in the zone."""
    offsets, rules = offsets_in(column).copy(), zoneinfo.ZoneInfo(zone)
    for row in np.flatnonzero(np.isnan(offsets) & ~np.isnan(local)):
        offsets[row] = _offset_of((_EPOCH + float(local[row]) * _DAY).replace(tzinfo=rules))
    return local - offsets


def zone_of(local: np.ndarray, column: Column) -> str | None:
    """None unless the offset changes. Of the zones that change so, one whose next year is that of most of them."""
    if not (column.texts and zoned(column.texts[0])):
        return None
    offsets = offsets_in(column)
    times, firsts = np.unique((local - offsets)[is_there := ~np.isnan(local - offsets)], return_index=True)
    offsets = offsets[is_there][firsts]
    if not len(changes := np.flatnonzero(np.diff(offsets))):
        return None
    tried, by_future = np.r_[0, changes, changes + 1, -1], defaultdict(list)

    for zone in sorted(zoneinfo.available_timezones()):
        if all(offset_at(times[row], zone) == offsets[row] for row in tried):
            by_future[tuple(offset_at(times[-1] + days, zone) for days in range(0, 366, 7))].append(zone)
    return max(by_future.values(), key=len, default=["UTC"])[0]
