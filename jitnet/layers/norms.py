"""Batch norm, layer norm and their kin."""

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer, require_fixed, require_positions
from jitnet.layers.initializers import ones, zeros
from jitnet.ops.calls import as_node
from jitnet.primitives import norms


def _scale_and_shift(channels: int) -> dict[str, Parameter]:
    return {
        "weight": Parameter((channels,), ones, is_weight=False),
        "bias": Parameter((channels,), zeros, is_weight=False),
    }


def _affine(channels: int, weight: Node | None, bias: Node | None) -> tuple[Node, Node]:
    """The scale and the shift, with ones and zeros for those that a norm does not learn."""
    return as_node(np.ones(channels)) if weight is None else weight, as_node(
        np.zeros(channels)
    ) if bias is None else bias


@LAYERS.register("batch_norm")
class BatchNorm(Layer):
    """Standardises each channel over the batch and all positions, then scales and shifts it.

    Training uses the batch's mean and variance and moves the running ones by `momentum` towards them. Prediction, a
    frozen layer and a batch with only one value for each channel use the running ones.
    """

    axes_mixed = 1

    def __init__(self, *, momentum: float = 0.1, eps: float = 1e-5, name: str | None = None) -> None:
        super().__init__(name=name)
        self.momentum = checks.number("momentum", momentum, minimum=0, maximum=1)
        self.eps = checks.number("eps", eps, above=0)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        channels = shapes[0][-1]
        return _scale_and_shift(channels) | {
            "running_mean": Parameter((channels,), zeros, learned=False),
            "running_var": Parameter((channels,), ones, learned=False),
        }

    def _check(self, *inputs: Node) -> None:
        if None in inputs[0].shape[1:]:
            raise ShapeError("the size of None must be its first. Move it there with ops.transpose.")
        super()._check(*inputs)

    def _forward(self, x: Node, weight: Node, bias: Node, running_mean: Node, running_var: Node) -> Node:
        norm = norms.BatchNorm(self.eps, self.momentum, running_mean.op.parameter)
        return norm(x, weight, bias, running_mean, running_var)


@LAYERS.register("layer_norm")
class LayerNorm(Layer):
    """Standardises each sample along its last axis, then scales and shifts it."""

    axes_mixed = 1

    def __init__(self, *, eps: float = 1e-5, bias: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self.eps, self.bias = checks.number("eps", eps, above=0), checks.flag("bias", bias)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {key: each for key, each in _scale_and_shift(shapes[0][-1]).items() if self.bias or key == "weight"}

    def _forward(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        return norms.LayerNorm(self.eps)(x, *_affine(x.dims[-1], weight, bias))


@LAYERS.register("rms_norm")
class RMSNorm(Layer):
    """x / √(mean(x²) + eps) along the last axis, times a learned scale."""

    axes_mixed = 1

    def __init__(self, *, eps: float = 1e-6, name: str | None = None) -> None:
        super().__init__(name=name)
        self.eps = checks.number("eps", eps, above=0)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": _scale_and_shift(shapes[0][-1])["weight"]}

    def _forward(self, x: Node, weight: Node) -> Node:
        return x * (ops.mean(x * x, -1, True) + self.eps) ** -0.5 * weight


class _InGroups(Layer):
    def __init__(self, eps: float, affine: bool, name: str | None) -> None:
        super().__init__(name=name)
        self.eps, self.affine = checks.number("eps", eps, above=0), checks.flag("affine", affine)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return _scale_and_shift(shapes[0][-1]) if self.affine else {}

    def _size(self, channels: int) -> int:
        """The number of channels in a group."""
        return 1

    def _forward(self, x: Node, weight: Node | None = None, bias: Node | None = None) -> Node:
        return norms.GroupNorm(self._size(x.dims[-1]), self.eps)(x, *_affine(x.dims[-1], weight, bias))


@LAYERS.register("group_norm")
class GroupNorm(_InGroups):
    """Standardises each sample over its positions and each of `groups` shares of its channels.

    With `affine`, each channel is then scaled and shifted.
    """

    def __init__(self, groups: int, *, eps: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(eps, affine, name)
        self.groups = checks.integer("groups", groups)

    def _check(self, *inputs: Node) -> None:
        if (channels := inputs[0].shape[-1]) is None or channels % self.groups:
            raise ShapeError(f"its {channels} channels are not a multiple of groups ({self.groups}).")

    def _size(self, channels: int) -> int:
        return channels // self.groups


@LAYERS.register("instance_norm")
class InstanceNorm(_InGroups):
    """Standardises each channel of each sample over its positions. With `affine`, it is then scaled and shifted."""

    def __init__(self, *, eps: float = 1e-5, affine: bool = False, name: str | None = None) -> None:
        super().__init__(eps, affine, name)

    def _check(self, *inputs: Node) -> None:
        require_positions(inputs[0].shape)
        require_fixed(inputs[0].shape[-1:])
