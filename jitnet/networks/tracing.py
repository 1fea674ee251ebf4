"""Walks a network's graph forward and back, and lets each layer and primitive add its calls to a plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jitnet.engine.carry import Carry
from jitnet.engine.operands import Tensor
from jitnet.engine.parameters import ParameterStore
from jitnet.engine.plan import Plan
from jitnet.layers.base import Backward, Layer
from jitnet.layers.padding import masked, output_lengths
from jitnet.networks.draws import draw_keys
from jitnet.networks.fusion import fuse, with_shortcuts
from jitnet.networks.masking import padded_to
from jitnet.networks.timeline import Timeline
from jitnet.ops.dims import known_size
from jitnet.ops.evaluation import Evaluation
from jitnet.ops.nodes import Node, TimeUse, in_order
from jitnet.ops.primitives.lengths import WithLengths
from jitnet.ops.primitives.sources import Read
from jitnet.ops.simplifying import Simplifier

_WORK_PER_VALUE = 8  # reading and writing a value takes about as long as this many multiply-adds


class Trace(Evaluation):
    """One plan's walk through a graph whose nested networks and shorthands have been expanded.

    Args:
        steps: What sequences are padded to, if they have lengths of their own.
        carries: Whether recurrent layers go on from the state that the last replay left.
        rtrl_work: For each sample, if the plan goes on to RTRL. That follows each layer, so none is fused.
        borrows_weights: As in `Plan`.
    """

    def __init__(
        self,
        store: ParameterStore,
        timeline: Timeline,
        capacity: int,
        *,
        training: bool,
        with_backward: bool,
        steps: int | None = None,
        carries: bool = False,
        rtrl_work: int = 0,
        precision: str = "full",
        borrows_weights: bool = False,
    ) -> None:
        self.inputs, outputs = padded_to(timeline, steps) if steps else (timeline.inputs, timeline.outputs)
        simplified = Simplifier(training)
        outputs = outputs if steps else with_shortcuts(outputs, store.device.can_run)
        fused = outputs if rtrl_work else fuse(outputs, predicts=not (training or with_backward))
        self.outputs = list(map(simplified, fused))
        self.is_padded = [bool(steps) and x in timeline.sequences for x in timeline.inputs]
        nodes = [node for node in in_order(self.outputs) if node.layer]
        self._layer_nodes = [node for node in nodes if isinstance(node.layer, Layer)]
        self._draw_keys = draw_keys(self.outputs)
        uses = Counter(each for node in nodes for each in node.layer._parameters.values())
        operations = sum(node.layer._multiply_adds(node) for node in nodes)
        values = capacity * sum(known_size(node._dims) for node in nodes if not isinstance(node.layer, Read))
        values += sum(each.size for each in uses)
        self.work = (capacity * operations + _WORK_PER_VALUE * values) * (3 if with_backward else 1)
        read = {node.layer.parameter for node in nodes if isinstance(node.layer, Read)}
        plan = Plan(
            store,
            capacity,
            self.work,
            training=training,
            with_backward=with_backward,
            precision=precision,
            fewest_samples=max((node.layer._fewest_samples for node in nodes), default=1),
            shared=read | {parameter for parameter, count in uses.items() if count > 1},
            weights=sum(each.size for each in uses if not each.is_sparse),
            side_work=capacity * rtrl_work,
            borrows_weights=borrows_weights,
        )
        super().__init__(plan, simplified)
        if carries:
            plan.carry = Carry(timeline.state_size, capacity, store.dtype, store.device)
        self.backwards: dict[Node, Backward] = {}

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_in_time(inputs)
        return self.finish_forward()

    def forward_in_time(self, inputs: Sequence[Tensor]) -> None:
        """Trace only the layers that take padded sequences, and what they depend on."""
        for node, tensor in zip(self.inputs, inputs, strict=True):
            self.bind(node, tensor)
        for node in self._layer_nodes:
            if all(isinstance(x.layer, WithLengths) or getattr(self.values.get(x), "lengths", 0) for x in node.inputs):
                self._compute(node)

    def finish_forward(self) -> list[Tensor]:
        for node in self._layer_nodes:
            self._compute(node)
        return list(map(self.tensor, self.outputs))

    def _trace_layer(self, node: Node) -> Tensor:
        plan, given = self.plan, list(map(self.tensor, node.inputs))
        x = given[0]
        options = {"draws": self._draw_keys[node]} if node in self._draw_keys else {}
        if x.lengths and node.layer._time_use(*(each.shape for each in given)) is TimeUse.NEIGHBOURS:
            y, backward = node.layer._trace(plan, replace(x, buffer=masked(plan, x, x.lengths).buffer), **options)
            self.backwards[node] = lambda dy: [
                dx and masked(plan, dx.reshaped(x.shape), x.lengths) for dx in backward(dy)
            ]
        else:
            y, self.backwards[node] = node.layer._trace(plan, *given, **options)
        return replace(y, lengths=output_lengths(plan, node.layer, x))

    def _through_layer(self, node: Node, dy: Tensor) -> Sequence[Tensor | None]:
        return self.backwards[node](dy)

    def backward(self, output_gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """The inputs' gradients, from those of the first outputs. The parameters' need `plan.run_deferred`."""
        pairs = zip(self.outputs, output_gradients, strict=False)
        return self.backward_from([(node, self.given(dy, node.shape)) for node, dy in pairs], self.inputs)
