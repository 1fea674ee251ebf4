"""Dividing rows into a training and a validation set."""

from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, DataError
from jitnet.data.arrays import require_indices

Split = tuple[np.ndarray, np.ndarray]


def _held_out_count(rows: int, fraction: float) -> int:
    if rows < 2:
        raise DataError(f"A validation split needs at least 2 samples, got {rows}.")
    return min(max(1, round(rows * fraction)), rows - 1)


def _from_mask(is_held_out: np.ndarray) -> Split:
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def split_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, 1])


def choose_split(
    rows: int, fraction: Any, split: str, groups: Any, rng: np.random.Generator, labels: np.ndarray | None
) -> Split:
    fraction = checks.number("validation", fraction, above=0, below=1)
    if checks.choice("split", split, ("random", "last")) == "last":
        if groups is not None:
            raise ArgumentError('groups cannot go with split="last".')
        return split_last(rows, fraction)
    if groups is None:
        return split_at_random(rows, fraction, rng, labels)
    if isinstance(groups, list | tuple) and any(isinstance(label, list | tuple | np.ndarray) for label in groups):
        raise DataError("groups must hold one plain label for each sample, such as a number or a name.")
    if np.shape(groups) != (rows,):
        raise DataError(f"groups must have shape ({rows},), one for each sample, got {np.shape(groups)}.")
    return split_by_group(np.asarray(groups).astype(str), fraction, rng)


def split_at_rows(rows: int, held_out: np.ndarray) -> Split:
    if len(held_out):
        require_indices("validation", held_out, rows, "row numbers")
    parts = _from_mask(np.isin(np.arange(rows), held_out))
    if not all(map(len, parts)):
        raise DataError(f"validation must name some of the {rows} rows but not all, got {len(parts[1])}.")
    return parts


def split_last(rows: int, fraction: float) -> Split:
    return _from_mask(np.arange(rows) >= rows - _held_out_count(rows, fraction))


def split_at_random(rows: int, fraction: float, rng: np.random.Generator, labels: np.ndarray | None = None) -> Split:
    """With `labels`, each class gives its share to within one row, and keeps at least one for training."""
    wanted = _held_out_count(rows, fraction)
    _, classes, counts = np.unique(
        np.zeros(rows) if labels is None else labels, return_inverse=True, return_counts=True
    )
    exact = counts * (wanted / rows)
    shares = np.minimum(exact.astype(np.int64), counts - 1)
    can_give_more = np.flatnonzero(shares < counts - 1)
    by_remainder = can_give_more[np.argsort((shares - exact)[can_give_more], kind="stable")]
    shares[by_remainder[: wanted - shares.sum()]] += 1
    if not shares.any():
        raise DataError("No class has two samples, so none can be held out for validation.")
    shuffled = rng.permutation(rows)
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    rank_in_class = np.arange(rows) - np.repeat(np.cumsum(counts) - counts, counts)
    is_held_out = np.zeros(rows, bool)
    is_held_out[by_class] = rank_in_class < np.repeat(shares, counts)
    return _from_mask(is_held_out)


def split_by_group(groups: np.ndarray, fraction: float, rng: np.random.Generator) -> Split:
    """Whole groups are held out, until they come closest to the fraction of the rows."""
    _, group_of_row, counts = np.unique(groups, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        raise DataError("A validation split by groups needs at least 2 groups, got 1.")
    order = rng.permutation(len(counts))
    taken = np.argmin(np.abs(np.cumsum(counts[order])[:-1] - fraction * len(groups))) + 1
    return _from_mask(np.isin(group_of_row, order[:taken]))


def folds_of(rows: np.ndarray, count: int, rng: np.random.Generator, labels: Any, groups: Any) -> list[np.ndarray]:
    """Up to `count` parts of the rows: of whole groups if there are any, or else with equal shares of any labels."""
    if groups is None:
        dealt = rng.permutation(rows)
        dealt = dealt if labels is None else dealt[np.argsort(labels[dealt], kind="stable")]
        return [np.sort(dealt[first::count]) for first in range(min(count, len(rows)))]
    _, group_of_row, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise DataError("A validation split by groups needs at least 2 groups, got 1.")
    shuffled, folds = rng.permutation(len(sizes)), np.empty(len(sizes), np.int64)
    folds[shuffled[np.argsort(sizes[shuffled], kind="stable")]] = np.arange(len(sizes)) % count
    return [rows[folds[group_of_row] == fold] for fold in range(min(count, len(sizes)))]
