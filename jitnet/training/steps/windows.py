"""A trainer's batches, a window at a time."""

import time

import numpy as np

from jitnet.core.ranks import Ranks
from jitnet.engine.mirrors import on_host
from jitnet.networks.network import Network
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.samples import Samples
from jitnet.training.steps.pipeline import Keeper, StepRange
from jitnet.training.steps.plan import Windowing, WindowPlan
from jitnet.training.steps.whole import Burst, Pace, random_state_of


class WindowStepper:
    """Like `Stepper`, a batch at a time. There is one update for each batch, with the gradient of all its windows.

    If an output has one target for a whole sequence, the windows are counted from the end, so that the last is full.
    """

    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer | None,
        like: Samples,
        capacity: int,
        keeps: bool,
        windowing: Windowing,
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self._net, self._loss_weights, self._steps = net, objective.loss_weights, windowing.steps
        self._gathered = net._store.device.zeros(net._flat.size, net.dtype, resident=True) if optimizer else None
        self._plan = WindowPlan(net, objective, optimizer, like, capacity, windowing, self._gathered, keeps=keeps)
        self.nbytes = self._plan.nbytes
        self._is_timed = [targets.spans is not None for targets in like.targets]
        self._pace = Pace(self._plan.pipeline.most_steps)

    def burst(self, samples: Samples, batch: int, most_steps: int, keeper: Keeper | None, *, flush: bool) -> Burst:
        plan, rows = self._plan, samples.rows[:batch]
        plan.forget()
        if self._gathered is not None:
            on_host(self._gathered).fill(0)
        divisors, expected = plan.pipeline.divisors(samples, rows, 1)
        diverged = Burst(rows[:0], [each[:0] for each in divisors], [each[:0] for each in divisors], diverged=True)
        plan.pipeline.lend(samples)
        own = rows[self._ranks.share(len(rows))]
        try:
            totals = self._run_windows(samples, own, expected, keeper) if len(own) else np.zeros(len(divisors))
        finally:
            plan.pipeline.lend(None)
        if any(self._ranks.gather(totals is None)) or totals is None:
            return diverged
        self._ranks.add_up(totals)
        self._net._random_state = max(self._ranks.gather(self._net._random_state))  # it counts windows
        if plan.update and self._gathered is not None:
            self._ranks.add_up(self._gathered)
            plan.update.prepare(1, expected[0], flush=flush and len(rows) == len(samples.rows))
            if not plan.apply.run(1):
                return diverged
            plan.update.finish(1)
            self._net._store.note_gradients()
        return Burst(rows, list(totals[:, None]), divisors, diverged=False)

    def _run_windows(
        self, samples: Samples, rows: np.ndarray, divisors: list[np.ndarray], keeper: Keeper | None
    ) -> np.ndarray | None:
        """The weighted sum of each output's losses, or None if one is not finite."""
        plan, pipeline, from_end = self._plan, self._plan.pipeline, not all(self._is_timed)
        assert samples.lengths is not None
        windows = -(-int(samples.lengths[rows].max()) // self._steps)
        done = 0
        totals = np.zeros(len(divisors))
        while done < windows:
            # Where only the last window has targets, or is the only one to have some of them, it goes by itself.
            count = max(1, min(self._pace.steps, windows - done - from_end))
            counted = [is_timed or done + count == windows for is_timed in self._is_timed]
            began = time.perf_counter()
            offsets = (np.arange(done, done + count) - windows * from_end) * self._steps
            pipeline.pick(
                samples, np.tile(rows, count), StepRange(np.repeat(offsets, len(rows)), self._steps, from_end)
            )
            for head, divisor, weight, counts in zip(
                pipeline.heads, divisors, self._loss_weights, counted, strict=True
            ):
                head.scale_by(weight * counts, divisor, count)
            plan.random_state[0] = random_state_of(self._net, self._ranks)
            if not plan.run(len(rows), count, has_targets=any(counted)):
                return None
            self._net._random_state += count * bool(plan.update)
            self._pace.learn(count, began)
            totals += [
                head.totals[:count].sum() if counts else 0 for head, counts in zip(pipeline.heads, counted, strict=True)
            ]
            if keeper:
                pipeline.hand_over(keeper, samples, [slice(count * len(rows) * counts) for counts in counted])
            done += count
        return totals
