"""A table in memory, before anything is known about its columns."""

import functools
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jitnet.core.errors import DataError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.data.tables import cells
from jitnet.data.tables.stand_ins import StandIn

_CELLS_NAMED = 5
_SECONDS_OF_SILENCE = 3


@dataclass(frozen=True)
class Column:
    """A cell is a plain number, an index into `texts`, both or, if it is empty, neither (NaN and −1)."""

    name: str
    numbers: np.ndarray
    codes: np.ndarray
    texts: list[str]

    @classmethod
    def of(cls, name: str, values: np.ndarray, rows: np.ndarray, texts: Iterable[str]) -> "Column":
        """From the numbers, and the texts of some rows."""
        if not len(rows):
            return cls(name, values, np.broadcast_to(np.int32(-1), values.shape), [])
        index: dict[str, int] = defaultdict(itertools.count().__next__)
        codes = np.full(len(values), -1, np.int32)
        codes[rows] = np.fromiter(map(index.__getitem__, texts), np.int32, len(rows))
        return cls(name, values, codes, [text.strip() for text in index])

    def take(self, rows: Any) -> "Column":
        """With only the texts that these rows use."""
        if not self.texts:
            return Column.of(self.name, self.numbers[rows], np.zeros(0, int), [])
        used, codes = np.unique(np.r_[-1, self.codes[rows]], return_inverse=True)
        return Column(
            self.name, self.numbers[rows], (codes[1:] - 1).astype(np.int32), [self.texts[i] for i in used[1:]]
        )

    def with_numbers(self, is_replaced: np.ndarray, numbers: np.ndarray | float) -> "Column":
        """With plain numbers in place of some cells. NaN empties a cell."""
        if not is_replaced.any():
            return self
        codes = np.where(is_replaced, np.int32(-1), self.codes)
        return Column(self.name, np.where(is_replaced, numbers, self.numbers), codes, self.texts).take(slice(None))

    @property
    def is_plain(self) -> bool:
        """Whether every cell is a plain number or empty."""
        return not (self.texts and (np.isnan(self.numbers) & (self.codes >= 0)).any())

    def each_text(self, function: Callable[[str], Any], otherwise: Any) -> np.ndarray:
        """The function's value for each cell that has text."""
        if not self.texts:
            return np.broadcast_to(otherwise, self.codes.shape)
        return np.array([*map(function, self.texts), otherwise])[self.codes]

    def days(self, order: str, century: int = cells.USUAL_CENTURY) -> np.ndarray:
        """`cells.parse_date` of each of the `texts`. That is slow, so it is done once for each order."""
        if (order, century) not in (parsed := vars(self).setdefault("_days", {})):
            parsed[order, century] = np.array([cells.parse_date(text, order, century) for text in self.texts])
        return parsed[order, century]

    def text_at(self, row: int) -> str:
        number, code = self.numbers[row], self.codes[row]
        return self.texts[code] if code >= 0 else "" if math.isnan(number) else cells.number_text(number)

    def text_of_each(self) -> list[str]:
        return list(map(self.text_at, range(len(self.codes))))

    def groups(self) -> tuple[np.ndarray, list[str]]:
        return self.categories((), key=cells.group_key)

    def categories(
        self,
        missing: tuple[str, ...],
        known: Container[str | None] = (),
        key: Callable[[str], Any] = cells.code_key,
    ) -> tuple[np.ndarray, list[str]]:
        """Each cell's category, or −1 if it is missing, and each category's most frequent spelling."""
        is_number = (self.codes < 0) & ~np.isnan(self.numbers)
        values, inverse = np.unique(self.numbers[is_number], return_inverse=True)
        spellings = [*self.texts, *map(cells.number_text, values)]
        codes = self.codes.copy()
        codes[is_number] = len(self.texts) + inverse
        found: dict[Any, int] = {}
        others = {text for text in spellings if not cells.is_missing(text)}
        kept = others | {text for text in spellings if text not in others and text in known}
        if len(others) > 1 and all(len(text) == 2 and text.isupper() and text.isalpha() for text in others):
            kept.add("NA")  # among codes such as EU and AS, it is one more
        if missing:
            numbers = {cells.plain_number(text) for text in missing if text == cells.category_key(text)} - {math.nan}
            kept = {text for text in kept if text not in missing and cells.plain_number(text) not in numbers}
        are_truths = all(cells.truth_of(text) is not None for text in others)
        key = cells.truth_of if are_truths else key
        names, mapping = list[str](), np.full(len(spellings) + 1, -1, np.int32)
        for index in np.argsort(-np.bincount(codes + 1, minlength=len(mapping))[1:], kind="stable").tolist():
            if spellings[index] in kept:
                mapping[index] = found.setdefault(key(spellings[index]), len(found))
                if len(found) > len(names):
                    names.append(spellings[index])
        return mapping[codes], names


@dataclass(frozen=True)
class Table:
    """`records` numbers each row within its source, and `place` turns such a number into words, such as "line 7"."""

    source: str
    columns: list[Column]
    records: np.ndarray
    place: Callable[[int], str]
    has_header: bool = True
    decimal: str = "."
    skipped: Mapping[str, int] = field(default_factory=dict)  # the rows that hold no data, by kind
    remark: str = ""  # on a choice that the reader made
    is_curated: bool = False  # if a program chose its columns, one that counts the rows is meant as a number
    shows_decimal: bool = False  # otherwise `decimal` is only the usual mark
    stand_ins: Mapping[str, Sequence[StandIn]] = field(default_factory=dict)  # those emptied, by the target's name

    def __len__(self) -> int:
        return len(self.records)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        """By the exact names and by their keys, so that a wide table is not searched for each of its columns."""
        exact, keyed = defaultdict(list), defaultdict(list)
        for column in self.columns:
            exact[column.name].append(column)
            keyed[cells.name_key(column.name)].append(column)
        return {**keyed, **exact}

    def __getitem__(self, wanted: str | int) -> Column:
        if isinstance(wanted, str) and len(found := self._by_name.get(wanted.strip(), [])) == 1:
            return found[0]
        if isinstance(wanted, str) and not found and len(found := self._by_name.get(cells.name_key(wanted), [])) == 1:
            return found[0]
        return self.columns[position_of(wanted, self.names, self.source, self.has_header)]

    def groups(self, names: Sequence[str | int]) -> tuple[np.ndarray, list[tuple[str, ...]]]:
        """Each row's combination of values in these columns, or −1 if all are missing; and each one's values."""
        if not names:
            return np.zeros(len(self), np.int64), [()]
        codes, values = zip(*(self[name].groups() for name in names), strict=True)
        used, groups = np.unique(np.c_[np.full(len(names), -1), codes], axis=1, return_inverse=True)
        keys = [
            tuple(own[code] if code >= 0 else "" for own, code in zip(values, each, strict=True)) for each in used.T
        ]
        return groups.reshape(-1)[1:] - 1, keys[1:]

    def with_only(self, names: Sequence[str]) -> "Table":
        return replace(self, columns=[replace(self[name], name=name) for name in names])

    def take(self, rows: Any) -> "Table":
        return replace(self, columns=[column.take(rows) for column in self.columns], records=self.records[rows])

    def name_cells(self, column: Column, is_named: np.ndarray) -> str:
        """As in "line 7 has 'x', line 9 has 'y'"."""
        rows = np.flatnonzero(is_named)
        named = [
            f"{self.place(int(self.records[row]))} has {column.text_at(row)[:60]!r}" for row in rows[:_CELLS_NAMED]
        ]
        return ", ".join(named) + (
            f" and {len(rows) - len(named):,} more are like these" if len(rows) > len(named) else ""
        )


def position_of(wanted: str | int, names: Sequence[str], source: str, has_header: bool = True) -> int:
    """Of the column with this name, however it is spaced or cased; or else at this position."""
    for key in (str, cells.name_key):
        found = [position for position, name in enumerate(names) if key(name) == key(str(wanted).strip())]
        if len(found) > 1:
            raise DataError(f"{source} has {len(found)} columns named {wanted!r}. Give each a name of its own.")
        if found and not isinstance(wanted, int):
            return found[0]
    if str(wanted).removeprefix("-").isdecimal() and -len(names) <= int(wanted) < len(names):
        return int(wanted) % len(names)
    by_position = f"It has no header, so give a position from 0 to {len(names) - 1}, or -1 for the last."
    hint = suggest(wanted, names) if has_header else f"{by_position} If its first row does hold names, add --header."
    raise UnknownNameError(f"{source} has no column {wanted!r}. {hint}")


class _GrowingColumn:
    """Grows in place. Keeping the pieces would take twice the memory, which the system never gets back."""

    def __init__(self, name: str) -> None:
        self._name, self._numbers, self._codes = name, bytearray(), bytearray()
        self._index: dict[str, int] = defaultdict(itertools.count().__next__)

    def add(self, part: Column) -> None:
        self._numbers += part.numbers.data
        if part.texts:
            self._add_codes(part.each_text(self._index.__getitem__, -1).astype(np.int32))

    def _add_codes(self, latest: np.ndarray) -> None:
        """After those of any rows without text."""
        self._codes += np.full(len(self._numbers) // 8 - len(self._codes) // 4 - len(latest), -1, np.int32).data
        self._codes += latest.data

    def finished(self) -> Column:
        if not self._index:
            return Column.of(self._name, np.frombuffer(self._numbers), np.zeros(0, int), [])
        self._add_codes(np.zeros(0, np.int32))
        return Column(self._name, np.frombuffer(self._numbers), np.frombuffer(self._codes, np.int32), list(self._index))


def joined(pieces: Iterable[Table], say: Callable[[str], None] = lambda line: None) -> Table:
    """`say` hears how far a long read has come."""
    columns, records, skipped = list[_GrowingColumn](), list[np.ndarray](), Counter[str]()
    said = time.monotonic()
    for piece in pieces:
        if time.monotonic() - said > _SECONDS_OF_SILENCE:
            say(f"Reading {piece.source}: {sum(map(len, records)) + len(piece):,} rows so far")
            said = time.monotonic()
        columns = columns or [_GrowingColumn(name) for name in piece.names]
        for column, part in zip(columns, piece.columns, strict=True):
            column.add(part)
        records.append(piece.records)
        skipped.update(piece.skipped)
    return replace(
        piece, columns=[each.finished() for each in columns], records=np.concatenate(records), skipped=skipped
    )
