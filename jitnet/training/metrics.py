"""Metrics other than the loss, with scikit-learn's definitions.

A metric takes the data in parts: `summarize` boils each part down, and `combine` makes the metric from the summaries.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.networks.probabilities import apply_link
from jitnet.training.losses.head import safe_ratio


@dataclass(frozen=True)
class Outcomes:
    """Outputs (rows, columns), with their targets (the same, or class indices in one column) and weights (rows,).

    `link` is "softmax" or "sigmoid" if the outputs are logits. `threshold` divides yes from no in a single column.
    With a `class_count`, the outputs are only the predicted classes, in one column.
    """

    outputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    link: str | None
    threshold: float
    class_count: int = 0

    @property
    def columns(self) -> int:
        """Of the network's output."""
        return self.class_count or self.outputs.shape[1]

    @property
    def is_one_of_many(self) -> bool:
        """Whether the columns are rival classes, and not independent labels."""
        return self.columns > 1 and self.link != "sigmoid"

    @functools.cached_property
    def classes(self) -> tuple[np.ndarray, np.ndarray]:
        """The true and the predicted class of each row, or yes and no for each label."""
        if not self.is_one_of_many:
            return self.targets > 0.5, self.outputs > self.threshold
        predicted = self.outputs[:, 0] if self.class_count else self.outputs.argmax(1)
        return self.targets[:, 0] if self.targets.shape[1] == 1 else self.targets.argmax(1), predicted

    def indicators(self, classes: np.ndarray) -> np.ndarray:
        """A column for each class or label. Of two classes, only the second, the positive one, is kept."""
        if not self.is_one_of_many:
            return classes
        return classes[:, None] == np.arange(1 if self.columns == 2 else 0, self.columns)

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The outputs in the targets' terms: probabilities, if they are logits."""
        return apply_link(self.link, self.outputs.astype(np.float64))

    @functools.cached_property
    def dense_targets(self) -> np.ndarray:
        is_index = self.targets.shape != self.outputs.shape
        return (self.targets == np.arange(self.outputs.shape[1]) if is_index else self.targets).astype(np.float64)


@dataclass(frozen=True)
class Metric:
    name: str
    summarize: Callable[[Outcomes], Any]
    combine: Callable[[list[Any]], Any]
    is_function: bool = False  # a user's
    needs_only_classes: bool = False


def _mean_of_hits(parts: list[Any]) -> float:
    hits, total = np.sum(parts, axis=0)
    return float(safe_ratio(hits, total))


def _count_right(data: Outcomes) -> tuple[float, float]:
    is_right = np.equal(*data.classes)
    return (data.weights * (is_right if is_right.ndim == 1 else is_right.all(1))).sum(), data.weights.sum()


def _count_in_top(k: int, data: Outcomes) -> tuple[float, float]:
    if not data.is_one_of_many:
        raise ArgumentError(f"top_{k}_accuracy needs an output for each class.")
    truth = data.classes[0][:, None]
    own = np.take_along_axis(data.outputs, truth, 1)
    columns = np.arange(data.outputs.shape[1])
    rank = ((data.outputs > own) | ((data.outputs == own) & (columns > truth))).sum(1)
    return data.weights[rank < k].sum(), data.weights.sum()


def _count_confusions(data: Outcomes) -> np.ndarray:
    """(true, predicted), or one such 2 × 2 table for each of several labels."""
    count = data.columns if data.is_one_of_many else 2
    cells = np.column_stack([data.classes[0] * count + data.classes[1]])
    tables = np.array([np.bincount(column, data.weights, count**2).reshape(count, count) for column in cells.T])
    return tables[0] if len(tables) == 1 else tables


def _confusion_matrix(parts: list[np.ndarray]) -> np.ndarray:
    table = np.sum(parts, axis=0)
    return table.astype(np.int64) if (table == np.rint(table)).all() else table


def _count_hits(data: Outcomes) -> tuple[np.ndarray, bool]:
    """For each class: its hits, its true rows and its predicted rows."""
    truth, guess = map(data.indicators, data.classes)
    counts = [(cells * data.weights[:, None]).sum(0) for cells in (truth & guess, truth, guess)]
    return np.array(counts), data.is_one_of_many


def _precision_family(name: str, parts: list[tuple[np.ndarray, bool]]) -> float:
    hits, true, predicted = np.sum([counts for counts, _ in parts], axis=0)
    sizes = {"precision": predicted, "recall": true, "f1": (true + predicted) / 2, "iou": true + predicted - hits}
    scores = safe_ratio(hits, sizes[name])
    counted = scores[true + predicted > 0] if parts[0][1] else scores
    return float(counted.mean()) if len(counted) else 0.0


def _keep_scores(data: Outcomes) -> tuple[np.ndarray, ...]:
    truth = data.indicators(data.classes[0])
    scores = data.outputs.astype(np.float64)
    # Logarithms rank as probabilities do, and do not round to ties near 0 and 1.
    if data.is_one_of_many and truth.shape[1] == 1:
        scores = scores[:, 1:] - scores[:, :1]
    elif data.link == "softmax":
        scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return truth, scores, data.weights


def _ranking_family(area: Callable[[np.ndarray, np.ndarray], float], parts: list[tuple[np.ndarray, ...]]) -> float:
    """The mean over the classes that have both positive and negative rows; NaN if none has."""
    truths, scores, weights = map(np.concatenate, zip(*parts, strict=True))
    areas = []
    for truth, score in zip(truths.T, scores.T, strict=True):
        _, level = np.unique(-score, return_inverse=True)
        hits, false_alarms = (np.cumsum(np.r_[0, np.bincount(level, weights * side)]) for side in (truth, ~truth))
        if hits[-1] and false_alarms[-1]:
            areas.append(area(hits, false_alarms))
    return float(np.mean(areas)) if areas else math.nan


def _roc_area(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.trapezoid(hits / hits[-1], false_alarms / false_alarms[-1]))


def _precision_area(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.sum(np.diff(hits) / hits[-1] * hits[1:] / (hits + false_alarms)[1:]))


def _sum_errors(data: Outcomes) -> np.ndarray:
    targets, weights = data.dense_targets, data.weights[:, None]
    errors = data.values - targets
    total = np.full(targets.shape[1], weights.sum())
    # Measured from a value of their own, so that a constant column has exactly no spread
    origin = targets[0] if len(targets) else total
    offset = safe_ratio((weights * (targets - origin)).sum(0), total)
    sums = [(weights * terms).sum(0) for terms in (errors**2, np.abs(errors), (targets - origin - offset) ** 2)]
    return np.array([total, origin + offset, *sums])


def _error_family(name: str, per_output: bool, parts: list[np.ndarray]) -> Any:
    totals, means, squares, distances, spreads = np.stack(parts, 1)
    total, offsets = totals.sum(0), means - means[totals[:, 0].argmax()]
    if name == "r2":
        spread = (spreads + totals * (offsets - safe_ratio((totals * offsets).sum(0), total)) ** 2).sum(0)
        values = np.where(spread == 0, squares.sum(0) == 0, 1 - safe_ratio(squares.sum(0), spread))
    else:
        values = np.sqrt(safe_ratio(squares.sum(0), total)) if name == "rmse" else safe_ratio(distances.sum(0), total)
    return values if per_output else float(values.mean())


def _keep_values(data: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    is_index = data.targets.shape != data.outputs.shape
    return data.targets[:, 0] if is_index else data.targets, data.values


def _call_on_all(function: Callable[..., Any], parts: list[tuple[np.ndarray, np.ndarray]]) -> Any:
    return function(*map(np.concatenate, zip(*parts, strict=True)))


_BUILT_IN = [
    Metric("accuracy", _count_right, _mean_of_hits, needs_only_classes=True),
    Metric("confusion_matrix", _count_confusions, _confusion_matrix, needs_only_classes=True),
    *(
        Metric(name, _count_hits, functools.partial(_precision_family, name), needs_only_classes=True)
        for name in ("precision", "recall", "f1", "iou")
    ),
    Metric("roc_auc", _keep_scores, functools.partial(_ranking_family, _roc_area)),
    Metric("average_precision", _keep_scores, functools.partial(_ranking_family, _precision_area)),
    *(
        Metric(f"{name}_per_output" if each else name, _sum_errors, functools.partial(_error_family, name, each))
        for name in ("rmse", "mae", "r2")
        for each in (False, True)
    ),
]
METRICS = {metric.name: metric for metric in _BUILT_IN}


def as_metric(given: str | Callable[..., Any]) -> Metric:
    """A metric by name, or from a function of all the targets and all the predictions (probabilities, for logits)."""
    if callable(given):
        return Metric(getattr(given, "__name__", "metric"), _keep_values, functools.partial(_call_on_all, given), True)
    if top := re.fullmatch(r"top_?([1-9]\d*)(_accuracy)?", str(given)):
        return Metric(given, functools.partial(_count_in_top, int(top[1])), _mean_of_hits)
    if str(given) not in METRICS:
        raise UnknownNameError(f"There is no metric named {given!r}. {suggest(given, [*METRICS, 'top_5_accuracy'])}")
    return METRICS[given]
