"""From the user's arrays to the losses: the part of a plan that all ways of training share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jitnet.core.checks import Shape
from jitnet.data.sequences import Spans, is_data, steps_in
from jitnet.engine.operands import HERE, Borrowed, Tensor
from jitnet.kernels import copies
from jitnet.networks.tracing import Trace
from jitnet.ops.primitives.sources import Target
from jitnet.training.losses.head import Head, feed
from jitnet.training.objective import Objective
from jitnet.training.samples import Samples

_MOST_STEPS = 1024
_MOST_KEPT_VALUES = 1 << 19

# Is given the number of an output, some rows of its targets and what the network gave for them
Keeper = Callable[[Samples, int, np.ndarray, np.ndarray], None]


class StepRange(NamedTuple):
    """For each row, `length` steps from `offsets` on. These count from the sequence's end if `from_end`."""

    offsets: np.ndarray
    length: int
    from_end: bool


class Pipeline:
    """Making it traces the layers that take padded sequences. `finish_forward` and `add_losses` do the rest."""

    def __init__(
        self, trace: Trace, objective: Objective, like: Samples, keeps: bool, most_steps: int = _MOST_STEPS
    ) -> None:
        self._trace, self._objective, self._like, self._keeps, plan = trace, objective, like, keeps, trace.plan
        kept_per_step = plan.capacity * (
            1 + keeps * sum(math.prod(node.shape) for node in trace.outputs[len(like.targets) :])
        )
        self.most_steps = max(1, min(most_steps, _MOST_KEPT_VALUES // kept_per_step))
        self._order = plan.array(self.most_steps * plan.capacity, np.int64)
        self._input_picks = [self._picks(spans) for spans in like.spans]
        self._target_picks = [self._picks(targets.spans) for targets in like.every_target]
        self._given: dict[int, Borrowed] = {}
        plan.notes[Target] = self._feed_given
        feeds = [
            feed(plan, x, picks, node.shape)
            for x, picks, node in zip(like.inputs, self._input_picks, trace.inputs, strict=True)
        ]
        self._sources = [source for source, _ in feeds]
        trace.forward_in_time([tensor for _, tensor in feeds])

    def _picks(self, spans: Spans | None) -> np.ndarray:
        return self._order if spans is None else self._trace.plan.array((len(self._order), 2), np.int64)

    def _feed_given(self, index: int, shape: Shape) -> Tensor:
        place = len(self._like.targets) + index
        like = self._like.every_target[place].values
        self._given[place], tensor = feed(self._trace.plan, like, self._target_picks[place], shape)
        return replace(tensor, lengths=None)

    def finish_forward(self) -> None:
        plan, outputs, count = self._trace.plan, self._trace.finish_forward(), len(self._like.targets)
        self._taken, self._outputs = outputs[:count], outputs[count:]
        self.kept = [plan.array((len(self._order), output.size)) for output in self._outputs if self._keeps]
        for output, kept in zip(self._outputs, self.kept, strict=False):
            plan.each(copies.keep_samples, HERE, output, kept)

    def add_losses(self, learns: bool) -> None:
        """If it learns, with the backward pass. The deferred calls are left to be run."""
        outputs = zip(self._objective.losses, self._taken, self._like.targets, self._target_picks, strict=False)
        halts = learns and self._trace.plan.ranks.size == 1  # ranks must all halt at once, when they meet
        self.heads = [
            Head(
                self._trace.plan,
                loss._trace_for_training,
                output,
                targets,
                picks,
                steps=self.most_steps,
                halts=halts,
                reads_targets=loss._reads_targets,
            )
            for loss, output, targets, picks in outputs
        ]
        if learns:
            self._trace.backward([head.gradient for head in self.heads])
        del self._like, self._trace.plan.notes[Target]  # the plan outlives the data

    def divisors(self, samples: Samples, rows: np.ndarray, steps: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each output and step, what the loss that is reported divides by, and what the gradient does."""
        outputs = list(zip(self.heads, samples.targets, strict=True))
        own = [head.divisors(targets, rows, steps) for head, targets in outputs]
        if not samples.mean_weights:
            return own, own
        means = zip(outputs, samples.mean_weights, strict=True)
        return own, [head.divisors(targets, rows, steps, mean) for (head, targets), mean in means]

    def lend(self, samples: Samples | None) -> None:
        for index, source in enumerate(self._sources):
            source.point_at(samples.inputs[index] if samples else None)
        for place, source in self._given.items():
            source.point_at(samples.every_target[place].values if samples else None)
        for index, head in enumerate(self.heads):
            head.point_at(samples.targets[index] if samples else None)

    def pick(self, samples: Samples, rows: np.ndarray, window: StepRange | None = None) -> None:
        """Say which samples the next replay takes, one step's after the other's."""
        self._order[: len(rows)] = rows
        every_spans = (*samples.spans, *(targets.spans for targets in samples.every_target))
        for picks, spans in zip((*self._input_picks, *self._target_picks), every_spans, strict=True):
            if spans:
                first, last = 0, spans.lengths[rows]
                if window:
                    offsets = window.offsets + last * window.from_end
                    first = np.clip(offsets, 0, last)
                    last = np.clip(offsets + window.length, 0, last)
                picks[: len(rows), 0], picks[: len(rows), 1] = spans.starts[rows] + first, last - first

    def pick_first(self, count: int) -> None:
        """For a single sequence that has been picked from its start: take only its first steps."""
        for picks in (*self._input_picks, *self._target_picks):
            if picks.ndim == 2:
                picks[0, 1] = count

    def hand_over(self, keeper: Keeper, samples: Samples, parts: Sequence[slice]) -> None:
        """Pass on the kept outputs: for each output, those of one stretch of the picked rows."""
        for index, (kept, picks, part) in enumerate(zip(self.kept, self._target_picks, parts, strict=False)):
            rows, outputs = picks[part], kept[part]
            if rows.ndim == 2:
                steps = self._outputs[index].shape[0]
                rows, outputs = steps_in(*rows.T), outputs.reshape(len(rows), steps, -1)[is_data(rows[:, 1], steps)]
            if len(rows):
                keeper(samples, index, rows, outputs)
