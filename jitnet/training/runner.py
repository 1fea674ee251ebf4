"""Takes samples through the plan that suits them."""

import sys
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, DivergenceError
from jitnet.engine.pool import Pool
from jitnet.networks.network import Network
from jitnet.training.objective import Objective, Tally
from jitnet.training.optimizer import Optimizer
from jitnet.training.sources import Part, Source
from jitnet.training.stepper import Burst, Stepper


def divergence(what: str) -> DivergenceError:
    advice = "Lower the learning rate, scale the inputs and targets, or give the optimizer a clip_norm."
    return DivergenceError(f"Training diverged: {what}. {advice}")


class Runner:
    def __init__(self, net: Network, objective: Objective, optimizer: Optimizer) -> None:
        self.net, self.objective, self.optimizer = net, objective, optimizer
        self._steppers: Pool[Stepper] = Pool(4)

    def burst(self, part: Part, *, learns: bool, for_metrics: bool, most_steps: int = sys.maxsize) -> Burst:
        """Do the part's first batches. The result's arrays last until the next call."""
        optimizer, keeps = self.optimizer if learns else None, for_metrics and any(self.objective.metrics)
        if learns and self.optimizer.accumulate > 1:
            first, *others = (targets.weights for targets in part.samples.targets)
            if not all(np.array_equal(first, other) for other in others):  # type: ignore[arg-type]
                raise ArgumentError("accumulate cannot go with sample weights that differ between the outputs.")
        key = (optimizer.plan_key() if optimizer else self.net.plan_key(), part.samples.kind, part.capacity, keeps)
        stepper = self._steppers.take(
            key, lambda: Stepper(self.net, self.objective, optimizer, part.samples, part.capacity, keeps)
        )
        if learns:
            self.net.links = [loss.link for loss in self.objective.losses]
        try:
            return stepper.burst(part.samples, part.batch, most_steps, flush=part.is_last)
        finally:
            self._steppers.give_back(key, stepper)

    def evaluate(self, source: Source) -> dict[str, Any]:
        tally = Tally(self.objective)
        for part in source.parts():
            while len(part.samples.rows):
                burst = self.burst(part, learns=False, for_metrics=True)
                tally.add(part.samples, burst)
                part = part.after(len(burst.rows))
        return tally.figures()
