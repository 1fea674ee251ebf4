"""Dividing a table's rows, so that the scores say how a model will do on new rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data import splits
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.clock_search import possible_clocks
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.runs import problem
from jitnet.runs.config.schema import Config
from jitnet.runs.problem import Backtest
from jitnet.runs.tables.columns import listed
from jitnet.runs.tables.related_rows import RelatedRows

_LATER_SHARE = 0.2
_FEWEST_ROWS_IN_TIME = 20


class TableSplit(NamedTuple):
    split: splits.Split
    how: str  # the rows were chosen, in words
    notes: list[str]
    folds: Sequence[np.ndarray] = ()
    backtest: Backtest | None = None
    groups: np.ndarray | None = None  # of the rows that must stay together


def split_table(table: Table, y: np.ndarray, roles: dict[str, Role], config: Config) -> TableSplit:
    """`y` holds class indices, or values of shape (rows, 1). An ID that becomes the group is left out of `roles`."""
    labels, groups = y if y.ndim == 1 else None, None
    if config.groups:
        groups = table.groups(config.groups)[0]
        groups = np.where(groups < 0, -1 - np.arange(len(groups)), groups)  # rows without one have nothing in common
    has_folds, related, time = (config.folds or 1) > 1, RelatedRows(table, y, groups), None
    if config.split != "random" and (has_folds or problem.validation_fraction(config, len(table))):
        time = _later_rows(table, roles, config.text_style())
        related.join_copies(roles, config.text_style().missing)
        besides_text = {name: role for name, role in roles.items() if role.kind not in ("text", "left out")}
        if besides_text and any(role.kind == "text" for role in roles.values()):  # copies may differ in a remark
            related.join_copies(besides_text, config.text_style().missing)
        chosen = [table[each].name for each in listed(config.categorical, table)]
        related.join_ids(roles, chosen, time[1] if time else None)
    if related.notes and groups is None:
        split, folds = _stratified_groups(related.groups, labels, config)
    else:
        groups = related.groups if related.notes else groups
        split = problem.split_rows(config, len(table), labels, groups)
        folds = _folds(split[0], labels, groups, config)
    notes = [*related.notes]
    if backtest := time and _backtest(time[1], split[0], folds[0] if folds else split[1], related.groups):
        notes.append(
            f"Time: the rows are in order of {time[0]!r}, so the validation scores come from {len(backtest.later):,} "
            "later rows, with one more network that trains only on the earlier ones. To predict the steps after the "
            "table's end, add --forecast STEPS."
        )
    how = "at random" if groups is None and not related.notes else "whole groups"
    return TableSplit(split, how, notes, folds, backtest, related.groups if how == "whole groups" else None)


def _folds(rows: np.ndarray, labels: np.ndarray | None, groups: np.ndarray | None, config: Config) -> list[np.ndarray]:
    count = config.folds or 1
    return splits.folds_of(rows, count, splits.split_rng(config.seed), labels, groups) if count > 1 else []


def _stratified_groups(
    groups: np.ndarray, labels: np.ndarray | None, config: Config
) -> tuple[splits.Split, list[np.ndarray]]:
    """Split the groups as if each were one row. Its rows nearly all have one class, so the classes are shared out."""
    firsts = np.unique(groups, return_index=True)[1]
    labels = None if labels is None else labels[firsts]
    config = config.model_copy(update={"validation": problem.validation_fraction(config, len(groups))})
    split = problem.split_rows(config, len(firsts), labels)
    parts = (*split, *_folds(split[0], labels, None, config))
    training, held_out, *folds = (np.flatnonzero(np.isin(groups, part)) for part in parts)
    return (training, held_out), folds


def _backtest(is_later: np.ndarray, training: np.ndarray, held_out: np.ndarray, groups: np.ndarray) -> Backtest | None:
    """A later row is scored only if no row of its group is trained on."""
    earlier = np.flatnonzero(~is_later)
    split = np.setdiff1d(np.intersect1d(earlier, training), held_out), np.intersect1d(earlier, held_out)
    later = np.flatnonzero(is_later & ~np.isin(groups, groups[split[0]]))
    return Backtest(split, later) if all(map(len, (*split, later))) else None


def _is_ordered(times: np.ndarray) -> bool:
    """Whether the values rise or fall from row to row, but for a new start with each of several series."""
    steps = np.diff(times[~np.isnan(times)])
    rises, falls = int(np.count_nonzero(steps > 0)), int(np.count_nonzero(steps < 0))
    if not (rises and falls):
        return rises + falls >= 2
    # In random order the two counts differ by about the root of a third of their sum.
    return abs(rises - falls) >= max(0.3 * (rises + falls), 2.5 * (rises + falls) ** 0.5)


def _later_rows(table: Table, roles: Mapping[str, Role], style: TextStyle) -> tuple[str, np.ndarray] | None:
    """For a table in time order: the column that gives the time, and which rows are the last fifth or so."""
    if len(table) < _FEWEST_ROWS_IN_TIME:
        return None
    tried = {
        name: role
        for name, role in roles.items()
        if role.remark not in ("as asked", "the group") and "index" not in name.lower()
        if role.kind == "date" or table[name].texts or _is_ordered(table[name].numbers)
    }
    for clock in possible_clocks(table, tried, style, np.zeros(len(table), int)):
        try:
            times = clock.times(table, style)
        except DataError:  # only its first cells look like times
            continue
        if _is_ordered(times):
            moments, counts = np.unique(times[~np.isnan(times)], return_counts=True)
            from_each_on = np.cumsum(counts[::-1])[::-1]
            first = moments[1 + np.argmin(np.abs(from_each_on[1:] - _LATER_SHARE * len(table)))]
            return clock.column, times >= first
    return None
