"""How the training file wrote its values, so that a later file that writes them otherwise is read on the same scale."""

import datetime
from dataclasses import replace
from typing import Literal

import numpy as np
import pydantic

from jitnet.core.errors import DataError
from jitnet.data.tables import reading
from jitnet.data.tables.stored import Stored
from jitnet.data.tables.table import Column, Table
from jitnet.data.tables.zones import zoned

_ROWS_TRIED = 1000


def _in_utc(text: str) -> str:
    return str(moment.astimezone(datetime.UTC)) if (moment := zoned(text)) else text


def _is_in_utc(text: str) -> bool:
    return (moment := zoned(text)) is not None and not moment.utcoffset()


def _zone_of(column: Column) -> Literal["utc", "local"] | None:
    are_in_utc = {_is_in_utc(text) for text in column.texts[:: 1 + len(column.texts) // _ROWS_TRIED] if zoned(text)}
    return "utc" if are_in_utc == {True} else "local" if are_in_utc == {False} else None


def _are_percentages(column: Column) -> np.ndarray:
    return column.each_text(lambda text: "%" in text, False)


def _holds_fractions(column: Column, decimal: str) -> bool:
    """Whether the numbers have no per cent sign, and nearly all lie within ±1."""
    sample = column.take(slice(None, None, 1 + len(column.numbers) // _ROWS_TRIED))
    values = reading.as_numbers(sample, decimal, ()).values
    values = values[~np.isnan(values)]
    return bool((values % 1).any() and np.mean(np.abs(values) <= 1) >= 0.9 and not _are_percentages(sample).any())


def _as_fractions(column: Column, decimal: str, is_changed: np.ndarray) -> Column:
    if not is_changed.any():
        return column
    values = reading.as_numbers(column, decimal, ()).values
    return column.with_numbers(is_changed & ~np.isnan(values), np.round(values / 100, 15))


class Conventions(Stored):
    """The defaults are those of a model file that records none."""

    shows_decimal: bool = True  # False if no number of the training file showed its decimal mark
    reads_percent_format: bool = (
        False  # whether a workbook's cell that is shown as 12% is 12, and not the 0.12 it holds
    )
    fractions: list[str] = pydantic.Field(default_factory=list)  # the columns in which 12% is 0.12
    zones: dict[str, Literal["utc", "local"]] = pydantic.Field(
        default_factory=dict
    )  # of the columns whose times all had a zone
    target_stand_ins: list[float] = pydantic.Field(default_factory=list)

    @classmethod
    def of(cls, table: Table) -> "Conventions":
        return cls(
            shows_decimal=table.shows_decimal,
            reads_percent_format=True,
            fractions=[column.name for column in table.columns if _holds_fractions(column, table.decimal)],
            zones={column.name: zone for column in table.columns if (zone := _zone_of(column))},
            target_stand_ins=sorted({each.value for found in table.stand_ins.values() for each in found}),
        )

    def applied(self, table: Table, column: Column, name: str, is_target: bool) -> Column:
        """The table's column as the training file would have had it, under this name."""
        if column.texts and name in self.fractions:
            column = _as_fractions(column, table.decimal, _are_percentages(column))
        elif column.texts and not self.reads_percent_format:
            column = _as_fractions(column, table.decimal, _are_percentages(column) & ~np.isnan(column.numbers))
        if self.zones.get(name) == "utc":
            column = replace(column, texts=[*map(_in_utc, column.texts)])
        elif name in self.zones and (is_in_utc := column.each_text(_is_in_utc, False)).any():
            raise DataError(
                f"The model was trained on local times in {name!r}, but those of {table.source} are in UTC: "
                f"{table.name_cells(column, is_in_utc)}. Convert them to local times without a zone."
            )
        if is_target and self.target_stand_ins:
            values = reading.as_numbers(column, table.decimal, ()).values
            column = column.with_numbers(np.isin(values, self.target_stand_ins), np.nan)
        return column
