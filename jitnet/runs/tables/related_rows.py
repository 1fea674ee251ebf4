"""Finding the rows of a table that must stay on one side of a split: copies, and rows that share an ID."""

import re
from collections.abc import Container, Iterable, Mapping

import numpy as np

from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Column, Table

_NAMES_AN_ENTITY = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|patient|subject|participant|person|user|customer|client|account|session|speaker)"
    r"([\W_]?(id|no|nr|num|number|code|name|#))?$)|[a-z]I[dD]$"
)
_IS_A_CODE = re.compile(r"(?=.*\d)(?=.*[^\W\d])[\w-]+")
_LARGEST_GROUP = 0.25  # of the rows; a value that is commoner than this is a common case or a placeholder
_MOST_COPIES = 20  # of the average row; beyond it the table lists a few common cases again and again
_FEW_ROWS = 10  # for each value, which makes a column an ID whatever its name
_MANY_VALUES, _SOME_VALUES = 20, 6
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def _as_groups(codes: np.ndarray) -> np.ndarray:
    """Group numbers from 0. A row with a negative code, which stands for a missing cell, is a group by itself."""
    return np.unique(np.where(codes < 0, -1 - np.arange(len(codes)), codes), return_inverse=True)[1]


def _without_common_values(codes: np.ndarray) -> np.ndarray:
    """With −1 in their place."""
    return np.where(np.bincount(codes + 1)[codes + 1] > _LARGEST_GROUP * len(codes), -1, codes)


def _equal_rows(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """The groups of rows that are equal in all the columns, found by a 64-bit hash."""
    hashes = np.zeros(rows, np.uint64)
    for values in columns:
        bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)
        hashes = (hashes ^ bits ^ (bits >> np.uint64(32))) * _HASH_FACTOR
        hashes ^= hashes >> np.uint64(29)
    return np.unique(hashes, return_inverse=True)[1]


def _connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The smallest groups that keep those of both arguments whole."""
    leaders = np.arange(len(first))
    while True:
        before = leaders
        for groups in (first, second):
            lowest = np.full(len(groups), len(groups))
            np.minimum.at(lowest, groups, leaders)
            leaders = lowest[groups]
        if np.array_equal(leaders := leaders[leaders], before):
            return _as_groups(leaders)


class RelatedRows:
    """`groups` numbers each row's group, and grows coarser with each call. `notes` says why.

    `y` holds class indices, or values of shape (rows, 1).
    """

    def __init__(self, table: Table, y: np.ndarray, groups: np.ndarray | None) -> None:
        self._table, self._classifies = table, y.ndim == 1
        _, self._y, self._counts = np.unique(y.ravel(), return_inverse=True, return_counts=True)
        self._chance_of_a_tie = float(np.square(self._counts / len(y)).sum())
        self.groups = np.arange(len(table)) if groups is None else _as_groups(groups)
        self.notes: list[str] = []

    def join_copies(self, roles: Mapping[str, Role], missing: tuple[str, ...]) -> None:
        """Copies are equal in the columns that the model takes. Rows that are equal by coincidence are not copies."""
        table, rows, columns = self._table, len(self._table), []
        for name, role in roles.items():
            if role.kind == "category":
                columns.append([table[name].categories(missing)[0]])
            elif role.kind != "left out":
                columns.append([table[name].numbers, *([table[name].codes] if table[name].texts else [])])
        by_inputs = _equal_rows((each for column in columns for each in column), rows)
        if (distinct := by_inputs.max() + 1) == rows:
            return
        copies = _as_groups(_without_common_values(by_inputs))
        if self._variation(copies, np.arange(rows)) > (0.5 if self._classifies else 0.05):
            copies = self._with_equal_targets(by_inputs)
        else:
            # Shuffling each column by itself leaves only the coincidences.
            rng = np.random.default_rng(0)
            shuffled = (each[order] for column in columns for order in [rng.permutation(rows)] for each in column)
            excess = _equal_rows(shuffled, rows).max() + 1 - distinct
            if excess <= 0.1 * min(distinct, rows - distinct) or rows > _MOST_COPIES * distinct:
                return
        if self._join(copies):
            count = rows - copies.max() - 1
            self.notes.append(f"Copies: {count:,} row(s) repeat another row, and are held out together with it")

    def _with_equal_targets(self, by_inputs: np.ndarray) -> np.ndarray:
        """Where equal inputs have various targets, only a target that seldom takes a value twice shows the copies."""
        copies = _equal_rows([by_inputs, self._y], len(by_inputs))
        uses = np.bincount(self._y[np.unique(copies, return_index=True)[1]])  # of each value, by different rows
        if self._classifies or uses.mean() > 2:
            return np.arange(len(copies))
        return _as_groups(_without_common_values(np.where(uses[self._y] > 5, -1, copies)))

    def join_ids(self, roles: dict[str, Role], kept: Container[str], later: np.ndarray | None) -> None:
        """Join the rows that share an ID within which the target hardly varies, and leave the ID out of `roles`.

        The `kept` columns are never taken for IDs. `later` marks the later rows of a table in time order.
        """
        inputs = {name for name, role in roles.items() if role.kind != "left out"}
        for name in sorted(roles, key=lambda name: not _NAMES_AN_ENTITY.search(name)):
            role, column = roles[name], self._table[name]
            ids = None if name in kept or inputs == {name} else _repeated_values(column, role, self.groups.max() + 1)
            if ids is not None and self._is_id(column, ids, later) and self._join(_as_groups(ids)):
                self.notes.append(
                    f"Groups: the target hardly varies among the rows that share a value of {name!r}, so they are held "
                    "out together, and the scores are for new values of it. If you will predict for the same ones, add "
                    "--split random."
                )
                # A model could only memorise an ID, whereas a plain number may well be a measurement.
                if role.kind == "category" or (role.kind == "number" and _NAMES_AN_ENTITY.search(name)):
                    roles[name] = Role("left out", "the group")
                    inputs.remove(name)

    def _is_id(self, column: Column, ids: np.ndarray, later: np.ndarray | None) -> bool:
        rows = np.unique(self.groups, return_index=True)[1]  # one of each group, since copies are no evidence
        rows = rows[ids[rows] >= 0]
        values, is_named = np.count_nonzero(np.bincount(ids[rows])), bool(_NAMES_AN_ENTITY.search(column.name))
        expected_differences = (len(rows) - values) * (1 - self._chance_of_a_tie)
        if expected_differences < (5 if is_named else 15):
            return False
        if self._classifies and values < 3 * len(self._counts):  # it is another name for the class
            return False
        is_mostly_there = np.mean(ids >= 0) > 0.5
        if is_named and values >= _MANY_VALUES:
            limit = 0.2 if self._classifies else 0.05
        elif is_named and values >= _SOME_VALUES:
            limit = 0.0
        elif values >= _MANY_VALUES and is_mostly_there and (len(rows) <= _FEW_ROWS * values or _holds_codes(column)):
            limit = 0.05 if self._classifies else 0.01
        else:
            return False
        # Series that go on through time, such as shops' sales, are predicted for the same IDs unless nothing changes.
        if later is not None and not self._classifies and np.isin(ids[later], ids[~later]).mean() > 0.8:
            limit = 0.0
        return self._variation(ids, rows) <= limit

    def _variation(self, groups: np.ndarray, rows: np.ndarray) -> float:
        """How much the targets of two of these rows in one group differ, as a share of how much any two do."""
        rows = rows[np.argsort(groups[rows], kind="stable")]
        is_pair = np.diff(groups[rows]) == 0
        if not is_pair.any() or len(self._counts) == 1:
            return np.inf
        if self._classifies:
            return float(np.mean(np.diff(self._y[rows])[is_pair] != 0)) / (1 - self._chance_of_a_tie)
        ranks = (np.cumsum(self._counts) - self._counts / 2)[self._y]  # so that outliers do not count
        return float(np.square(np.diff(ranks[rows])[is_pair]).mean() / (2 * ranks.var()))

    def _join(self, groups: np.ndarray) -> bool:
        """Returns False if that changes nothing, or would chain too many rows into one group to split the table."""
        joined = _connected(self.groups, groups)
        largest = max(np.bincount(self.groups).max(), 2 * _LARGEST_GROUP * len(groups))
        if joined.max() == self.groups.max() or np.bincount(joined).max() > largest:
            return False
        self.groups = joined
        return True


def _holds_codes(column: Column) -> bool:
    tried = column.texts[:200]
    return sum(bool(_IS_A_CODE.fullmatch(text)) for text in tried) > 0.9 * len(tried)


def _repeated_values(column: Column, role: Role, groups: int) -> np.ndarray | None:
    """Codes for a column of text or whole numbers that could be an ID, with −1 for no value; None for any other."""
    if role.kind == "date" or len(column.texts) == len(column.codes):
        return None
    if column.texts and role.kind != "number":
        return _without_common_values(column.groups()[0])
    is_missing = np.isnan(numbers := column.numbers)
    if not np.array_equal(numbers, np.rint(numbers), equal_nan=True):
        return None
    # Counting is much faster than coding, and rules out most columns of a large table.
    fewest = _SOME_VALUES if _NAMES_AN_ENTITY.search(column.name) else groups / (2 * _FEW_ROWS)
    if not fewest <= np.count_nonzero(np.diff(np.sort(numbers[~is_missing]))) + 1 < np.count_nonzero(~is_missing):
        return None
    return _without_common_values(np.where(is_missing, -1, np.unique(numbers, return_inverse=True)[1]))
