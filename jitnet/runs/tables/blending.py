"""Choosing how much of the baselines to mix into a table's networks, so that the result loses to none of them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitnet.runs.recipe import Target
from jitnet.runs.scoring import Scores

_STEPS = 10  # the weights are multiples of one over this
_MOST_VALUES = 100_000  # to rank the blends on
# A baseline must lower the loss by this share of its weight. The folds flatter it: the networks' average is better
# than the one network that is scored on each row, and a linear model goes far wrong on outliers in new data.
_PRICE = 0.5


class Blend(NamedTuple):
    """The weights of the networks, the constant and each linear model; and whether the target's range bounds it."""

    weights: tuple[float, ...]
    is_bounded: bool = True

    def describe(self) -> str:
        names = ["the networks", "a constant", "a linear model", "a linear model without logarithms"]
        shares = ", ".join(f"{weight:.0%} {name}" for weight, name in zip(self.weights, names, strict=False) if weight)
        return f"Blend: {shares}" + ("" if self.is_bounded else "; its answers may leave the training targets' range")


@dataclass(frozen=True)
class HeldOut:
    """Rows that no member has trained on. `outputs` is (members, rows, outputs), in the order of a blend's weights."""

    target: Target
    outputs: np.ndarray
    y: np.ndarray
    bounds: tuple[float, float] | None  # of a regression's outputs

    def answers(self, blend: Blend, rows: slice = slice(None)) -> np.ndarray:
        if self.target.classifies:
            return np.tensordot(blend.weights, np.exp(self.outputs[:, rows]), 1)
        mixed = np.tensordot(blend.weights, self.outputs[:, rows], 1)
        return self.target.values_for(mixed.clip(*self.bounds) if self.bounds and blend.is_bounded else mixed)

    def loss(self, blend: Blend) -> float:
        """Cross-entropy; squared error; or for logarithms the gamma deviance, in which small values count too."""
        rows = slice(None, None, 1 + self.outputs[0].size // _MOST_VALUES)
        answers, y = self.answers(blend, rows), self.y[rows]
        if self.target.classifies:
            return float(-np.log(answers[np.arange(len(y)), y] + 1e-30).mean())
        if logarithm := self.target.logarithm:
            ratios = (y + logarithm.offset) / (answers + logarithm.offset)
            return float((ratios - 1 - np.log(ratios)).mean())
        return float(np.square((answers - y) / self.target.scale).mean())

    def errors(self, answers: np.ndarray) -> np.ndarray:
        """The report's usual metrics, the main one first, with signs that make lower better."""
        scores = Scores(self.target, self.target.usual_metrics)
        scores.add(answers, self.y)
        return np.array([value if name in ("rmse", "mae") else -value for name, value in scores.results().items()])


def choose_blend(folds: HeldOut, reported: HeldOut, baselines: Mapping[str, np.ndarray]) -> Blend:
    """The blend with the lowest penalised loss on the folds, of those that lose to no baseline on the reported rows.

    If each blend loses on some metric, only the main metric counts, on which the best baseline itself does not lose.
    """
    counts = (each for each in itertools.product(range(_STEPS + 1), repeat=len(folds.outputs)) if sum(each) == _STEPS)
    ranked = [Blend(tuple(count / _STEPS for count in each)) for each in counts][::-1]
    ranked.sort(key=lambda blend: folds.loss(blend) * (1 + _PRICE * (1 - blend.weights[0])))
    unbounded = [Blend(each.weights, False) for each in ranked] if reported.bounds else []
    to_beat = np.min([reported.errors(each) for each in baselines.values()], 0)
    good_enough = []
    for blend in (*ranked, *unbounded):
        loses = reported.errors(reported.answers(blend)) > to_beat
        if not loses.any():
            return blend
        if not loses[0]:
            good_enough.append(blend)
    return good_enough[0]
