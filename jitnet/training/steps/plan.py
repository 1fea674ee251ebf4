"""What every kind of step shares: its compiled graph, the weights of its losses, the ranks' sums and the counters."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.compiler.padding import Steps
from jitnet.compiler.watching import Culprit
from jitnet.core.ranks import ALONE, Ranks
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.optim.update import Update
from jitnet.training.samples import Samples
from jitnet.training.steps.pipeline import Pipeline

_BURST_SECONDS = 0.1  # between chances to show progress and to notice Ctrl-C


class Burst(NamedTuple):
    """What some steps gave. The lists have an entry for each output, with a value for each step."""

    rows: np.ndarray
    totals: list[np.ndarray]
    divisors: list[np.ndarray]
    diverged: bool  # at the step after these
    culprit: Culprit | None = None  # of that

    def last_loss(self, loss_weights: Sequence[float]) -> float:
        parts = zip(loss_weights, self.totals, self.divisors, strict=True)
        return float(sum(weight * totals[-1] / divisors[-1] for weight, totals, divisors in parts if divisors[-1]))


class StepPlan:
    """Trains if it is given an optimizer, and otherwise only evaluates. Sequences are padded to `steps`.

    Making it compiles the graph. A subclass lays out the rest, with `_add_losses` and `_add_update`.
    """

    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer | None,
        like: Samples,
        capacity: int,
        steps: Steps,
        ranks: Ranks,
        *,
        carries: bool = False,
        rtrl_work: int = 0,
        **for_pipeline: Any,
    ) -> None:
        self._net, self._optimizer, self._ranks, self._loss_weights = net, optimizer, ranks, objective.loss_weights
        self._learns = optimizer is not None
        self.pipeline = Pipeline(
            internals_of(net).store,
            capacity,
            steps,
            objective,
            like,
            ALONE if carries else ranks,  # ranks may differ in their windows, so they meet after them
            learns=self._learns,
            precision=objective.precision if self._learns else objective.evaluation_precision,
            state_size=like.graph.timeline.state_size if carries else None,
            side_work=capacity * rtrl_work,
            for_rtrl=rtrl_work > 0,
            **for_pipeline,
        )
        self._plan = self.pipeline.compilation.plan
        self._pace = 1  # steps in one replay

    @property
    def nbytes(self) -> int:
        return self._plan.nbytes

    def _add_losses(self) -> None:
        self.pipeline.add_losses()
        self._plan.run_deferred()

    def _add_update(self, steps: int, *, has_checked: bool = False) -> None:
        self.update = None
        if self._optimizer and not self._plan.watch:  # which only looks for the cause of a failed step
            self.update = Update(self._plan, self._optimizer, self._net, steps, has_checked)

    def _weigh(self, divisors: Sequence[np.ndarray], steps: int, counted: Sequence[bool] | None = None) -> None:
        """Scale each output's gradient for the next steps: by zero if it is not `counted`."""
        for index, head in enumerate(self.pipeline.heads):
            head.scale_by(self._loss_weights[index] * (not counted or counted[index]), divisors[index], steps)

    def _seed(self) -> None:
        """Far apart for each rank, so that their samples do not share dropout's masks."""
        self._plan.random_state[0] = internals_of(self._net).random_state + (self._ranks.rank << 40)

    def _add_up(self, totals: Sequence[np.ndarray], gradients: np.ndarray | None) -> bool:
        """Over the ranks, in place. The gradients are already divided by the whole batch's size. False if diverged."""
        own = [] if gradients is None else [gradients[part] for part in internals_of(self._net).flat.parts]
        for array in (*totals, *own):
            self._ranks.add_up(array)
        return all(np.isfinite(each).all() for each in totals)

    def _count(self, passes: int, updates: int | None = None) -> None:
        """Advance the random counter by the training passes, and the optimizer's by the batches that it has taken."""
        internals_of(self._net).random_state += passes * self._learns
        if self.update and updates is not None:
            self.update.finish(updates)
            internals_of(self._net).note_gradients()

    def _learn_pace(self, steps: int, began: float) -> None:
        in_a_burst = int(_BURST_SECONDS * steps / (time.perf_counter() - began + 1e-9))
        self._pace = max(1, min(in_a_burst, self.pipeline.most_steps))
