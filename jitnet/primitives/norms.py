"""Batch norm, layer norm and group norm. Each takes x, a scale and a shift, and works on the last axis's channels."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.ranks import Ranks
from jitnet.engine.device import Device
from jitnet.engine.operands import HERE
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Preparation
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import (
    SAVED,
    Axis,
    FusedGradient,
    Gradients,
    Padding,
    Primitive,
    Source,
    TimeUse,
    along,
    batch_axis,
    kept,
)
from jitnet.ir.sizes import Dims
from jitnet.kernels import group_norm, layer_norm, norms
from jitnet.primitives.arrangement import Broadcast, ZeroPadding, reshaped, summed_to
from jitnet.primitives.maps import IfTraining, equal, where
from jitnet.primitives.site import MAIN, Site
from jitnet.primitives.sources import Count

_SCALE, _SHIFT, _LENGTHS = 1, 2, 5  # the positions of operands


def _vectors(at: Site, first: int, last: int) -> tuple[np.ndarray, ...]:
    return tuple(operand.reshape(-1) for operand in at.operands[first:last])


def _mixing_from(dims: Dims, first: int) -> list[Axis]:
    return [axis._replace(mixes=place >= first) for place, axis in enumerate(kept(dims))]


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


@dataclass(frozen=True, eq=False)
class BatchNorm(Primitive):
    """Its further operands are the running mean and variance, and for padded sequences the lengths.

    Attributes:
        running_mean: The parameter, whose being frozen keeps training from using the batch's statistics.
        is_live: Whether it uses and records the batch's statistics. It is None until the plan's mode is known.
    """

    eps: float
    momentum: float
    running_mean: Parameter
    is_live: bool | None = None
    differentiable, exact, differs_in_training = slice(3), slice(_LENGTHS, None), True

    def axes(self, *dims: Dims) -> list[Axis]:
        # It can leave padding out along axis 1 alone.
        return [batch_axis(*dims), *_mixing_from(dims[0], min(2, len(dims[0]) - 1))[1:]]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.finite(0), *inputs[1:], padding.lengths(0))

    def takes_relu(self, node: Node) -> bool:
        return True

    def decompose(self, inputs: Sequence[Node]) -> Node:
        x, scale, shift, running_mean, running_var = inputs[:_LENGTHS]
        by_running = (x - running_mean) * (running_var + self.eps) ** -0.5
        if self.is_live is False:
            return by_running * scale + shift
        axes = tuple(range(len(x.dims) - 1))
        centered = x - x.mean(axes, keepdims=True)
        by_batch = centered * ((centered * centered).mean(axes, keepdims=True) + self.eps) ** -0.5
        in_training = where(equal(Count(axes)(x), 1.0), by_running, by_batch)  # a lone value has no variance
        return IfTraining(self.running_mean)(in_training, by_running) * scale + shift

    def lower(self, at: Site) -> Any:
        plan, x, channels, values = at.plan, at.operands[0], at.shape[-1], _vectors(at, _SCALE, _LENGTHS)
        table = at.outputs[SAVED] = plan.array((norms.TABLE_ROWS, channels), resident=True)
        if self.is_live:
            moments, blocks = (
                plan.shard_sums((norms.MOMENT_ROWS * channels,), np.float64),
                -(-channels // norms.CHANNELS),
            )
            step_size = math.prod(at.shape[2:])
            plan.each(norms.add_moments, x, at.lengths(_LENGTHS), step_size, plan.scratch(2, channels), moments)
            plan.exchange(lambda *_: _share_moments(plan.ranks, moments.rows, channels))
            plan.across(norms.use_batch_statistics, blocks, HERE, moments.rows, values, self.eps, self.momentum, table)
        else:
            plan.prepare(norms.use_running_statistics, 1, values, self.eps, table)
        y = at.empty()
        plan.cheaply(norms.scale_channels, x, table, at.epilogue.floor, y)
        return y

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        dx, *others = BatchNormGradient(bool(self.is_live)).of(inputs[:3], y, dy, 3)
        return [ZeroPadding()(dx, inputs[_LENGTHS]) if len(inputs) > _LENGTHS else dx, *others]


@dataclass(frozen=True)
class NormGradient(FusedGradient):
    """A norm's gradient that can take in that of a ReLU after it, by working out again which values were positive."""

    can_follow_relu: bool = True
    follows_relu: bool = False

    @property
    def floor(self) -> float:
        return 0.0 if self.follows_relu else -math.inf


class BatchNormGradient(NormGradient):
    """It `can_follow_relu` if it used the batch's statistics, since only then is its kernel given x."""

    def lower(self, at: Site) -> Any:
        plan, (x, *_, dy, table), channels, is_live = at.plan, at.operands, at.shape[-1], self.can_follow_relu
        if is_live or set(at.used) - {MAIN}:
            sums = plan.shard_sums((2, channels))
            plan.each(norms.add_gradient_moments, x, dy, table, self.floor, sums)
            plan.exchange(lambda *_: _share_sums(plan.ranks, sums.rows))
            gradients = at.sums_or_discard(_SCALE), at.sums_or_discard(_SHIFT)
            if plan.ranks.rank:  # the sums are now the whole batch's, so only one rank may count them
                gradients = plan.scratch(channels), plan.scratch(channels)
            blocks = -(-channels // norms.CHANNELS)
            plan.across(norms.finish_gradient_moments, blocks, HERE, sums.rows, table, *gradients)
        if MAIN not in at.used:
            return None
        # With running statistics the gradient does not depend on x, even where that is NaN.
        return at.result_of(norms.batch_norm_gradient, x if is_live else dy, dy, table, self.floor)


@dataclass(frozen=True)
class FoldedWeight(Primitive):
    """The weight with which a product also does the work of a batch norm after it, in prediction.

    Its operands are parameters: the weight, the norm's four, and the product's bias if it has one. The further output
    "bias" goes with the result. All plans share the two, since they may be large.
    """

    eps: float

    def lower(self, at: Site) -> Any:
        plan, weight, scale = at.plan, at.weight(0), at.weight(1)
        folded = plan.store.derived(("weight", weight, scale), weight)
        bias = at.outputs["bias"] = plan.store.derived(("bias", weight, scale), scale)
        flat, *of_norm = _vectors(at, 0, 5)
        own_bias = at.operands[5].reshape(-1) if len(at.operands) > 5 else np.zeros(0, plan.dtype)
        given = (flat, own_bias, tuple(of_norm), self.eps, folded.value.reshape(-1), bias.value)
        plan.prepare(norms.fold, 1, *given, stage=Preparation.DERIVE)
        return folded


class _Normalized(NamedTuple):
    values: Any
    inverse_std: Any


@dataclass(frozen=True)
class LayerNorm(Primitive):
    eps: float

    def axes(self, *dims: Dims) -> list[Axis]:
        return along(kept(dims[0]), len(dims[0]) - 1)

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        return self(padding.finite(0), *inputs[1:])

    def decompose(self, inputs: Sequence[Node]) -> Node:
        x, scale, shift = inputs
        centered = x - x.mean(-1, keepdims=True)
        return centered * ((centered * centered).mean(-1, keepdims=True) + self.eps) ** -0.5 * scale + shift

    def lower(self, at: Site) -> Any:
        keeps = at.plan.with_backward or not at.plan.device.has_shards  # the GPU's kernel works in that memory
        shapes = (at.shape[1:], at.shape[1:-1]) if keeps else ((0,), (0,))
        saved = at.outputs[SAVED] = _Normalized(*map(at.plan.tensor, shapes))
        return at.result_of(layer_norm.layer_norm, at.operands[0], *_vectors(at, _SCALE, 3), self.eps, *saved)

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return [*LayerNormGradient().of(inputs, y, dy, 2), summed_to(dy, inputs[_SHIFT].dims)]


@dataclass(frozen=True)
class LayerNormGradient(FusedGradient):
    def lower(self, at: Site) -> Any:
        (_, scale, _, dy, saved), dx = at.operands, at.empty()
        at.call(layer_norm.layer_norm_gradient, *saved, scale.reshape(-1), dy, dx, at.sums_or_discard(_SCALE))
        return dx


@dataclass(frozen=True)
class GroupNorm(Primitive):
    """Over each sample's positions, and each group of `size` neighbouring channels."""

    size: int
    eps: float
    takes_padding = False

    def axes(self, *dims: Dims) -> list[Axis]:
        return _mixing_from(dims[0], 1)

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        return TimeUse.ALL_STEPS

    def can_lower(self, device: Device) -> bool:
        return device.can_run(group_norm.group_norm)

    def takes_relu(self, node: Node) -> bool:
        return True

    def decompose(self, inputs: Sequence[Node]) -> Node:
        # Channel by channel first: those loops are long, and what is left for the groups is small.
        (x, scale, shift), positions = inputs, tuple(range(1, len(inputs[0].dims) - 1))
        centered = x - self._within_groups(x.mean(positions, keepdims=True))
        variance = self._within_groups((centered * centered).mean(positions, keepdims=True))
        return centered * ((variance + self.eps) ** -0.5 * scale) + shift

    def _within_groups(self, means: Node) -> Node:
        if self.size == 1:
            return means
        groups = reshaped(means, (means.dims[0], means.dims[-1] // self.size, self.size))
        return reshaped(Broadcast()(groups.mean(-1, keepdims=True), groups), means.dims)

    def lower(self, at: Site) -> Any:
        plan, channels = at.plan, at.shape[-1]
        tables = at.outputs[SAVED] = plan.tensor((norms.TABLE_ROWS, channels))
        moments = plan.scratch(norms.MOMENT_ROWS * channels, dtype=np.float64)
        room = plan.scratch(*tables.shape), plan.scratch(2, channels), moments
        given = (self.size, _vectors(at, _SCALE, 3), self.eps, at.epilogue.floor, room, tables)
        return at.result_of(group_norm.group_norm, at.operands[0], *given)

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Gradients:
        return GroupNormGradient(size=self.size).of(inputs, y, dy, 3)


@dataclass(frozen=True)
class GroupNormGradient(NormGradient):
    size: int = 1

    def lower(self, at: Site) -> Any:
        plan, (x, *_, dy, tables), dx = at.plan, at.operands, at.empty()
        room = plan.scratch(*tables.shape), plan.scratch(2, at.shape[-1])
        sums = at.sums_or_discard(_SCALE), at.sums_or_discard(_SHIFT)
        at.call(group_norm.group_norm_gradient, x, self.size, tables, self.floor, room, dy, dx, *sums)
        return dx
