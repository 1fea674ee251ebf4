"""The plan behind an `OnlineLearner`: a window of one sequence, fed from arrays of its own."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jitnet.compiler.lowering import storage_of
from jitnet.core.errors import ArgumentError
from jitnet.core.ranks import ALONE
from jitnet.data.sequences import Spans
from jitnet.engine.mirrors import on_host
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import TimeUse
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.given_targets import Given
from jitnet.training.loss_graph import LossGraph, TargetForm
from jitnet.training.losses.functions import FunctionLoss
from jitnet.training.losses.targets import Targets
from jitnet.training.objective import Objective
from jitnet.training.optim.base import Optimizer
from jitnet.training.optim.saving import stored
from jitnet.training.rtrl import needs as rtrl_needs
from jitnet.training.rtrl import sensitivities as rtrl
from jitnet.training.samples import Samples
from jitnet.training.steps.carrying import Windowing, WindowPlan

Step = Sequence[np.ndarray]  # an array for each input
StepTargets = Sequence[np.ndarray | None]  # for each output


def online_graph(net: Network, objective: Objective, has_steps: bool) -> tuple[LossGraph, tuple[TargetForm, ...]]:
    """Where a loss function is given one output, and a target of that shape."""
    timeline, forms = internals_of(net).timeline, []
    for index, (loss, output) in enumerate(zip(objective.losses, timeline.outputs, strict=False)):
        if loss._ignored is not None:
            raise ArgumentError("A stream needs no ignore_index: give such a step no target.")
        if isinstance(loss, FunctionLoss):
            if len(objective.losses) < len(timeline.outputs) or not loss._takes_targets:
                raise ArgumentError("Online, a loss function takes one output and its target. List one for each.")
            is_timed = has_steps and output in timeline.sequences
            forms.append(TargetForm(index, output.shape[is_timed:], index if is_timed else None))
    graph = objective.graph_for(tuple(forms), has_steps)
    graph.timeline.require_separate_samples("Learning online")
    if has_steps:
        if graph.timeline.state_size != timeline.state_size:
            raise ArgumentError("Online, a loss function cannot carry a state of its own. Put the loop in the network.")
        graph.timeline.require(TimeUse.PAST, "Learning online", "Let the loss give a value for each step.")
    return graph, tuple(forms)


class OnlinePlan(WindowPlan):
    def __init__(
        self,
        net: Network,
        objective: Objective,
        optimizer: Optimizer,
        windowing: Windowing | None,
        gathered: np.ndarray | None,
    ) -> None:
        timeline, steps = internals_of(net).timeline, windowing.steps if windowing else 1
        if windowing:
            rtrl_needs.require_independent_steps(timeline, "Learning online")

        def room(node: Node, dtype: np.dtype) -> tuple[np.ndarray, Spans | None]:
            is_timed = windowing and node in timeline.sequences
            size = math.prod(node.shape[1:] if is_timed else node.shape)
            spans = Spans.in_a_row(np.array([steps]), steps) if is_timed else None
            return internals_of(net).store.device.zeros((steps if is_timed else 1, size), dtype), spans

        inputs = [room(node, storage_of(node.dtype, net.dtype)) for node in timeline.inputs]
        outputs = [room(node, net.dtype) for node in timeline.outputs]
        self._inputs = [array for array, _ in inputs]
        self._targets = [
            Targets(array, internals_of(net).store.device.zeros((len(array), 1), net.dtype), spans)
            for array, spans in outputs
        ]
        graph, forms = online_graph(net, objective, bool(windowing))
        given = [Given("y", form, self._targets[form.loss]) for form in forms]
        spans = [spans for _, spans in inputs]
        samples = Samples(graph, self._inputs, spans, self._targets, [], np.zeros(1, np.int64), given=given)
        super().__init__(
            net, objective, optimizer, samples, 1, windowing, ALONE, gathered, keeps="outputs", most_steps=1
        )
        self.pipeline.lend(samples)
        self.pipeline.pick(samples, samples.rows)
        factors = [
            weight / head.terms_per_weight
            for weight, head in zip(objective.loss_weights, self.pipeline.heads, strict=True)
        ]
        for head, factor in zip(self.pipeline.heads, factors, strict=True):
            head.scale_by(factor, np.ones(1), 1)
        self._totals = list(zip(factors, (head.totals for head in self.pipeline.heads), strict=True))
        shapes = net.stream()._output_shapes
        self.outputs = [
            kept[0, : math.prod(shape)].reshape(shape) for kept, shape in zip(self.pipeline.kept, shapes, strict=True)
        ]
        self._use_first(1)

    def _use_first(self, count: int) -> None:
        """Make ready for a window of `count` steps, with views of the rows to fill. A step's time goes by in Python."""
        self.pipeline.pick_first(count)
        self._length, self._target_rows = count, list[tuple[np.ndarray, np.ndarray]]()
        self._input_rows = [array[step % len(array)] for step in range(count) for array in self._inputs]
        for each in self._targets:
            assert each.weights is not None
            last = (count - 1) % len(each.values)
            each.weights[:, 0] = np.arange(len(each.values)) == last
            self._target_rows.append((each.values[last], each.weights[last]))

    def take(self, window: Sequence[Step], targets: StepTargets | None, applies: bool = False) -> float:
        """Go through the window from the carried state, learning from the targets of its last step.

        Returns the loss, or NaN if it or the gradient overflowed. Unless `has_exploded`, nothing has changed then.
        """
        if self._length != len(window):
            self._use_first(len(window))
        rows = iter(self._input_rows)
        for step in window:
            for array in step:
                next(rows)[:] = array.ravel()
        target_rows = iter(self._target_rows)
        for target in targets or ():
            row, weight = next(target_rows)
            weight[0] = target is not None
            if target is None:
                continue
            if target.dtype.kind == "i":
                row.fill(0)
                row.reshape(len(target), -1)[np.arange(len(target)), target] = 1
            else:
                row[:] = target.ravel()
        self.has_moved_on[0] = 0
        if not self.run(1, 1, has_targets=targets is not None, applies=applies):
            return math.nan
        loss = 0.0
        for factor, totals in self._totals if targets else ():
            loss += factor * totals.item()
        return loss

    def has_exploded(self) -> bool:
        """Whether a failed step got as far as moving the state on, so that the fault lies with the sensitivities."""
        return self.sensitivities is not None and bool(self.has_moved_on[0])

    def _held(self) -> Iterator[rtrl.Held]:
        yield "state", self.carry.before, np.arange(self.carry.before.size)
        if self.sensitivities:
            yield from self.sensitivities.held(
                {parameter: key for key, parameter in internals_of(self._net).parameters.items()}
            )

    def carried(self) -> dict[str, np.ndarray]:
        """Copies of the state and the sensitivities, in a form that does not depend on the processor."""
        return {f"@carried/{name}": on_host(flat)[indices] for name, flat, indices in self._held()}

    def take_over(self, carried: Mapping[str, np.ndarray]) -> None:
        """What is missing, as after unfreezing a layer, starts from zero."""
        for name, flat, indices in self._held():
            if f"@carried/{name}" in carried:
                on_host(flat)[indices] = stored(carried, f"@carried/{name}", indices.shape)
