"""The models that a run is compared with: a constant, and a linear model of a table's columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jitnet import ops
from jitnet.data.tables.features import MOST_CATEGORIES, TableInputs
from jitnet.ir.nodes import Input, Node
from jitnet.layers.preparing import OneHot
from jitnet.networks.graph import Graph
from jitnet.runs.predict.examples import parts_of
from jitnet.runs.problem import Problem
from jitnet.runs.recipe import Target, smearing_factor
from jitnet.runs.tables import linear
from jitnet.runs.tables.network import fixed

_MOST_CLASSES = 200
_MOST_ROWS = 10_000
_MOST_VALUES_FOR_EACH_FOLD = 100_000


def constant_name(target: Target) -> str:
    if target.classifies:
        return "always the commonest class"
    return "always the mean" if target.last is None else "the last known value"


def constant_outputs(data: Problem) -> np.ndarray:
    """The outputs of a model that has learned nothing from the inputs: log-probabilities, or encoded values."""
    target, known = data.recipe.target, data.y[data.split[0]]
    if target.classifies:
        outputs = np.log(np.maximum(np.bincount(known, minlength=len(target.classes)) / len(known), 1e-30))
    else:
        outputs = target.outputs_for(known.mean(0) * (target.last is None))
    # It is rounded as a network rounds it, so that a blend that is only this constant ties with it.
    return outputs.astype(data.x.dtype) if isinstance(data.recipe.inputs, TableInputs) else outputs


@dataclass(frozen=True)
class LinearModel:
    """Ridge or logistic regression, as a part of a graph. Its outputs are encoded as those of `target`'s networks."""

    sizes: list[int]  # of the categories, which are one-hot
    mean: np.ndarray
    weights: np.ndarray  # whose last row is the intercept
    target: Target
    floor: float | None = None  # if it predicts the values themselves for a target that is encoded as logarithms

    def __call__(self, x: Node) -> Node:
        features = ops.reshape(OneHot(self.sizes)(x) if self.sizes else x, (-1, len(self.mean)))
        # Runtimes add a bias at different points of the sum. As its last term, the intercept is rounded alike in all.
        y = ops.concatenate([features - fixed(self.mean), ops.ones_like(features[:, :1])], 1) @ fixed(self.weights)
        if self.target.classifies:
            return ops.log_softmax(y)
        return y if self.floor is None else ops.log(ops.maximum(y, self.floor)) / self.target.scale[0]

    def outputs(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        net = Graph(given := Input(x.shape[1:]), self(given), dtype=x.dtype)
        return np.concatenate([net.predict(x[rows[part]]) for part in parts_of(len(rows), self.mean.shape)])


def fit_linear(data: Problem, rows: np.ndarray) -> list[LinearModel]:
    """One model on the target's scale; and if that is logarithmic, a second one on the values themselves.

    There is none for images and arrays, or for very many classes.
    """
    inputs, target = data.recipe.inputs, data.recipe.target
    if not isinstance(inputs, TableInputs) or len(target.classes) > _MOST_CLASSES:
        return []
    sizes = [min(len(each.values), MOST_CATEGORIES) for each in inputs.categories]
    plain = inputs.width - len(sizes)
    rows = linear.affordable(rows, (inputs.window or 1) * (plain + sum(sizes)), _MOST_ROWS)
    given = data.x[rows]
    parts = [given[..., :plain], *(given[..., plain + i, None] == np.arange(size) for i, size in enumerate(sizes))]
    x = np.concatenate(parts, -1).reshape(len(rows), -1)
    mean, spread = x.mean(0), np.where(x.std(0) > 1e-6, x.std(0), np.inf)
    x = np.c_[(x - mean) / spread, np.ones(len(x))]

    def model(weights: np.ndarray, floor: float | None = None) -> LinearModel:
        return LinearModel(sizes, mean, weights / np.r_[spread, 1][:, None], target, floor)

    def ridge(y: np.ndarray) -> np.ndarray:
        weights, _ = linear.ridge(x, y - y.mean(), linear.two_stretches(len(x)))
        weights[-1] += y.mean()
        return weights

    if target.classifies:
        return [model(linear.logistic(x, data.y[rows], len(target.classes)))]
    weights = ridge(y := data.recipe.encode(data.y[rows], given))
    if not (logarithm := target.logarithm):
        return [model(weights)]
    # The recipe's smearing factor suits the errors of the networks, and this model has errors of its own.
    weights[-1] += math.log(smearing_factor(target, y - x @ weights) / logarithm.smearing) / target.scale[0]
    values = np.exp(target.scale[0] * target.outputs_for(data.y[rows]))
    if values.max() > 1e30:  # beyond what the network's floats can add up
        return [model(weights)]
    return [model(weights), model(ridge(values), float(values.min()))]


def fit_linear_without_each(data: Problem, parts: Sequence[np.ndarray]) -> list[list[LinearModel]]:
    """For each part, models that have not seen it. Unless the table is tiny, half of the parts share one fit."""
    step = math.ceil(len(parts) / 2) if data.x[0].size * data.rows > _MOST_VALUES_FOR_EACH_FOLD else 1
    found = []
    for start in range(0, len(parts), step):
        sharing = parts[start : start + step]
        found += [fit_linear(data, np.setdiff1d(data.split[0], np.concatenate(sharing)))] * len(sharing)
    return found
