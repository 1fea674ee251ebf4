"""A column's cells as numbers, dates or known categories. Cells that do not fit are named."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data.tables import cells
from jitnet.data.tables.durations import DURATION, parse_duration
from jitnet.data.tables.table import Column, Table

TEXTS_TRIED = 200  # to see what kind a column is


class Reading(NamedTuple):
    values: np.ndarray  # NaN where a cell is missing or odd
    is_odd: np.ndarray

    def required(self, table: Table, column: Column, kind: str, more_mends: str = "") -> np.ndarray:
        if self.is_odd.any():
            if not table.has_header and self.is_odd[0] and not table.records[0]:
                more_mends += ". If the first row holds names, add --header"
            raise DataError(
                f"In {table.source}, the column {column.name!r} holds {kind}, but "
                f"{table.name_cells(column, self.is_odd)}. "
                f"Correct that, or name what stands for a missing value with --missing TEXT{more_mends}."
            )
        return self.values


def kind_of(unit: str) -> str:
    """What a column of numbers holds, for a message."""
    return "lengths of time, each with its unit" if unit == DURATION else "numbers"


def _reading(column: Column, values: np.ndarray, numbers: np.ndarray, missing: tuple[str, ...]) -> Reading:
    is_marked = np.isin(numbers, [cells.plain_number(text) for text in missing]) if missing else False
    unread = np.isnan(values)
    is_gap = np.isnan(column.numbers) | is_marked
    if column.texts:  # only the texts that could not be read are looked at again
        codes = np.unique(column.codes[unread & (column.codes >= 0)])
        is_gap &= ~np.isin(column.codes, [code for code in codes if not cells.is_gap(column.texts[code], missing)])
    return Reading(np.where(is_marked, math.nan, values) if missing else values, unread & ~is_gap)


def text_reader(texts: Sequence[str], decimal: str, unit: str = "") -> Callable[[str], float]:
    """For one column's numbers. Where they plainly use the other decimal mark than the file, that holds."""
    if unit == DURATION:
        return parse_duration
    marks = {cells.decimal_mark_in(text.removesuffix(unit)) for text in texts[:TEXTS_TRIED]} & {".", ","}
    mark = str(marks.pop()) if len(marks) == 1 else decimal
    return lambda text: cells.parse_number(text.removesuffix(unit), mark)


def as_numbers(column: Column, decimal: str, missing: tuple[str, ...], unit: str = "") -> Reading:
    values = column.numbers
    if not column.is_plain:
        parsed = np.full(len(column.texts) + 1, math.nan)
        codes = np.unique(column.codes[np.isnan(values) & (column.codes >= 0)])
        texts = [column.texts[code] for code in codes.tolist()]
        parse = text_reader(texts, decimal, unit)
        parsed[codes] = [math.nan if text in missing else parse(text) for text in texts]
        values = np.where(np.isnan(values), parsed[column.codes], values)
    read = _reading(column, values, values, missing)
    if unit == DURATION:  # where a bare number other than 0 could be in any unit
        return Reading(read.values, read.is_odd | ((column.codes < 0) & (np.abs(read.values) > 0)))
    return read


def as_truths(column: Column, read: Reading) -> Reading:
    """Numbers that are all 0 or 1 in training may later come as words."""
    truths = column.each_text(lambda text: {True: 1.0, False: 0.0}.get(cells.truth_of(text), math.nan), math.nan)  # type: ignore[arg-type]
    return Reading(np.where(read.is_odd, truths, read.values), read.is_odd & np.isnan(truths))


def as_dates(column: Column, order: str, missing: tuple[str, ...], century: int = cells.USUAL_CENTURY) -> Reading:
    return _reading(column, np.r_[column.days(order, century), math.nan][column.codes], column.numbers, missing)


def date_order_of(table: Table, column: Column, usual: str = cells.UNKNOWN_ORDER) -> str:
    """The order under which more cells are dates. If both read all alike but differently, `usual` must say."""
    if not (doubtful := [index for index, text in enumerate(column.texts) if not text[:4].isdigit()]):
        return usual
    day_first, month_first = (column.days(order)[doubtful] for order in cells.DATE_ORDERS)
    unread = np.isnan(day_first).sum() - np.isnan(month_first).sum()
    if unread:
        return "mdy" if unread > 0 else "dmy"
    differs = np.abs(day_first - month_first) > 0
    if differs.any() and usual == cells.UNKNOWN_ORDER:
        example = column.codes == doubtful[np.argmax(differs)]
        raise DataError(
            f"In {table.source}, {table.name_cells(column, example & (np.cumsum(example) == 1))} in the column "
            f"{column.name!r}, and no date there "
            "shows whether the day or the month comes first. Say so with --date-order dmy or --date-order mdy."
        )
    return usual


def _positions(names: Sequence[str], known: Sequence[str | None]) -> list[int]:
    """A code that is not known as it is spelled goes by its value, since a spreadsheet may have made 7 of 007."""
    spelled = {cells.code_key(name): index for index, name in enumerate(known) if name}
    by_value = {cells.category_key(name): index for index, name in reversed([*enumerate(known)]) if name}
    found = [spelled.get(cells.code_key(name), by_value.get(cells.category_key(name), -1)) for name in names]
    long = {name: index for name, index in spelled.items() if abs(cells.plain_number(name)) >= cells.LARGEST_EXACT}
    if long and all(name == cells.number_text(float(name)) for name in long):  # they were rounded to floats
        rounded = (cells.number_text(cells.plain_number(name)) for name in names)
        return [long.get(name, index) for name, index in zip(rounded, found, strict=True)]
    return found


def as_indices(column: Column, known: Sequence[str | None], missing: tuple[str, ...]) -> Reading:
    """Each cell's position in `known`, where None stands for a missing value. Others are −1, and odd if not missing."""
    codes, names = column.categories(missing, known)
    by_code = _positions(names, known)
    if -1 in by_code and len(known) <= 3:
        truths = {cells.truth_of(name, may_be_short=True): index for index, name in enumerate(known) if name}
        if set(truths) == {False, True} and len(truths) == sum(map(bool, known)):
            by_code = [truths.get(cells.truth_of(name, may_be_short=True), -1) for name in names]
    indices = np.array([*by_code, known.index(None) if None in known else -1])[codes]
    return Reading(indices, (indices < 0) & (codes >= 0))
