"""The symbolic values that join layers into a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitnet.core import checks
from jitnet.core.checks import Shape

if TYPE_CHECKING:
    from jitnet.layers.base import Layer


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """The output of a layer in a graph that is being put together. `shape` is that of one sample.

    Its first size is None for sequences of any length.
    """

    layer: "Layer | None"
    inputs: tuple["Node", ...]
    shape: Shape

    def __repr__(self) -> str:
        return f"<output of {self.layer or 'Input'}, shape {self.shape}>"


class Input(Node):
    """An input of a `Graph`, given the shape of one sample. A first size of None allows sequences of any length."""

    def __init__(self, shape: int | Sequence[int | None]) -> None:
        super().__init__(None, (), checks.open_shape("the input shape", shape))


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """The outputs and all the nodes that they depend on, each after its inputs."""
    ordered: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        waiting = [node for node in pending[-1].inputs if node not in ordered]
        if waiting:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
