"""Batch norm, layer norm and their kin."""

import math
from typing import Any

import numpy as np

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.core.ranks import Ranks
from jitnet.engine.carry import ParameterJacobian
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.formulas import arithmetic
from jitnet.kernels import group_norm, norms
from jitnet.layers.activations import ReLU
from jitnet.layers.base import LAYERS, Backward, Expression, Layer, position_axes, positions_in, require_positions
from jitnet.layers.initializers import ones, zeros
from jitnet.layers.jacobian_rows import combine, repeated
from jitnet.layers.padding import masked
from jitnet.ops.calls import label
from jitnet.ops.nodes import Node
from jitnet.ops.primitives.maps import Shortcut
from jitnet.products.base import bias_gradient


def _scale_and_shift(channels: int) -> dict[str, Parameter]:
    return {
        "weight": Parameter((channels,), ones, is_weight=False),
        "bias": Parameter((channels,), zeros, is_weight=False),
    }


def _share_moments(ranks: Ranks, shards: np.ndarray, channels: int) -> None:
    """Leave the moments of the whole batch in the first shard."""
    size = norms.MOMENT_ROWS * channels
    counts, means, squares = (
        np.concatenate(ranks.gather(shards[:, :size])).reshape(-1, norms.MOMENT_ROWS, channels).swapaxes(0, 1)
    )
    with np.errstate(all="ignore"):  # a run that diverges is reported by its loss
        mean = (counts * means).sum(0) / counts.sum(0)
        shards[1:], shards[0, :size] = 0, np.r_[counts.sum(0), mean, (squares + counts * (means - mean) ** 2).sum(0)]


def _share_sums(ranks: Ranks, shards: np.ndarray) -> None:
    shards[0], shards[1:] = shards.sum(0), 0
    ranks.add_up(shards[0])


@LAYERS.register("batch_norm")
class BatchNorm(Layer):
    """Standardises each channel over the batch and all positions, then scales and shifts it.

    Training uses the batch's mean and variance and moves the running ones by `momentum` towards them. Prediction, a
    frozen layer and a batch with only one value for each channel use the running ones.
    """

    axes_mixed, _can_rectify = 1, True
    _differs_in_training = _mixes_samples = True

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

    def _fold(self, plan: Plan, weight: Parameter, bias: Parameter | None) -> dict[str, Parameter]:
        """For prediction: the parameters with which the product before it does this layer's work too."""
        own, folded = self._parameters, {}
        for key, like in (("weight", weight), ("bias", own["bias"])):
            folded[key] = plan.store.derived((key, weight, own["weight"]), like)
        given = (weight.value.reshape(-1), bias.value if bias else np.zeros(0, plan.dtype))
        results = [each.value.reshape(-1) for each in folded.values()]
        plan.prepare(
            norms.fold, 1, *given, tuple(each.value for each in own.values()), self.eps, *results, before_others=True
        )
        return folded

    def _trace(self, plan: Plan, x: Tensor, *, rectify: bool = False) -> tuple[Tensor, Backward]:
        weight, bias, channels = self._parameters["weight"], self._parameters["bias"], x.shape[-1]
        values = tuple(parameter.value for parameter in self._parameters.values())
        table = plan.array((norms.TABLE_ROWS, channels), resident=True)
        blocks = -(-channels // norms.CHANNELS)
        is_live = plan.training and not self._parameters["running_mean"].frozen
        if is_live:
            moments = plan.shard_sums((norms.MOMENT_ROWS * channels,), np.float64)
            plan.each(
                norms.add_moments, x, plan.lengths_of(x), math.prod(x.shape[1:]), plan.scratch(2, channels), moments
            )
            plan.exchange(lambda *_: _share_moments(plan.ranks, moments.rows, channels))
            plan.across(norms.use_batch_statistics, blocks, HERE, moments.rows, values, self.eps, self.momentum, table)
        else:
            plan.prepare(norms.use_running_statistics, 1, values, self.eps, table)
        y, floor = plan.tensor(x.shape), 0.0 if rectify else -math.inf
        plan.cheaply(norms.scale_channels, x, table, floor, y)

        def backward(dy: Tensor) -> list[Tensor | None]:
            # With running statistics the kernel below is not given x, from which it would tell what ReLU let through.
            dy, lowest = (ReLU()._chain(plan, None, y, dy), -math.inf) if rectify and not is_live else (dy, floor)
            if is_live or weight.trainable or bias.trainable:
                sums = plan.shard_sums((2, channels))
                plan.each(norms.add_gradient_moments, x, dy, table, lowest, sums)
                plan.exchange(lambda *_: _share_sums(plan.ranks, sums.rows))
                gradients: Any = plan.sums_or_discard(weight), plan.sums_or_discard(bias)
                if plan.ranks.rank:  # the sums are now the whole batch's, so only one rank may count them
                    gradients = plan.scratch(channels), plan.scratch(channels)
                plan.across(norms.finish_gradient_moments, blocks, HERE, sums.rows, table, *gradients)
            if not x.needs_gradient:
                return [None]
            dx = plan.tensor(x.shape)
            # With running statistics the gradient does not depend on x, even where that is NaN.
            plan.each(norms.batch_norm_gradient, x if is_live else dy, dy, table, lowest, dx)
            return [masked(plan, dx, x.lengths)]

        return y, backward


@LAYERS.register("layer_norm")
class LayerNorm(Layer):
    """Standardises each sample along its last axis, then scales and shifts it."""

    axes_mixed = 1

    def __init__(self, *, eps: float = 1e-5, bias: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self.eps, self.bias = checks.number("eps", eps, above=0), checks.flag("bias", bias)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {key: each for key, each in _scale_and_shift(shapes[0][-1]).items() if self.bias or key == "weight"}

    def _equivalent(self, x: Node, weight: Node, bias: Node | float = 0.0) -> Node:
        centered = x - x.mean(-1, keepdims=True)
        return centered * ((centered * centered).mean(-1, keepdims=True) + self.eps) ** -0.5 * weight + bias

    def _trace_forward(self, plan: Plan, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normal = plan.tensor(x.shape)
        inverse_std = plan.tensor((positions_in(x.shape),))
        y = plan.tensor(x.shape)
        bias = self._parameters["bias"].value if self.bias else np.zeros(x.shape[-1], plan.dtype)
        plan.each(norms.layer_norm, x, self._parameters["weight"].value, bias, self.eps, normal, inverse_std, y)
        return normal, inverse_std, y

    def _trace_jacobians(self, plan: Plan, x: Tensor, jacobian: Tensor) -> list[ParameterJacobian]:
        normal = repeated(plan, self._trace_forward(plan, x)[0], jacobian.shape[0])
        by_weight = combine(plan, arithmetic.multiply, [jacobian, normal])
        return list(map(ParameterJacobian, self._parameters.values(), (by_weight, jacobian)))

    def _trace(self, plan: Plan, x: Tensor) -> tuple[Tensor, Backward]:
        weight, bias = self._parameters["weight"], self._parameters.get("bias")
        normal, inverse_std, y = self._trace_forward(plan, x)

        def backward(dy: Tensor) -> list[Tensor]:
            dx = plan.tensor(x.shape)
            bias_gradient(plan, dy, bias)
            plan.each(
                norms.layer_norm_gradient, normal, inverse_std, weight.value, dy, dx, plan.sums_or_discard(weight)
            )
            return [dx]

        return y, backward


@LAYERS.register("rms_norm")
class RMSNorm(Expression):
    """x / √(mean(x²) + eps) along the last axis, times a learned scale."""

    axes_mixed = 1

    def __init__(self, *, eps: float = 1e-6, name: str | None = None) -> None:
        super().__init__(name=name)
        self.eps = checks.number("eps", eps, above=0)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return {"weight": _scale_and_shift(shapes[0][-1])["weight"]}

    def _equivalent(self, x: Node, weight: Node) -> Node:
        return x * (ops.mean(x * x, -1, True) + self.eps) ** -0.5 * weight


class _GroupKernels(Layer):
    """What a norm in groups says in ops, in two passes each way. It takes no padding."""

    _can_rectify, _kernel = True, group_norm.group_norm

    def __init__(self, norm: "_InGroups") -> None:
        super().__init__()
        self._norm, self._name, self._parameters = norm, norm.name, norm._parameters

    def _trace(self, plan: Plan, x: Tensor, *, rectify: bool = False) -> tuple[Tensor, Backward]:
        channels, floor, own = x.shape[-1], 0.0 if rectify else -math.inf, list(self._parameters.values())
        values = tuple(each.value for each in own) or (np.ones(channels, plan.dtype), np.zeros(channels, plan.dtype))
        size, tables, y = self._norm._size(channels), plan.tensor((norms.TABLE_ROWS, channels)), plan.tensor(x.shape)

        def room() -> tuple[Any, ...]:
            return plan.scratch(*tables.shape), plan.scratch(2, channels)

        moments = plan.scratch(norms.MOMENT_ROWS * channels, dtype=np.float64)
        plan.each(self._kernel, x, size, values, self._norm.eps, floor, (*room(), moments), tables, y)

        def backward(dy: Tensor) -> list[Tensor]:
            dx, sums = plan.tensor(x.shape), [*map(plan.sums_or_discard, own)] or [plan.scratch(channels)] * 2
            plan.each(group_norm.group_norm_gradient, x, size, tables, floor, room(), dy, dx, *sums)
            return [dx]

        return y, backward


class _InGroups(Expression):
    def __init__(self, eps: float, affine: bool, name: str | None) -> None:
        super().__init__(name=name)
        self.eps, self.affine = checks.number("eps", eps, above=0), checks.flag("affine", affine)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        return _scale_and_shift(shapes[0][-1]) if self.affine else {}

    def _size(self, channels: int) -> int:
        """Of a group."""
        return 1

    def _within_groups(self, means: Node) -> Node:
        return means

    def _expand(self, inputs: tuple[Node, ...], shape: Shape) -> Node:
        y = super()._expand(inputs, shape)
        return label(Shortcut(_GroupKernels(self))(y, *inputs), inputs, y._origin or "")

    def _equivalent(self, x: Node, weight: Node | None = None, bias: Node | None = None) -> Node:
        # Channel by channel first: those loops are long, and what is left for the groups is small.
        centered = x - self._within_groups(ops.mean(x, position_axes(x), True))
        scale = (self._within_groups(ops.mean(centered * centered, position_axes(x), True)) + self.eps) ** -0.5
        return centered * scale if weight is None else centered * (scale * weight) + bias


@LAYERS.register("group_norm")
class GroupNorm(_InGroups):
    """Standardises each sample over its positions and each of `groups` shares of its channels.

    With `affine`, each channel is then scaled and shifted.
    """

    def __init__(self, groups: int, *, eps: float = 1e-5, affine: bool = True, name: str | None = None) -> None:
        super().__init__(eps, affine, name)
        self.groups = checks.integer("groups", groups)

    def _check(self, *shapes: Shape) -> None:
        if shapes[0][-1] is None or shapes[0][-1] % self.groups:
            raise ShapeError(f"its {shapes[0][-1]} channels are not a multiple of groups ({self.groups}).")

    def _size(self, channels: int) -> int:
        return channels // self.groups

    def _within_groups(self, means: Node) -> Node:
        groups = ops.reshape(means, (-1, self.groups, -1))
        return ops.reshape(ops.broadcast_to(ops.mean(groups, -1, True), (-1, *groups.shape)), (-1, *means.shape))


@LAYERS.register("instance_norm")
class InstanceNorm(_InGroups):
    """Standardises each channel of each sample over its positions. With `affine`, it is then scaled and shifted."""

    def __init__(self, *, eps: float = 1e-5, affine: bool = False, name: str | None = None) -> None:
        super().__init__(eps, affine, name)

    def _check(self, *shapes: Shape) -> None:
        require_positions(shapes[0])
