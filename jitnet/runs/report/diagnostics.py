"""What a run's metrics are worth: baselines, the columns that matter, and columns that give the target away."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.data.tables.features import TableInputs
from jitnet.runs.problem import Problem
from jitnet.runs.scoring import Scores
from jitnet.runs.tables.baselines import constant_name
from jitnet.runs.training import Trained

_ROWS_TRIED = 2000
_COLUMNS_SHUFFLED = 40
_GIVEAWAY = 0.005  # of the target's variance, left by one column


@dataclass
class Diagnostics:
    baseline_name: str
    metrics: dict[str, dict[str, Any]]  # of the baseline, and for a table of the linear model
    warnings: list[str] = field(default_factory=list)
    importance: dict[str, float] = field(default_factory=dict)  # the error's ratio when a column is shuffled


def _wanted(data: Problem, rows: np.ndarray) -> np.ndarray:
    """What perfect answers would be."""
    classes = data.recipe.target.classes
    return data.y[rows, None] == np.arange(len(classes)) if classes else data.y[rows]


def _metrics(data: Problem, answers: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
    scores = Scores(data.recipe.target, data.recipe.metrics)
    scores.add(answers, data.y[rows])
    return scores.results()


def examine(data: Problem, trained: Trained, answers: np.ndarray, is_weighted: bool) -> Diagnostics:
    """`answers` are the model's for the rows that it is judged on. With class weights, all classes count alike."""
    rows, inputs, classes = trained.rows, data.recipe.inputs, data.recipe.target.classes
    name, plain = constant_name(data.recipe.target), trained.baselines["baseline"]
    found = Diagnostics(name, {key: _metrics(data, each, rows) for key, each in trained.baselines.items()})
    wanted, weights = (
        _wanted(data, rows),
        np.ones(len(rows)) if data.sample_weight is None else data.sample_weight[rows],
    )
    if is_weighted and classes:
        plain, weights = np.full(len(classes), 1 / len(classes)), 1 / np.bincount(data.y[rows])[data.y[rows]]
    own, theirs = (weights @ np.square(each - wanted).sum(1) for each in (answers, plain))
    if trained.is_held_out and own >= 0.98 * theirs:
        found.warnings.append(f"The model does no better than its baseline, {name}.")
    if isinstance(inputs, TableInputs):
        left, places = _left_by_each_column(data, inputs), inputs.places()
        tried = sorted(left, key=left.__getitem__)
        found.importance = _importance(data, trained, {name: places[name] for name in tried[:_COLUMNS_SHUFFLED]})
        if not inputs.window and data.rows >= 30:
            found.warnings += [
                f"The column {name!r} alone gives the target away. If it will not be known when you predict, --drop it."
                for name in tried[:3]
                if left[name] < _GIVEAWAY
            ]
    return found


def _left_by_each_column(data: Problem, inputs: TableInputs) -> dict[str, float]:
    """The share of the target's variance that is left between rows that are neighbours in a column."""
    rows = np.random.default_rng(0).permutation(data.split[0])[:_ROWS_TRIED]
    x, y = data.x[rows, -1] if inputs.window else data.x[rows], data.y[rows].reshape(len(rows), -1)[:, 0]
    distinct, y = np.unique(y, return_inverse=True)  # ranks, so that outliers do not count

    def roughness(values: np.ndarray) -> float:
        steps = np.diff(values)
        if data.recipe.target.classes:  # each class must begin somewhere
            return int(np.count_nonzero(steps)) - len(distinct) + 1
        return float(np.square(steps).sum())

    whole = roughness(y)
    left = {name: roughness(y[np.argsort(x[:, places[0]], kind="stable")]) for name, places in inputs.places().items()}
    return {name: value / whole if whole >= 10 else 1.0 for name, value in left.items()}


def _importance(data: Problem, trained: Trained, places: dict[str, list[int]]) -> dict[str, float]:
    rng, errors = np.random.default_rng(0), np.zeros(1 + len(places))
    most = max(50, min(_ROWS_TRIED, 2**20 // data.x[0].size)) // len(trained.judges) + 1
    for model, rows in trained.judges:
        rows = rng.permutation(rows)[:most]
        x, wanted = data.x[rows], _wanted(data, rows)
        for index, columns in enumerate([[], *places.values()]):
            shuffled = x.copy()
            shuffled[..., columns] = np.roll(x[..., columns], 1, 0)
            errors[index] += np.square(model.answers(shuffled) - wanted).sum()
    ratios = np.sqrt((errors[1:] + 1e-30) / (errors[0] + 1e-30))
    return dict(sorted(zip(places, ratios.tolist(), strict=True), key=lambda pair: -pair[1]))
