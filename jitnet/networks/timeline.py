"""Which of a network's values are sequences, and how long they are."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.layers.base import closed_shapes
from jitnet.ops.dims import BATCH, known_size
from jitnet.ops.nodes import Node, TimeUse, in_order
from jitnet.ops.primitives.attention import Attention
from jitnet.ops.primitives.base import Primitive, by_rows, looks_across_batch

TIME = frozenset({1})  # the axes of a plain sequence that are time
_REASONS = {
    TimeUse.PAST: "looks at past steps but carries no state",
    TimeUse.NEIGHBOURS: "looks at neighbouring steps",
    TimeUse.ALL_STEPS: "looks ahead in time",
    TimeUse.FIXED_LENGTH: "takes the whole sequence at one fixed length",
}
_LONG = 1 << 16


def state_shapes(nodes: Iterable[Node]) -> dict[Node, tuple[int, int]]:
    return {node: shape for node in nodes if node.layer and (shape := node.layer._state_shape)}


class Timeline:
    """Of an expanded graph. Time is the first axis of the inputs that have None there.

    If there are none, it is that of the inputs that a recurrent layer or causal attention depends on, or else of all.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], timed: Sequence[Node] = ()) -> None:
        self.nodes = in_order([*inputs, *outputs])
        self.inputs = inputs
        self.outputs = outputs
        open_inputs = [x for x in inputs if x.shape[0] is None]
        causal = [node for node in self.nodes if isinstance(node.layer, Attention) and node.layer.is_causal]
        behind_recurrence = in_order([*state_shapes(self.nodes), *causal])
        self.is_open = bool(open_inputs)
        self.has_sequences = bool(timed or open_inputs or behind_recurrence)
        # Operations may move time to another axis, or have it on several.
        timed = timed or open_inputs or [x for x in inputs if x in behind_recurrence] or inputs
        self.time_axes = dict.fromkeys(timed, TIME)
        self.uses: dict[Node, TimeUse] = {}  # of the nodes that take sequences
        self._resizing: set[Node] = set()
        for node in self.nodes:
            if any(source in self.time_axes for source in node.inputs):
                follow = self._through_primitive if isinstance(node.layer, Primitive) else self._through_layer
                self.uses[node], axes = follow(node)
                if axes and self.uses[node] is not TimeUse.FIXED_LENGTH and self.steps_after(node, _LONG) is not None:
                    self.time_axes[node] = axes
        self.sequences = {node for node, axes in self.time_axes.items() if axes == TIME}
        self.uses |= {y: TimeUse.FIXED_LENGTH for y in outputs if self.time_axes.get(y, TIME) != TIME}
        self.recurrent = state_shapes(self.uses)
        self.state_size = sum(map(math.prod, self.recurrent.values()))
        self.differs_in_training = any(node.layer._differs_in_training for node in self.nodes if node.layer)
        # The first operation by which a sample's result depends on the others. Plans are then for one batch size.
        self.across_batch = next((node._described() for node in self.nodes if looks_across_batch(node)), None)
        self.widest_step = max(known_size(node._dims[2:]) for node in self.sequences)
        self.widest_sample = max(known_size(node._dims) for node in self.nodes if BATCH in node._dims)

    def _through_layer(self, node: Node) -> tuple[TimeUse, frozenset[int]]:
        layer, (axes, *others) = node.layer, {self.time_axes.get(source, frozenset()) for source in node.inputs}
        if axes == TIME and not others:
            self._resizing.add(node)
            return layer._time_use(*closed_shapes([source.shape for source in node.inputs])), TIME
        is_per_position = not (others or layer.axes_mixed is None or layer._mixes_samples)
        is_alike = is_per_position and max(axes) < len(node.inputs[0]._dims) - layer.axes_mixed
        return TimeUse.OWN_STEP if is_alike else TimeUse.FIXED_LENGTH, axes

    def _through_primitive(self, node: Node) -> tuple[TimeUse, frozenset[int]]:
        dims = [source._dims for source in node.inputs]
        timed = {(operand, axis) for operand, x in enumerate(node.inputs) for axis in self.time_axes.get(x, ())}
        following = {
            place: axis for place, axis in enumerate(node.layer.axes(*dims)) if timed.intersection(axis.sources)
        }
        meeting = {source for axis in following.values() for source in axis.sources} - timed
        mixed = timed & node.layer.mixed(*dims)
        use = node.layer.over_time(mixed) if mixed else TimeUse.OWN_STEP
        if mixed and node.layer._output_steps(_LONG) != _LONG:
            self._resizing.add(node)
        is_lost = following and (by_rows(node) is None or (node in self._resizing and timed != {(0, 1)}))
        is_fixed = is_lost or any(dims[operand][axis] > 1 for operand, axis in meeting)
        return TimeUse.FIXED_LENGTH if is_fixed else use, frozenset(following)

    def steps_after(self, node: Node, steps: Any) -> Any:
        """A node's length, or an array of them, for that of its inputs. None if it is no sequence."""
        return node.layer._output_steps(steps) if node in self._resizing else steps

    def require(self, most: TimeUse, what: str, mend: str) -> None:
        """Refuse `what` if a layer depends on more steps than `most`. At PAST, those must all be in its state."""
        for node, use in self.uses.items():
            if use > most or (use is most is TimeUse.PAST and node not in self.recurrent):
                who = f"layer {node.layer.name!r} (Bidirectional)" if node in self.recurrent else node._described()
                raise ArgumentError(f"{what} cannot go with {who}, which {_REASONS[use]}. {mend}")

    def require_separate_samples(self, what: str) -> None:
        if self.across_batch:
            raise ArgumentError(f"{what} cannot go with {self.across_batch}, which looks across the batch.")

    def step_shape(self, node: Node) -> tuple[int, ...]:
        """The shape of one step, or of the whole value if it is not a sequence."""
        return node.shape[1:] if node in self.sequences else node.shape

    def output_lengths(self, input_lengths: Sequence[Any], *, with_padding: bool = False) -> list[Any]:
        """From an array of lengths for each input that is a sequence, those of the outputs. None for the others.

        Sequences that meet must be equally long, unless that is `with_padding`.
        """
        lengths = dict(zip(self.inputs, input_lengths, strict=True))
        for node in self.uses:
            timed = [place for place, source in enumerate(node.inputs) if source in self.time_axes]
            is_checked = len(timed) > 1 or self.uses[node] is TimeUse.NEIGHBOURS
            where = node._origin or f"layer {node.layer.name!r}, {node.layer!r}" if is_checked else ""
            for group in reversed(node.layer._in_step(timed)):
                first, *others = (lengths[node.inputs[place]] for place in group)
                for other in others:
                    if with_padding:
                        first = np.maximum(first, other)
                    elif other is not first and (first != other).any():
                        index = np.argmax(first != other)
                        raise ShapeError(f"Sample {index} brings {first[index]} and {other[index]} steps to {where}.")
            lengths[node] = self.steps_after(node, first)
            if self.uses[node] is TimeUse.NEIGHBOURS and lengths[node].min() < 1:
                index = np.argmin(lengths[node])
                raise ShapeError(f"Sequence {index} is too short: it brings {first[index]} steps to {where}.")
        return [lengths[node] if node in self.sequences else None for node in self.outputs]
