"""An epoch's metrics."""

import itertools
import operator
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.ranks import Ranks
from jitnet.training.metrics import Outcomes
from jitnet.training.objective import Objective
from jitnet.training.samples import Samples
from jitnet.training.steps.plan import Burst


class Tally:
    """An epoch's metrics, gathered a burst at a time. Every sample counts by its weight, whatever its batch's size."""

    def __init__(self, objective: Objective, *, with_metrics: bool = True) -> None:
        self.has_metrics = with_metrics and any(objective.metrics)
        self._objective, self.samples = objective, 0
        self._sums = [[0.0, 0.0] for _ in objective.losses]  # of the terms, and of what their mean divides by
        self._parts: list[list[list[Any]]] = [[[] for _ in metrics] for metrics in objective.metrics]

    def memory(self) -> Any:
        return [self.samples, self._sums, self._parts]

    def remember(self, memory: Any) -> None:
        samples, sums, parts = memory
        self.samples = checks.count("samples", samples)
        self._sums = np.array(sums, float).reshape(len(self._sums), 2).tolist()
        for own, saved in zip(itertools.chain(*self._parts), itertools.chain(*parts), strict=True):
            own += saved
        if self.samples:
            self.results()  # damage shows now, while the file can be named

    def add(self, burst: Burst) -> None:
        self.samples += len(burst.rows)
        for sums, totals, divisors in zip(self._sums, burst.totals, burst.divisors, strict=True):
            sums[:] = sums[0] + sum(totals.tolist()), sums[1] + sum(divisors.tolist())

    def add_outputs(self, samples: Samples, index: int, rows: np.ndarray, outputs: np.ndarray) -> None:
        """What the output numbered `index` gave for some rows of its targets."""
        if metrics := self._objective.metrics[index]:
            outcomes = self._outcomes(index, samples, rows, outputs)
            for metric, parts in zip(metrics, self._parts[index], strict=True):
                parts.append(metric.summarize(outcomes))

    def add_summaries(self, own: "Tally", ranks: Ranks) -> None:
        """Take over what each rank's tally has of its outputs."""
        for other in ranks.gather(own._parts):
            for parts, more in zip(itertools.chain(*self._parts), itertools.chain(*other), strict=True):
                parts += more

    def _outcomes(self, index: int, samples: Samples, rows: np.ndarray, kept: np.ndarray) -> Outcomes:
        loss, given = self._objective.losses[index], samples.metric_weights[index]
        link = samples.graph.links[index]
        class_count = self._objective.class_count(index, link)
        outputs = kept.reshape(-1, 1 if class_count else self._objective.columns[index])
        targets = samples.targets[index].values[rows].reshape(len(outputs), -1)
        if given is None:
            weights = np.ones(len(outputs))
        else:
            weights = np.repeat(given[rows].astype(np.float64), len(outputs) // (len(rows) * given.shape[1]))
            counted = weights > 0
            outputs, targets, weights = outputs[counted], targets[counted], weights[counted]
        return Outcomes(outputs, targets, weights, link, 0.0 if link or loss._classifies else 0.5, class_count)

    @property
    def loss(self) -> float:
        return sum(map(operator.mul, self._objective.loss_weights, self._means()))

    def _means(self) -> list[float]:
        return [total / divisor if divisor else 0.0 for total, divisor in self._sums]

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = {"loss": self.loss}
        for index, prefix in enumerate(self._objective.prefixes):
            results.setdefault(f"{prefix}loss", self._means()[index])
            for metric, parts in zip(self._objective.metrics[index], self._parts[index], strict=True):
                results[prefix + metric.name] = metric.combine(parts)
        return results
