"""Keeping the padding of short sequences out of the layers that look across steps."""

import math

import numpy as np

from jitnet.engine.operands import Tensor
from jitnet.engine.plan import Plan
from jitnet.kernels import steps
from jitnet.layers.base import Layer


def masked(plan: Plan, x: Tensor, lengths: Tensor | None) -> Tensor:
    """x with zeros for its padding, if it has any."""
    if lengths is None:
        return x
    y = plan.tensor(x.shape)
    plan.each(steps.mask_steps, x, lengths, math.prod(x.shape[1:]), y)
    return y


def output_lengths(plan: Plan, layer: Layer, x: Tensor) -> Tensor | None:
    """Those of the layer's output, if that is a padded sequence."""
    if x.lengths is None:
        return None
    every_length = np.arange(x.shape[0] + 1)
    table = layer._output_steps(every_length)
    if table is None or table is every_length:
        return None if table is None else x.lengths
    lengths = plan.tensor((1,), np.int64)
    plan.each(steps.map_lengths, x.lengths, table, lengths)
    return lengths
