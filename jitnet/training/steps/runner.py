"""Takes samples through the plan that suits them."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jitnet.compiler.padding import Steps
from jitnet.compiler.watching import Culprit
from jitnet.core.errors import ArgumentError
from jitnet.core.ranks import Ranks
from jitnet.engine.plan_cache import PlanCache
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.custom_statistics import custom_statistics, undo_for
from jitnet.training.given_targets import blame_targets
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.samples import ClassWeights, Samples
from jitnet.training.sources import Part, Source
from jitnet.training.steps.carrying import Windowing
from jitnet.training.steps.divergence import find_culprit
from jitnet.training.steps.plan import Burst
from jitnet.training.steps.whole import Stepper
from jitnet.training.steps.windows import WindowStepper
from jitnet.training.tally import Tally

_BATCHES_AHEAD = 64
_SPARE_BYTES = 256 << 20  # for plans: batches of sequences come back to each length all the time


def _padding(part: Part) -> tuple[tuple[int, ...], int]:
    """The lengths that the first batch's inputs are padded to, and how many batches in a row share them."""
    samples, rows = part.samples, part.samples.rows[: _BATCHES_AHEAD * part.batch]
    starts = np.arange(0, len(rows), part.batch)
    longest = [np.maximum.reduceat(each.lengths[rows], starts) if each else 0 * starts for each in samples.spans]
    padded = np.minimum(samples.graph.timeline.padded_lengths(longest), part.longest)
    return tuple(padded[:, 0].tolist()), int(np.argmax(np.r_[(padded != padded[:, :1]).any(0), True]))


class Runner:
    def __init__(
        self, net: Network, objective: Objective, optimizer: Optimizer, windowing: Windowing | None, ranks: Ranks
    ) -> None:
        self.ranks = ranks
        self.net, self.objective, self.optimizer, self.windowing = net, objective, optimizer, windowing
        self._steppers: PlanCache[Stepper | WindowStepper] = PlanCache(24, _SPARE_BYTES)
        self._statistics = custom_statistics(net)

    def burst(self, part: Part, *, learns: bool, tally: Tally | None = None, most_steps: int = sys.maxsize) -> Burst:
        """Do the part's first batches, and add them to the tally. The result's arrays last until the next call."""
        samples, optimizer = part.samples, self.optimizer if learns else None
        own = Tally(self.objective) if tally and tally.has_metrics else None
        keeper, keeps = (own.add_outputs, "for metrics") if own else (None, None)
        self.ranks.require_same({"the number of samples": len(samples.rows), "the batch size": part.batch})
        if learns and self.optimizer.accumulate > 1:
            first, *others = (targets.weights for targets in samples.targets)
            if not all(np.array_equal(first, other) for other in others):  # type: ignore[arg-type]
                raise ArgumentError("accumulate cannot go with sample weights that differ between the outputs.")
        steps: Steps = None
        if samples.lengths is not None and not self.windowing:
            steps, alike = _padding(part)
            most_steps = min(most_steps, alike)
        elif samples.lengths is not None and self.windowing:
            windowing = self.windowing if learns else self.windowing.for_evaluation()
            steps = min(windowing.steps, max(_padding(part)[0]))
        capacity = min(part.batch, len(samples.rows)) if samples.graph.timeline.across_batch else part.capacity

        def build(**options: Any) -> Stepper | WindowStepper:
            given = (self.net, self.objective, optimizer, samples, -(-capacity // self.ranks.size))
            if isinstance(steps, int):
                return WindowStepper(*given, Windowing(steps, windowing.is_rtrl), self.ranks, keeps=keeps, **options)
            return Stepper(*given, steps, self.ranks, keeps=keeps, **options)

        key = (
            optimizer._plan_key() if optimizer else internals_of(self.net).plans.key(),
            samples.kind,
            capacity,
            keeps,
            steps,
        )
        undo = undo_for(self._statistics) if learns and self._statistics else None
        with self._steppers.borrow(key, build) as stepper:
            if learns:
                internals_of(self.net).links = samples.graph.links
            burst = stepper.burst(samples, part.batch, 1 if undo else most_steps, keeper, flush=part.is_last)
        if undo and burst.diverged:
            undo()
        if samples.given and burst.diverged:
            blame_targets(samples.given, samples.rows[len(burst.rows) :][: part.batch])
        elif samples.given and not learns and not np.isfinite(burst.totals).all():
            blame_targets(samples.given, burst.rows)
        if burst.diverged and learns and self.ranks.size == 1:
            failed = samples.at(samples.rows[len(burst.rows) :][: part.batch])
            burst = burst._replace(culprit=self._replay(build, failed, part.batch))
        if tally:
            tally.add(burst)
        if tally and own:
            tally.add_summaries(own, self.ranks)
        return burst

    def _replay(self, build: Callable[..., Stepper | WindowStepper], samples: Samples, batch: int) -> Culprit | None:
        """Take a failed step again with checks. It has no update, and what else it changes is put back."""
        stepper, internals = build(watches=True), internals_of(self.net)
        statistics = [each for each in internals.parameters.values() if not each.learned]
        undo, random_state = undo_for(statistics), internals.random_state
        try:
            stepper.burst(samples, batch, 1, None, flush=False)
        finally:
            undo()
            internals.random_state = random_state
        return find_culprit(stepper.pipeline)

    def evaluation_batch(self, samples: Samples) -> int:
        if samples.lengths is None:
            return internals_of(self.net).plans.prediction_batch()
        most = self.windowing.for_evaluation().steps if self.windowing else sys.maxsize
        return internals_of(self.net).plans.prediction_batch(min(most, int(samples.lengths.max())))

    def evaluate(self, source: Source, class_weights: ClassWeights | None = None) -> dict[str, Any]:
        """With class weights, there is a `weighted_loss` too."""
        plain, weighted = Tally(self.objective), Tally(self.objective, with_metrics=False)
        for part in source.parts():
            self._add_all(part, plain)
            if class_weights:
                self._add_all(replace(part, samples=class_weights(part.samples)), weighted)
        return plain.results() | ({"weighted_loss": weighted.loss} if class_weights else {})

    def _add_all(self, part: Part, tally: Tally) -> None:
        while len(part.samples.rows):
            part = part.after(len(self.burst(part, learns=False, tally=tally).rows))
