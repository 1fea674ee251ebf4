"""Data that is ready to train on, and the choices about a target that all kinds of data share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data import splits
from jitnet.data.tables import cells
from jitnet.data.tables.features import center_and_scale
from jitnet.networks.internals import Attachments
from jitnet.runs.config.schema import Config
from jitnet.runs.recipe import Recipe, Target

_SMALL_SET = 10_000
_MOST_CLASSES = 10_000
_FEW_WHOLE_NUMBERS = 10
_RARE = 0.25  # of an equal share


class Backtest(NamedTuple):
    """For a table in time order: a split of the earlier rows to train one more network on, and the rows to score."""

    split: splits.Split
    later: np.ndarray


@dataclass(frozen=True)
class Problem:
    """`y` holds class indices, or values (n, outputs) in their own units. Only the rows of the split are used."""

    x: np.ndarray
    y: np.ndarray
    recipe: Recipe
    split: splits.Split
    first_layer: dict[str, Any]
    notes: list[str]
    describe: Callable[[int], tuple[str, str]]  # a row's place in the source, and its contents
    test: Any = None  # the data, and perhaps its targets
    default_augment: dict[str, Any] | None = None
    folds: Sequence[np.ndarray] = ()  # if there are any, they divide the training rows, and each has a model of its own
    sample_weight: np.ndarray | None = None
    scaling: str | None = None  # of a time series
    progress: np.ndarray | None = None  # how late each row lies in its series, from 0 to 1
    backtest: Backtest | None = None
    attachments: Attachments = field(default_factory=Attachments)  # the arrays that the recipe needs

    @property
    def rows(self) -> int:
        return sum(map(len, self.split))


def is_small(rows: int) -> bool:
    return rows < _SMALL_SET


def validation_fraction(config: Config, rows: int) -> float:
    if config.validation is not None:
        return config.validation
    return 0.0 if (config.folds or 1) > 1 else 0.2 if is_small(rows) else 0.05


def split_rows(config: Config, rows: int, labels: np.ndarray | None, groups: np.ndarray | None = None) -> splits.Split:
    if not (fraction := validation_fraction(config, rows)):
        return np.arange(rows), np.zeros(0, np.int64)
    rng = splits.split_rng(config.seed)
    return (
        splits.split_at_random(rows, fraction, rng, labels)
        if groups is None
        else splits.split_by_group(groups, fraction, rng)
    )


def task_for_numbers(values: np.ndarray) -> str:
    """Classes are a few whole numbers, or a complete run of up to 100 from 0 that each occur often."""
    distinct, counts = np.unique(values, return_counts=True)
    if (distinct != np.rint(distinct)).any() or 2 * len(distinct) > len(values):
        return "regression"
    is_numbered = distinct[0] == 0 and distinct[-1] == len(distinct) - 1 < 100
    is_even = counts.min() >= 5 and counts.max() < 3 * counts.min()
    return "classification" if len(distinct) <= _FEW_WHOLE_NUMBERS or (is_numbered and is_even) else "regression"


def sorted_classes(codes: np.ndarray, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Numbers by value, and then text. Codes of −1 stay."""
    numbers = np.nan_to_num([cells.plain_number(name) for name in names], nan=np.inf)
    order = sorted(range(len(names)), key=lambda index: (numbers[index], names[index]))
    return np.r_[np.argsort(order), -1][codes], [names[index] for index in order]


def class_target(name: str, y: np.ndarray, classes: list[str]) -> Target:
    counts = np.bincount(y, minlength=len(classes))
    if np.count_nonzero(counts) < 2:
        raise DataError(f"The target {name!r} is always {classes[y[0]]!r}, so there is nothing to learn.")
    if len(classes) > _MOST_CLASSES or np.count_nonzero(counts) > max(2, len(y) * 0.5):
        raise DataError(
            f"The target {name!r} has {len(classes):,} different values in {len(y):,} rows, too many for classes. "
            "Choose another --target, or --task regression."
        )
    rarest = int(np.argmin(np.where(counts, counts, len(y))))
    is_rare = counts[rarest] * np.count_nonzero(counts) < _RARE * len(y)
    return Target(task="classification", name=name, classes=classes, rare=rarest if is_rare else None)


def value_target(name: str, training_values: np.ndarray, last: int | None = None) -> Target:
    center, scale = zip(*map(center_and_scale, training_values.T), strict=True)
    return Target(task="regression", name=name, center=list(center), scale=list(scale), last=last)


def describe_target(target: Target, y: np.ndarray, config: Config, could_be_other: bool) -> list[str]:
    other = "regression" if target.classifies else "classification"
    hint = f" (for {other}, add --task {other})" if could_be_other and not config.task else ""
    if not target.classifies:
        return [f"Target: {target.name}, regression on values from {y.min():g} to {y.max():g}{hint}"]
    counts = np.bincount(y, minlength=len(target.classes))
    shown = ", ".join(f"{name} ({count:,})" for name, count in zip(target.classes[:12], counts, strict=False))
    more = ", ..." if len(counts) > 12 else ""
    lines = [f"Target: {target.name}, classification into {len(counts)} classes{hint}: {shown}{more}"]
    if target.rare is not None and not config.class_weight:
        lines.append(
            f"The class {target.classes[target.rare]} is rare ({counts[target.rare] / len(y):.1%}), so judge by "
            "ROC-AUC and average precision rather than accuracy. To weigh all classes alike, add --class-weight "
            "balanced."
        )
    return lines
