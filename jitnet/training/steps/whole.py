"""The plan of a whole step, from picking the batch to updating the weights, replayed in bursts."""

import math
import time
from typing import Any

import numpy as np

from jitnet.networks.internals import internals_of
from jitnet.training.samples import Samples
from jitnet.training.steps.pipeline import Keeper
from jitnet.training.steps.plan import Burst, StepPlan


class Stepper(StepPlan):
    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(*given, **options)
        self._add_losses()
        self._plan.exchange(self._meet)
        self._add_update(self.pipeline.most_steps)
        *self._packing, self._program = self._plan.link(packs_separately=not self._learns)
        self._packed_version = -1

    def _meet(self, batch: int, step: int) -> bool:
        gradients = internals_of(self._net).flat.gradients if self._learns else None
        if gradients is not None and not batch:
            for part in internals_of(self._net).flat.parts:
                gradients[part] = 0
        totals = [head.totals[step : step + 1] for head in self.pipeline.heads]
        return self._add_up(totals, gradients) or not self._learns

    def burst(self, samples: Samples, batch: int, most_steps: int, keeper: Keeper | None, *, flush: bool) -> Burst:
        """Do the first batches of the samples. With `flush`, accumulated gradients are applied after their last."""
        if self._packing and self._packed_version != internals_of(self._net).store.changes:
            self._packing[0].run(1)
            self._packed_version = internals_of(self._net).store.changes
        steps = min(self._ranks.gather(max(1, min(most_steps, self._pace, len(samples.rows) // batch))))
        rows, began = samples.rows[: steps * batch], time.perf_counter()
        own = rows.reshape(steps, -1)[:, self._ranks.share(len(rows) // steps)]
        self.pipeline.lend(samples)
        try:
            burst = self._run(samples, rows, own, flush and len(rows) == len(samples.rows))
        finally:
            self.pipeline.lend(None)
        self._learn_pace(steps, began)
        if keeper:
            self.pipeline.hand_over(keeper, samples, [slice(own[: len(burst.totals[0])].size)] * len(samples.targets))
        return burst

    def _run(self, samples: Samples, rows: np.ndarray, own: np.ndarray, flush: bool) -> Burst:
        """`own` (steps, samples) is this rank's share of the rows."""
        self.pipeline.pick(samples, own.reshape(-1))
        heads, (steps, batch) = self.pipeline.heads, own.shape
        divisors, expected = self.pipeline.divisors(samples, rows, steps)
        self._weigh(expected, steps)
        self._seed()
        if self.update:
            self.update.prepare(steps, expected[0], flush=flush)
        for head in heads:
            head.totals[:steps] = math.nan
        try:
            self._program.run(batch, steps)
        finally:  # also after Ctrl-C or an error in a custom layer, so that the counts match the weights
            done = steps
            if self.update:
                is_finite = np.isfinite(sum(head.totals[:steps] for head in heads))
                done = min(steps if is_finite.all() else int(is_finite.argmin()), self.update.halted.item())
                self._count(done, done)
        totals = [head.totals[:done] for head in heads]
        return Burst(rows[: len(rows) // steps * done], totals, [each[:done] for each in divisors], done < steps)
