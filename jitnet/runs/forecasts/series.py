"""A table as series, each with a row for every step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data.tables import reading
from jitnet.data.tables.calendars import MONDAY, months_of
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock import Clock, differences
from jitnet.data.tables.table import Table
from jitnet.data.tables.time_forms import moments_of
from jitnet.runs.recipe import SeriesInputs

MANY_ABSENT = 0.05  # of the steps; working days lose less to holidays
_LONGEST_GAP = 2000  # in steps. A longer one is held as this, which no window spans either.
_WEEKS = "Weeks must be numbered as in ISO 8601, each with the year of its Thursday; otherwise give their dates. "
_LEAST_FILL_VALUE, _FILL_FACTOR = 1e9, 1e4


@dataclass(frozen=True)
class Series:
    """`values` has the target and then the covariates, with NaN where they are missing.

    It begins with the first target, and `end` is one past the last. Later rows can hold what is known ahead.
    """

    keys: tuple[str, ...]  # its value in each of the group's columns
    values: np.ndarray
    end: int
    times: np.ndarray  # for each row, and at least the forecast's steps after the end

    @property
    def name(self) -> str:
        return " / ".join(self.keys)


def groups_of(table: Table, columns: Sequence[str | int]) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Each row's series, numbered in the order of their first rows; and their keys."""
    codes, keys = table.groups(columns)
    used, firsts, groups = np.unique(codes, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return np.argsort(order)[groups], [[*keys, ("",) * len(columns)][code] for code in used[order]]


def _columns(table: Table, inputs: SeriesInputs, style: TextStyle, odd: Counter[tuple[str, str]]) -> np.ndarray:
    columns = list(inputs.table.values(table, style))
    for category in inputs.table.categories:
        read = reading.as_indices(table[category.column], category.values, inputs.table.missing + style.missing)
        odd["unseen or rare in training", category.column] += int(np.count_nonzero(read.is_odd))
        is_missing = (read.values < 0) & ~read.is_odd
        columns += [np.where(is_missing, np.nan, read.values == code) for code in range(len(category.values))]
    return np.array(columns).T


def _are_fill_values(values: np.ndarray) -> np.ndarray:
    """Marks such as 1e20: huge, beyond a wide gap above all the other values, and no more than those."""
    sizes = np.abs(values)
    if not (sizes >= _LEAST_FILL_VALUE).any():
        return np.zeros(len(values), bool)
    ordered = np.sort(sizes[sizes > 0])
    above = ordered[1:][(ordered[1:] >= _FILL_FACTOR * ordered[:-1]) & (ordered[1:] >= _LEAST_FILL_VALUE)]
    return next((sizes >= least for least in above if 2 * (ordered >= least).sum() <= len(ordered)), sizes < 0)


def _on_steps(values: np.ndarray, places: np.ndarray, inputs: SeriesInputs) -> np.ndarray:
    """The rows of one step give their mean, or for the target their sum, with an empty cell counted as that mean."""
    sums, counts = np.zeros((2, places[-1] + 1, values.shape[1]))
    np.add.at(sums, places, np.nan_to_num(values))
    np.add.at(counts, places, ~np.isnan(values))
    own = sums / np.where(counts, counts, np.nan)
    if inputs.repeats == "sum":
        own[:, 0] = sums[:, 0] * (np.bincount(places) / np.where(counts[:, 0], counts[:, 0], np.nan))
    if inputs.absent == "zero":
        is_absent = np.bincount(places) == 0
        is_absent[np.flatnonzero(counts[:, 0])[-1] :] = False
        own[is_absent, 0] = 0
    return own


def _in_whole_periods(clock: Clock, times: np.ndarray, has_target: np.ndarray, notes: list[str]) -> np.ndarray:
    """Which rows to add up. The file's first or last period is incomplete if it stops much shorter than others do."""
    moments = np.unique(times[has_target])
    starts, firsts = np.unique(clock.floored(moments), return_index=True)
    is_kept = np.ones(len(times), bool)
    if len(starts) > 2:
        ends = clock.floored(starts + (clock.moved(starts[0], np.arange(1, 2)) - starts[0]) * 1.2)
        margins = moments[firsts] - starts, ends - moments[np.r_[firsts[1:], 0] - 1]
        for which, place, own in (("first", 0, margins[0]), ("last", -1, margins[1])):
            # A period with a holiday stops short too, so it must not set the limit.
            low, high = np.quantile(others := np.delete(own, place), (0.25, 0.75))
            usual = min(others.max(), high + 3 * (high - low) + 0.07 * (ends[0] - starts[0]))
            if own[place] > usual + 0.02 * (ends[0] - starts[0]):
                is_kept &= (clock.floored(times) != starts[place]) | ~has_target
                notes.append(f"The {which} period, from {clock.texts(starts[[place]])[0]}, is incomplete and left out.")
    return is_kept


def _check_repeats(table: Table, inputs: SeriesInputs, rows: np.ndarray, times: np.ndarray, values: np.ndarray) -> None:
    """`rows` are those of one series, in order. A copy of a row may repeat its time, and so may a clock change."""
    clock, repeats = inputs.table.clock, np.flatnonzero(np.diff(times[rows]) == 0)
    assert clock
    own, before, moments = values[rows[repeats + 1]], values[rows[repeats]], times[rows[repeats]]
    is_copy = ((own == before) | (np.isnan(own) & np.isnan(before))).all(1) & (len(repeats) <= 1 + len(rows) // 20)
    is_sunday_night = ((moments - MONDAY) % 7 - 6 >= 0) & (moments % 1 < 4 / 24)
    is_clock_change = is_sunday_night & (clock.unit == "plain" and clock.is_dated and clock.step < 0.05)
    if len(wrong := repeats[~is_copy & ~is_clock_change]):
        place = table.place(int(table.records[rows[wrong[0] + 1]]))
        raise DataError(
            f"In {table.source}, {place} has the same {' and '.join(map(repr, clock.columns))} as another row "
            f"({len(wrong):,} such in all). {_WEEKS if 'week' in clock.parts.values() else ''}"
            "If they are transactions, train with --every day, week or month, which adds them up. If they belong to "
            "several series, name what tells those apart with --group. To average them, train with --repeats mean."
        )


def _check_step(table: Table, inputs: SeriesInputs, times: np.ndarray, groups: np.ndarray) -> None:
    """The rows are in order. With a finer step than the model has they would be averaged."""
    clock = inputs.table.clock
    assert clock
    apart = np.rint(differences(clock.in_steps(times), groups)[differences(times, groups) > 0])
    has_calendar = clock.calendar or clock.unit != "plain"
    is_finer = inputs.repeats == "refuse" and has_calendar and np.sum(apart == 0) > 1 + len(apart) / 10
    if is_finer or (np.count_nonzero(apart) > 3 and np.mean(apart[apart > 0] == 1) < 0.1):
        raise DataError(f"The model takes {clock.describe()}, but the rows of {table.source} are not one step apart.")


def _check_stray_dates(table: Table, clock: Clock, times: np.ndarray) -> None:
    """A mistyped date, or one such as 1970-01-01, would add more zeros than the file has steps."""
    steps = clock.in_steps(moments := np.unique(times))
    if len(gaps := np.diff(steps)) > 10 and gaps.max() > max(30, 3 * (gaps.sum() - gaps.max())):
        first, last = clock.texts(moments[gaps.argmax() :][:2])
        raise DataError(
            f"{table.source} has no row between {first} and {last}, which is most of its time. If one of these is a "
            "mistake, correct it or delete its row. If the values between them are unknown, train with --absent gap."
        )


def _times(table: Table, inputs: SeriesInputs, style: TextStyle) -> np.ndarray:
    assert inputs.table.clock
    if np.isnan(times := inputs.table.times(table, style)).any():
        place = table.place(int(table.records[np.isnan(times).argmax()]))
        raise DataError(
            f"In {table.source}, {place} has no {inputs.table.clock.column!r}. Give it its time, or delete it."
        )
    return times


def read_series(
    table: Table, inputs: SeriesInputs, style: TextStyle, odd: Counter[tuple[str, str]], notes: list[str]
) -> list[Series]:
    """Those without any target are left out. `odd` counts unusual cells, by their kind and their column."""
    clock, target = inputs.table.clock, inputs.table.numbers[0].column
    (groups, keys), values = groups_of(table, inputs.table.groups), _columns(table, inputs, style, odd)
    if not (has_target := ~np.isnan(values[:, 0])).any():
        raise DataError(f"No row of {table.source} has a value for {target!r}.")
    times, is_kept = _times(table, inputs, style) if clock else np.zeros(len(table)), np.ones(len(table), bool)
    is_empty = ~has_target & (times <= times[has_target].max())  # later ones are still to come
    if inputs.empty_is_zero:
        values[is_empty, 0], has_target = 0, has_target | is_empty
    elif inputs.repeats == "sum" and inputs.absent == "zero" and is_empty.mean() >= MANY_ABSENT:
        raise DataError(
            f"In {table.source}, {is_empty.mean():.0%} of the cells of {target!r} are empty. If they count as nothing "
            "in the sums, train with --absent zero. If they are unknown, train with --absent gap."
        )
    if clock and inputs.adds_up:
        is_kept, times = _in_whole_periods(clock, times, has_target, notes), clock.floored(times)
    order = np.lexsort((times, groups))
    order, last_time = order[is_kept[order]], times[has_target & is_kept].max()
    if clock and inputs.is_regular and inputs.absent != "zero" and not inputs.adds_up:
        _check_step(table, inputs, times[order], groups[order])
    if clock and inputs.absent == "zero":
        _check_stray_dates(table, clock, times[has_target])
    found = []
    for key, rows in zip(
        keys, np.split(order, np.cumsum(np.bincount(groups[order], minlength=len(keys)))[:-1]), strict=True
    ):
        for index, number in enumerate(inputs.table.numbers):
            fills = rows[_are_fill_values(values[rows, index])]
            values[fills, index] = np.nan
            odd["fill values such as 1e20, and taken as missing", number.column] += len(fills)
        if not (present := np.flatnonzero(~np.isnan(values[rows, 0]))).size:
            odd["in a series without any value", target] += len(rows)
            continue
        if clock and inputs.repeats == "refuse":
            _check_repeats(table, inputs, rows, times, values)
        for number, count in zip(
            inputs.table.numbers, np.isnan(values[rows[present[0] : present[-1]]]).sum(0), strict=False
        ):
            odd["missing", number.column] += count
        rows = rows[present[0] :]
        found.append(_series(key, values[rows], times[rows], last_time, inputs, odd))
    return found


def _series(
    key: tuple[str, ...], values: np.ndarray, times: np.ndarray, last_time: float, inputs: SeriesInputs,
    odd: Counter[tuple[str, str]],
) -> Series:  # fmt: skip
    """From its rows in order, of which the first has a target."""
    clock, places = inputs.table.clock, np.arange(len(times))
    if inputs.absent == "zero" and last_time not in times:  # it has sold nothing since its last row
        at = int(np.searchsorted(times, last_time))
        times, values = np.insert(times, at, last_time), np.insert(values, at, np.nan, 0)
        values[at, 0] = 0
    if clock and inputs.is_regular:
        steps = clock.in_steps(times)
        places = np.r_[0, np.cumsum(np.minimum(np.diff(np.rint(steps - steps[0])), _LONGEST_GAP))].astype(int)
    elif clock and inputs.repeats == "sum":
        places = np.unique(times, return_inverse=True)[1]
    if inputs.repeats == "sum":
        is_empty = np.isnan(values[:, 0])
        odd["empty, and counted as the mean of their step", inputs.table.numbers[0].column] += int(
            np.isin(places[is_empty], places[~is_empty]).sum()
        )
    elif not inputs.adds_up:
        odd["averaged with another row of the same step", inputs.table.numbers[0].column] += int(
            np.count_nonzero(np.diff(places) == 0)
        )
    last = np.flatnonzero(~np.isnan(values[:, 0]))[-1]
    own, end = _on_steps(values, places, inputs), int(places[last]) + 1
    moments = np.zeros(max(len(own), end + inputs.steps))
    if clock:
        moments[:] = np.interp(np.arange(len(moments)), places, times)
        given = last if inputs.is_regular else len(times) - 1  # uneven times ahead are best known from the rows
        ahead = np.arange(places[given] + 1, len(moments))
        if clock.unit == "month" and months_of(times[given] + 1) != months_of(times[given]):
            # The last month may be too short for the usual day, such as the 30th.
            dates = moments_of(times[: given + 1])
            given = (dates - dates.astype("M8[M]")).argmax()
        moments[ahead] = clock.moved(times[given], ahead - places[given])
    return Series(key, own, end, moments)
