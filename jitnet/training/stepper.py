"""The plan of a whole step, from picking the batch to updating the weights, replayed in bursts."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitnet.engine.operands import HERE
from jitnet.kernels import copies
from jitnet.networks.network import Network
from jitnet.training.heads import Head, feed
from jitnet.training.objective import Objective
from jitnet.training.optimizer import Optimizer
from jitnet.training.samples import Samples
from jitnet.training.update import Update

_MOST_STEPS = 1024
_MOST_KEPT_VALUES = 1 << 19
_BURST_SECONDS = 0.1  # between chances to show progress and to notice Ctrl-C


class Burst(NamedTuple):
    """What some steps gave. The lists have an entry for each output."""

    rows: np.ndarray
    totals: list[np.ndarray]  # for each step
    divisors: list[np.ndarray]
    outputs: list[np.ndarray]  # for each row, if they are kept
    diverged: bool  # at the step after these

    def last_loss(self, loss_weights: Sequence[float]) -> float:
        parts = zip(loss_weights, self.totals, self.divisors, strict=True)
        return float(sum(weight * totals[-1] / divisors[-1] for weight, totals, divisors in parts if divisors[-1]))


class Stepper:
    """Trains if it is given an optimizer, and otherwise only evaluates."""

    def __init__(
        self, net: Network, objective: Objective, optimizer: Optimizer | None, like: Samples, capacity: int, keeps: bool
    ) -> None:
        self._net, self._loss_weights, learns = net, objective.loss_weights, optimizer is not None
        trace = net.begin_trace(capacity, training=learns, with_backward=learns, before_final=objective.absorbs_final)
        plan = self._plan = trace.plan
        kept_per_step = capacity * (1 + keeps * sum(map(math.prod, net.output_shapes)))
        self._most_steps = max(1, min(_MOST_STEPS, _MOST_KEPT_VALUES // kept_per_step))
        self._affordable_steps, self._packed_version = 1, -1
        self._order = np.zeros(self._most_steps * capacity, np.int64)

        feeds = [feed(plan, x, self._order, shape) for x, shape in zip(like.inputs, net.input_shapes, strict=True)]
        self._sources = [source for source, _ in feeds]
        outputs = trace.forward([tensor for _, tensor in feeds])
        self._heads = [
            Head(plan, loss.trace, output, targets, self._order, steps=self._most_steps, halts=learns)
            for loss, output, targets in zip(objective.losses, outputs, like.targets, strict=True)
        ]
        self._kept = [np.zeros((len(self._order), output.size), plan.dtype) for output in outputs if keeps]
        for output, kept in zip(outputs, self._kept, strict=False):
            plan.each(copies.keep_samples, HERE, output, kept)
        if learns:
            trace.backward([head.gradient for head in self._heads])
        plan.run_deferred()
        self._update = optimizer and Update(plan, optimizer, net, self._most_steps)
        *self._packing, self._program = plan.link(packing_apart=not learns)

    def burst(self, samples: Samples, batch: int, most_steps: int, *, flush: bool) -> Burst:
        """Do the first batches of the samples. With `flush`, accumulated gradients are applied after their last."""
        if self._packing and self._packed_version != self._net.store.changes:
            self._packing[0].run(1)
            self._packed_version = self._net.store.changes
        steps = max(1, min(most_steps, self._affordable_steps, len(samples.rows) // batch))
        rows, began = samples.rows[: steps * batch], time.perf_counter()
        self._lend(samples)
        try:
            burst = self._run(samples, rows, steps, flush and len(rows) == len(samples.rows))
        finally:
            self._lend(None)
        affordable = int(_BURST_SECONDS * steps / (time.perf_counter() - began + 1e-9))
        self._affordable_steps = max(1, min(affordable, self._most_steps))
        return burst

    def _lend(self, samples: Samples | None) -> None:
        for index, source in enumerate(self._sources):
            source.point_at(samples.inputs[index] if samples else None)
        for index, head in enumerate(self._heads):
            head.point_at(samples.targets[index] if samples else None)

    def _run(self, samples: Samples, rows: np.ndarray, steps: int, flush: bool) -> Burst:
        self._order[: len(rows)] = rows
        heads = zip(self._heads, samples.targets, self._loss_weights, strict=True)
        divisors = [head.prepare(targets, rows, steps, weight) for head, targets, weight in heads]
        self._plan.random_state[0] = self._net.random_state
        if self._update:
            self._update.prepare(steps, divisors[0], flush=flush)
        for head in self._heads:
            head.totals[:steps] = math.nan
        try:
            self._program.run(len(rows) // steps, steps)
        finally:  # also after Ctrl-C or an error in a custom layer, so that the counts match the weights
            done = steps
            if self._update:
                is_finite = np.isfinite(sum(head.totals[:steps] for head in self._heads))
                done = steps if is_finite.all() else int(is_finite.argmin())
                self._update.finish(done)
                self._net.random_state += done
                self._net.store.has_gradients = True
        rows = rows[: len(rows) // steps * done]
        totals, outputs = [head.totals[:done] for head in self._heads], [kept[: len(rows)] for kept in self._kept]
        return Burst(rows, totals, [each[:done] for each in divisors], outputs, done < steps)
