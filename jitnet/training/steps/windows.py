"""A trainer's batches, a window at a time."""

import time
from typing import Any

import numpy as np

from jitnet.core.ranks import Ranks
from jitnet.engine.mirrors import on_host
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.samples import Samples
from jitnet.training.steps.carrying import Windowing, WindowPlan
from jitnet.training.steps.pipeline import Keeper, StepRange
from jitnet.training.steps.plan import Burst


class WindowStepper(WindowPlan):
    """Like `Stepper`, a batch at a time. There is one update for each batch, with the gradient of all its windows.

    If an output has one target for a whole sequence, the windows are counted from the end, so that the last is full.
    """

    def __init__(
        self, net: Network, objective: Objective, optimizer: Optimizer | None, like: Samples, capacity: int,
        windowing: Windowing, ranks: Ranks, **options: Any,
    ) -> None:  # fmt: skip
        self._gathered = (
            internals_of(net).store.device.zeros(internals_of(net).flat.size, net.dtype, resident=True)
            if optimizer
            else None
        )
        super().__init__(net, objective, optimizer, like, capacity, windowing, ranks, self._gathered, **options)
        self._steps, self._is_timed = windowing.steps, [targets.spans is not None for targets in like.targets]

    def burst(self, samples: Samples, batch: int, most_steps: int, keeper: Keeper | None, *, flush: bool) -> Burst:
        rows, internals = samples.rows[:batch], internals_of(self._net)
        self.forget()
        if self._gathered is not None:
            on_host(self._gathered).fill(0)
        divisors, expected = self.pipeline.divisors(samples, rows, 1)
        diverged = Burst(rows[:0], [each[:0] for each in divisors], [each[:0] for each in divisors], diverged=True)
        self.pipeline.lend(samples)
        own = rows[self._ranks.share(len(rows))]
        try:
            totals = self._run_windows(samples, own, expected, keeper) if len(own) else np.zeros(len(divisors))
        finally:
            self.pipeline.lend(None)
        if any(self._ranks.gather(totals is None)) or totals is None:
            return diverged
        self._add_up([totals], self._gathered)
        internals.random_state = max(self._ranks.gather(internals.random_state))  # it counts windows
        if self.update:
            self.update.prepare(1, expected[0], flush=flush and len(rows) == len(samples.rows))
            if not self.apply.run(1):
                return diverged
            self._count(0, 1)
        return Burst(rows, list(totals[:, None]), divisors, diverged=False)

    def _run_windows(
        self, samples: Samples, rows: np.ndarray, divisors: list[np.ndarray], keeper: Keeper | None
    ) -> np.ndarray | None:
        """The weighted sum of each output's losses, or None if one is not finite."""
        pipeline, from_end = self.pipeline, not all(self._is_timed)
        assert samples.lengths is not None
        windows = -(-int(samples.lengths[rows].max()) // self._steps)
        done = 0
        totals = np.zeros(len(divisors))
        while done < windows:
            # Where only the last window has targets, or is the only one to have some of them, it goes by itself.
            count = max(1, min(self._pace, windows - done - from_end))
            counted = [is_timed or done + count == windows for is_timed in self._is_timed]
            began = time.perf_counter()
            offsets = (np.arange(done, done + count) - windows * from_end) * self._steps
            pipeline.pick(
                samples, np.tile(rows, count), StepRange(np.repeat(offsets, len(rows)), self._steps, from_end)
            )
            self._weigh(divisors, count, counted)
            if not self.run(len(rows), count, has_targets=any(counted)):
                return None
            self._learn_pace(count, began)
            totals += [
                head.totals[:count].sum() if counts else 0 for head, counts in zip(pipeline.heads, counted, strict=True)
            ]
            if keeper:
                pipeline.hand_over(keeper, samples, [slice(count * len(rows) * counts) for counts in counted])
            done += count
        return totals
