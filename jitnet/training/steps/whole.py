"""The plan of a whole step, from picking the batch to updating the weights, replayed in bursts."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitnet.core.ranks import Ranks
from jitnet.networks.network import Network
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.optim.update import Update
from jitnet.training.samples import Samples
from jitnet.training.steps.pipeline import Keeper, Pipeline

_BURST_SECONDS = 0.1  # between chances to show progress and to notice Ctrl-C


class Burst(NamedTuple):
    """What some steps gave. The lists have an entry for each output, with a value for each step."""

    rows: np.ndarray
    totals: list[np.ndarray]
    divisors: list[np.ndarray]
    diverged: bool  # at the step after these

    def last_loss(self, loss_weights: Sequence[float]) -> float:
        parts = zip(loss_weights, self.totals, self.divisors, strict=True)
        return float(sum(weight * totals[-1] / divisors[-1] for weight, totals, divisors in parts if divisors[-1]))


def random_state_of(net: Network, ranks: Ranks) -> int:
    """Far apart for each rank, so that their samples do not share dropout's masks."""
    return net._random_state + (ranks.rank << 40)


class Pace:
    """How many steps to replay at a time."""

    def __init__(self, most: int) -> None:
        self.steps, self._most = 1, most

    def learn(self, steps: int, began: float) -> None:
        self.steps = max(1, min(int(_BURST_SECONDS * steps / (time.perf_counter() - began + 1e-9)), self._most))


class Stepper:
    """Trains if it is given an optimizer, and otherwise only evaluates. Sequences are padded to `steps`."""

    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer | None,
        like: Samples,
        capacity: int,
        keeps: bool,
        steps: int | None,
        ranks: Ranks,
    ) -> None:
        self._net = net
        self._loss_weights = objective.loss_weights
        learns = optimizer is not None
        trace = net._plans.begin_trace(
            capacity,
            training=learns,
            with_backward=learns,
            before_final=objective.absorbs_final,
            in_bfloat16=learns and objective.in_bfloat16,
            steps=steps,
        )
        plan = self._plan = trace.plan
        plan.ranks = self._ranks = ranks
        pipeline = self._pipeline = Pipeline(trace, objective, like, keeps)
        pipeline.finish_forward()
        pipeline.add_losses(learns)
        plan.run_deferred()
        plan.exchange(self._add_up)
        self._update = Update(plan, optimizer, net, pipeline.most_steps) if optimizer else None
        *self._packing, self._program = plan.link(packs_separately=not learns)
        self._pace, self._packed_version = Pace(pipeline.most_steps), -1
        self.nbytes = plan.nbytes

    def _add_up(self, batch: int, step: int) -> bool:
        """The ranks' losses, and their gradients, which are already divided by the whole batch's size."""
        for head in self._pipeline.heads:
            self._ranks.add_up(head.totals[step : step + 1])
        if not self._update:
            return True
        gradients = self._net._flat.gradients
        if not batch:
            gradients.fill(0)
        self._ranks.add_up(gradients)
        return all(math.isfinite(head.totals[step]) for head in self._pipeline.heads)

    def burst(self, samples: Samples, batch: int, most_steps: int, keeper: Keeper | None, *, flush: bool) -> Burst:
        """Do the first batches of the samples. With `flush`, accumulated gradients are applied after their last."""
        if self._packing and self._packed_version != self._net._store.changes:
            self._packing[0].run(1)
            self._packed_version = self._net._store.changes
        steps = min(self._ranks.gather(max(1, min(most_steps, self._pace.steps, len(samples.rows) // batch))))
        rows, began = samples.rows[: steps * batch], time.perf_counter()
        own = rows.reshape(steps, -1)[:, self._ranks.share(len(rows) // steps)]
        self._pipeline.lend(samples)
        try:
            burst = self._run(samples, rows, own, flush and len(rows) == len(samples.rows))
        finally:
            self._pipeline.lend(None)
        self._pace.learn(steps, began)
        if keeper:
            self._pipeline.hand_over(keeper, samples, [slice(own[: len(burst.totals[0])].size)] * len(samples.targets))
        return burst

    def _run(self, samples: Samples, rows: np.ndarray, own: np.ndarray, flush: bool) -> Burst:
        """`own` (steps, samples) is this rank's share of the rows."""
        self._pipeline.pick(samples, own.reshape(-1))
        heads, (steps, batch) = self._pipeline.heads, own.shape
        divisors, expected = self._pipeline.divisors(samples, rows, steps)
        for head, weight, each in zip(heads, self._loss_weights, expected, strict=True):
            head.scale_by(weight, each, steps)
        self._plan.random_state[0] = random_state_of(self._net, self._ranks)
        if self._update:
            self._update.prepare(steps, expected[0], flush=flush)
        for head in heads:
            head.totals[:steps] = math.nan
        try:
            self._program.run(batch, steps)
        finally:  # also after Ctrl-C or an error in a custom layer, so that the counts match the weights
            done = steps
            if self._update:
                is_finite = np.isfinite(sum(head.totals[:steps] for head in heads))
                done = steps if is_finite.all() else int(is_finite.argmin())
                self._update.finish(done)
                self._net._random_state += done
                self._net._store.note_gradients()
        totals = [head.totals[:done] for head in heads]
        return Burst(rows[: len(rows) // steps * done], totals, [each[:done] for each in divisors], done < steps)
