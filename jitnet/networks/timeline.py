"""Which of a network's values are sequences, and how long they are."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.layers.base import TimeUse, closed_shapes
from jitnet.layers.nodes import Node, in_order

_REASONS = {
    TimeUse.PAST: "looks at past steps but carries no state",
    TimeUse.NEIGHBOURS: "looks at neighbouring steps",
    TimeUse.ALL_STEPS: "looks ahead in time",
    TimeUse.FIXED_LENGTH: "takes the whole sequence at one fixed length",
}


def state_shapes(nodes: Iterable[Node]) -> dict[Node, tuple[int, int]]:
    return {node: shape for node in nodes if node.layer and (shape := node.layer._state_shape)}


class Timeline:
    """Of an expanded graph. Time is the first axis of the inputs that have None there.

    If there are none, it is that of the inputs that a recurrent layer depends on, or else of all.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes = in_order([*inputs, *outputs])
        self.inputs = inputs
        self.outputs = outputs
        open_inputs = [x for x in inputs if x.shape[0] is None]
        behind_recurrence = in_order(list(state_shapes(self.nodes)))
        self.is_open = bool(open_inputs)
        self.has_sequences = bool(open_inputs or behind_recurrence)
        self.sequences = set(open_inputs or [x for x in inputs if x in behind_recurrence] or inputs)
        self.uses: dict[Node, TimeUse] = {}  # of the nodes that take sequences
        for node in self.nodes:
            if node.layer and self.sequences.intersection(node.inputs):
                shapes = closed_shapes([source.shape for source in node.inputs])
                is_alike = self.sequences.issuperset(node.inputs)
                self.uses[node] = node.layer._time_use(*shapes) if is_alike else TimeUse.FIXED_LENGTH
                if self.uses[node] is not TimeUse.FIXED_LENGTH and node.layer._output_steps(shapes[0][0]) is not None:
                    self.sequences.add(node)
        self.recurrent = state_shapes(self.uses)
        self.state_size = sum(map(math.prod, self.recurrent.values()))
        self.differs_in_training = any(node.layer._differs_in_training for node in self.nodes if node.layer)
        self.widest_step = max(math.prod(node.shape[1:]) for node in self.sequences)
        self.widest_sample = max(math.prod(size or 1 for size in node.shape) for node in self.nodes)

    def require(self, most: TimeUse, what: str, mend: str) -> None:
        """Refuse `what` if a layer depends on more steps than `most`. At PAST, those must all be in its state."""
        for node, use in self.uses.items():
            if node.layer and (use > most or (use is most is TimeUse.PAST and node not in self.recurrent)):
                kind = "Bidirectional" if node in self.recurrent else type(node.layer).__name__
                raise ArgumentError(
                    f"{what} cannot go with layer {node.layer.name!r} ({kind}), which {_REASONS[use]}. {mend}"
                )

    def step_shape(self, node: Node) -> tuple[int, ...]:
        """The shape of one step, or of the whole value if it is not a sequence."""
        return node.shape[1:] if node in self.sequences else node.shape

    def output_lengths(self, input_lengths: Sequence[Any]) -> list[Any]:
        """From an array of lengths for each input that is a sequence, those of the outputs. None for the others."""
        lengths = dict(zip(self.inputs, input_lengths, strict=True))
        for node in self.uses:
            assert node.layer
            first, *others = (lengths[source] for source in node.inputs)
            where = (
                f"layer {node.layer.name!r}, {node.layer!r}" if others or self.uses[node] is TimeUse.NEIGHBOURS else ""
            )
            for other in others:
                if (first != other).any():
                    index = np.argmax(first != other)
                    raise ShapeError(f"Sample {index} brings {first[index]} and {other[index]} steps to {where}.")
            lengths[node] = node.layer._output_steps(first)
            if where and lengths[node].min() < 1:
                index = np.argmin(lengths[node])
                raise ShapeError(f"Sequence {index} is too short: it brings {first[index]} steps to {where}.")
        return [lengths.get(node) for node in self.outputs]

    def padded_to(self, steps: int) -> tuple[list[Node], list[Node]]:
        """The inputs and outputs of the same graph for sequences of this many steps."""
        new = {x: Node(None, (), (steps, *x.shape[1:])) if x in self.sequences else x for x in self.inputs}
        for node in self.nodes:
            if node.layer:
                sources = tuple(new[source] for source in node.inputs)
                shape = node.layer._output_shape(*(x.shape for x in sources)) if node in self.uses else node.shape
                new[node] = Node(node.layer, sources, shape)
        return [new[x] for x in self.inputs], [new[y] for y in self.outputs]
