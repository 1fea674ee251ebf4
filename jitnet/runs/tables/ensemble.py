"""One model from several: the average of the folds' networks, blended with the baselines."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jitnet import ops
from jitnet.ir.nodes import Input, Node
from jitnet.networks.graph import Graph
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.runs.predict.examples import parts_of
from jitnet.runs.predict.model import Model
from jitnet.runs.problem import Problem
from jitnet.runs.tables.baselines import LinearModel, constant_outputs
from jitnet.runs.tables.blending import Blend
from jitnet.runs.tables.network import fixed

_SHARPENINGS = np.geomspace(0.25, 4, 81)
_MOST_LOGITS = 200_000  # to choose among those with


def choose_sharpening(nets: Sequence[Network], data: Problem) -> float:
    """The factor on the logits that gives the held-out rows their highest likelihood: the inverse of a temperature."""
    every = 1 + len(data.x) * len(data.recipe.target.classes) // _MOST_LOGITS
    parts = [rows[::every] for rows in data.folds[: len(nets)]]
    logits = np.concatenate([net.predict(data.x[rows]) for net, rows in zip(nets, parts, strict=True)]).astype(float)
    logits -= logits.max(1, keepdims=True)
    true = logits[np.arange(len(logits)), data.y[np.concatenate(parts)]]
    losses = [(np.log(np.exp(each * logits).sum(1)) - each * true).sum() for each in _SHARPENINGS]
    return float(_SHARPENINGS[np.argmin(losses + np.log(_SHARPENINGS) ** 2)])  # which few rows move little


@dataclass(frozen=True)
class Ensemble:
    """Networks and linear models, with the rows to score them on. `data.split[0]` gives the constant and the bounds."""

    data: Problem
    nets: Sequence[Network]
    linear: Sequence[LinearModel]
    rows: np.ndarray
    sharpening: float | None  # of a classifier's logits; None to leave a single network as it is
    is_bounded: bool  # whether a regression's answers stay within the range of the training targets

    @property
    def bounds(self) -> tuple[float, float] | None:
        target, known = self.data.recipe.target, self.data.y[self.data.split[0]]
        if target.classifies or not self.is_bounded:
            return None
        return float(target.outputs_for(known.min())[0]), float(target.outputs_for(known.max())[0])

    def model(self, blend: Blend) -> Model:
        first = self.nets[0]
        net = first if self.sharpening is None and blend.weights[0] == 1 else self._graph(blend)
        internals_of(net).recipe = self.data.recipe.model_dump(mode="json")
        internals_of(net).attachments = self.data.attachments
        return Model(net, self.data.recipe)

    def outputs(self) -> np.ndarray:
        """(members, rows, outputs), in the order of a blend's weights."""
        x, net = self.data.x, self._graph(Blend((1.0,)))
        own = np.concatenate([net.predict(x[self.rows[part]]) for part in parts_of(len(self.rows), x.shape[1:])])
        constant = np.broadcast_to(constant_outputs(self.data), own.shape)
        return np.stack([own, constant, *(each.outputs(x, self.rows) for each in self.linear)]).astype(np.float64)

    def _graph(self, blend: Blend) -> Graph:
        x, first = Input(self.data.x.shape[1:]), self.nets[0]
        members: list[Callable[[Node], Node]] = [self._average, self._constant, *self.linear]
        y = self._mixture([(weight, each(x)) for weight, each in zip(blend.weights, members, strict=False) if weight])
        y = ops.clip(y, *self.bounds) if self.bounds and blend.is_bounded and blend.weights[0] < 1 else y
        return Graph(x, y, seed=first.seed, dtype=first.dtype, device=first.device)

    def _average(self, x: Node) -> Node:
        outputs = [net.copy()(x) for net in self.nets]
        if self.data.recipe.target.classifies:
            outputs = [ops.log_softmax(each * (self.sharpening or 1.0)) for each in outputs]
        y = self._mixture([(1 / len(outputs), each) for each in outputs])
        return ops.clip(y, *self.bounds) if self.bounds else y

    def _constant(self, x: Node) -> Node:
        return ops.zeros_like(x[:, :1]) + fixed(constant_outputs(self.data))

    def _mixture(self, parts: Sequence[tuple[float, Node]]) -> Node:
        """The weighted mean of values; or for log-probabilities, the logarithm of the mean probabilities."""
        if self.data.recipe.target.classifies:
            return ops.logsumexp(ops.stack([each + math.log(weight) for weight, each in parts], 1), 1)
        return functools.reduce(operator.add, (weight * each for weight, each in parts))
