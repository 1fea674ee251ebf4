"""Metrics in the target's own terms, gathered a part at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.runs.recipe import Target
from jitnet.training.metrics import Outcomes, as_metric

ABOUT_THE_POSITIVE_CLASS = ("average_precision", "precision", "recall", "f1")


class Scores:
    """Of two classes, the positive one is the rare one, or else the second."""

    def __init__(self, target: Target, metrics: Sequence[str]) -> None:
        self._target, self._metrics = target, [as_metric(name) for name in metrics]
        self._parts: list[list[Any]] = [[] for _ in metrics]

    def add(self, answers: np.ndarray, y: np.ndarray) -> None:
        """`answers` are probabilities or values, each (n, columns)."""
        outcomes = turned = Outcomes(answers, y.reshape(len(y), -1), np.ones(len(y)), None, 0.5)
        if len(self._target.classes) == 2 and self._target.rare == 0:
            turned = Outcomes(answers[:, ::-1], 1 - outcomes.targets, outcomes.weights, None, 0.5)
        for metric, parts in zip(self._metrics, self._parts, strict=True):
            parts.append(metric.summarize(turned if metric.name in ABOUT_THE_POSITIVE_CLASS else outcomes))

    def results(self) -> dict[str, Any]:
        return {metric.name: metric.combine(parts) for metric, parts in zip(self._metrics, self._parts, strict=True)}
