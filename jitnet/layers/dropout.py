"""Dropout."""

from jitnet import ops
from jitnet.core import checks
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import elementwise
from jitnet.layers.base import LAYERS, Backward, Expression, Layer, position_axes
from jitnet.ops.nodes import Node


@LAYERS.register("dropout")
class Dropout(Layer):
    """In training, zeroes each value with probability `rate` and divides the rest by 1 − rate."""

    axes_mixed, _differs_in_training, _is_random_mask = 0, True, True

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = checks.number("rate", rate, minimum=0, below=1)

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        if not plan.training or self.rate == 0:
            return x, lambda dy: [dy]
        stream = plan.new_random_stream()

        def drop(values: Tensor) -> Tensor:
            kept = plan.tensor(values.shape)
            threshold, scale = int(self.rate * 2**32), 1 / (1 - self.rate)
            plan.each(elementwise.dropout, HERE, plan.random_state, stream, threshold, scale, values, kept)
            return kept

        return drop(x), lambda dy: [drop(dy)]


@LAYERS.register("channel_dropout")
class ChannelDropout(Expression):
    """Like `Dropout`, but a sample's channel is kept or zeroed at all its positions at once."""

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = checks.number("rate", rate, minimum=0, below=1)

    def _equivalent(self, x: Node) -> Node:
        one_position = x[(slice(None), *[slice(1)] * len(position_axes(x)))]
        return ops.if_training(x * ops.dropout(ops.ones_like(one_position), self.rate), x)
