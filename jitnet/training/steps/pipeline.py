"""From the user's arrays to the losses: the part of a plan that all ways of training share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jitnet.compiler.compilation import Compilation
from jitnet.compiler.padding import Steps, padded_to
from jitnet.core.ranks import Ranks
from jitnet.data.sequences import Spans, is_data, steps_in
from jitnet.engine.operands import HERE
from jitnet.engine.parameters import ParameterStore
from jitnet.ir.nodes import Node, placeholder
from jitnet.ir.rewriting import rebuilt
from jitnet.kernels import copies, reductions
from jitnet.primitives.sources import GivenTarget
from jitnet.training.losses.head import Feed, Head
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
    """Making it compiles the graph with its losses, and lowers the recurrent layers. `add_losses` lowers the rest.

    Args:
        keeps: What is kept of the outputs, if anything: all of them, or as much as their metrics need.
        options: For the `Compilation`.
    """

    def __init__(
        self, store: ParameterStore, capacity: int, steps: Steps, objective: Objective, like: Samples,
        ranks: Ranks, *, learns: bool, keeps: Literal["outputs", "for metrics"] | None,
        most_steps: int = _MOST_STEPS, **options: Any,
    ) -> None:  # fmt: skip
        graph, count, given = padded_to(like.graph.timeline, steps), len(like.targets), dict[int, Node]()

        def with_inputs_for_targets(node: Node, inputs: Sequence[Node]) -> Node:
            if isinstance(node.op, GivenTarget) and node.op.index >= 0:
                return given.setdefault(count + node.op.index, placeholder(node.shape))
            return node.with_inputs(inputs)

        outputs = rebuilt(graph.outputs, with_inputs_for_targets) if like.given else graph.outputs
        self._like, self._learns, self._outputs = like, learns, outputs[count:]
        self._class_counts = [
            objective.class_count(index, like.graph.links[index]) if keeps == "for metrics" else 0
            for index in range(len(self._outputs))
        ]
        self.heads = [
            Head(loss._terms_for_training(), output, targets)
            for loss, output, targets in zip(objective.losses, outputs, like.targets, strict=False)
        ]
        roots = [head.weighted for head in self.heads]
        seeds = [(root, root) for root in roots] if learns else None
        compilation = Compilation(store, capacity, [*self._outputs, *roots], training=learns, seeds=seeds, **options)
        self.compilation, plan = compilation, compilation.plan
        plan.ranks = ranks

        self._kept_sizes = [
            math.prod(node.shape) // (classes or 1)
            for node, classes in zip(self._outputs, self._class_counts, strict=True)
            if keeps
        ]
        kept_per_step = capacity * (1 + sum(self._kept_sizes))
        self.most_steps = max(1, min(most_steps, _MOST_KEPT_VALUES // kept_per_step))
        self._order = plan.array(self.most_steps * capacity, np.int64)
        self._input_picks = [self._picks(spans) for spans in like.spans]
        self._target_picks = [self._picks(targets.spans) for targets in like.every_target]
        self._given = {
            place: Feed(compilation, node, like.every_target[place].values, self._target_picks[place]).source
            for place, node in given.items()
        }
        self._sources = []
        for node, lengths, x, picks in zip(graph.inputs, graph.lengths, like.inputs, self._input_picks, strict=True):
            feed = Feed(compilation, node, x, picks)
            self._sources.append(feed.source)
            compilation.tensor(node)
            if lengths is not None and feed.lengths:
                compilation.bind(lengths, feed.lengths)
        compilation.carry_states()

    def _picks(self, spans: Spans | None) -> np.ndarray:
        return self._order if spans is None else self.compilation.plan.array((len(self._order), 2), np.int64)

    def add_losses(self) -> None:
        """If it learns, with the backward pass. The deferred calls are left to be run."""
        compilation, plan = self.compilation, self.compilation.plan
        outputs = list(map(compilation.tensor, self._outputs))
        self.kept: list[np.ndarray] = []
        for output, size, classes in zip(outputs, self._kept_sizes, self._class_counts, strict=False):
            self.kept.append(plan.array((len(self._order), size), np.int64 if classes else None))
            plan.each(reductions.keep_classes if classes else copies.keep_samples, HERE, output, self.kept[-1])
        halts = self._learns and plan.ranks.size == 1  # ranks must all halt at once, when they meet
        for head, targets, picks in zip(self.heads, self._like.targets, self._target_picks, strict=False):
            head.lower(compilation, targets, picks, steps=self.most_steps, halts=halts)
        compilation.backward()
        del self._like  # the plan outlives the data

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
