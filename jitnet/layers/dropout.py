"""Dropout."""

from jitnet import ops
from jitnet.core import checks
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer, position_axes


@LAYERS.register("dropout")
class Dropout(Layer):
    """In training, zeroes each value with probability `rate` and divides the rest by 1 − rate."""

    axes_mixed = 0

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = checks.number("rate", rate, minimum=0, below=1)

    def _forward(self, x: Node) -> Node:
        return ops.dropout(x, self.rate)


@LAYERS.register("channel_dropout")
class ChannelDropout(Layer):
    """Like `Dropout`, but a sample's channel is kept or zeroed at all its positions at once."""

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = checks.number("rate", rate, minimum=0, below=1)

    def _forward(self, x: Node) -> Node:
        one_position = x[(slice(None), *[slice(1)] * len(position_axes(x)))]
        return ops.if_training(x * ops.dropout(ops.ones_like(one_position), self.rate), x)
