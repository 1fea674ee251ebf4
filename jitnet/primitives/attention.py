"""Attention as one primitive, whose memory is linear in the length."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.compile import Kernel
from jitnet.engine.operands import HERE
from jitnet.engine.plan import Plan
from jitnet.ir.gradients import through_decomposition
from jitnet.ir.nodes import Node
from jitnet.ir.primitive import (
    SAVED,
    Axis,
    FusedGradient,
    Padding,
    Primitive,
    Source,
    TimeUse,
    batch_axis,
    broadcast,
    kept,
)
from jitnet.ir.sizes import Dims, known_size, strides_of
from jitnet.kernels import attention
from jitnet.primitives.arrangement import Reshape
from jitnet.primitives.maps import equal, where
from jitnet.primitives.products import MatMul
from jitnet.primitives.reductions import Maximum, Softmax
from jitnet.primitives.site import Site
from jitnet.primitives.sources import Positions

QUERIES, KEYS, VALUES, BIAS, SEEDS = range(5)
_USUAL_LENGTH = 64


class Layout(NamedTuple):
    """Where the heads of an operand lie in a sample. Each row of a head is contiguous."""

    starts: tuple[int, ...]
    pitch: int
    period: int  # the sample's size
    dims: Dims  # of the heads, as `Attention` takes them, but without the batch

    @classmethod
    def plain(cls, dims: Dims) -> "Layout":
        return cls(tuple(range(0, math.prod(dims), dims[-2] * dims[-1])), dims[-1], math.prod(dims), dims)


def _heads(plan: Plan, layouts: Sequence[Layout], scale: float) -> attention.Heads:
    """Without masks or dropout. The layouts are those of the queries, the keys, the values and the result."""
    starts, pitches, periods, ((*_, queries, width), _, (*_, keys, value_width), _) = zip(*layouts, strict=True)
    panel, lowest = plan.float_tile.panel_width, float(np.finfo(plan.dtype).min)
    longest = max(attention.KEYS, width, value_width, panel)
    multiples = np.outer((1, pitches[KEYS], pitches[VALUES], panel), np.arange(longest))
    return attention.Heads(
        len(starts[0]), queries, keys, width, value_width, False, scale, np.zeros(0, np.int64), (0, 0), 0, 1.0, lowest,
        np.array(starts), periods, pitches, multiples,
    )  # fmt: skip


def _room(plan: Plan, heads: attention.Heads, more: Sequence[tuple[int, int]] = ()) -> tuple:
    panel, depths = plan.float_tile.panel_width, (heads.width, heads.value_width, attention.KEYS, attention.KEYS)
    blocks = [plan.scratch(1, depth, panel) for depth in depths]
    return *blocks, plan.scratch(3, panel), *(plan.scratch(*each, panel) for each in more)


@dataclass(frozen=True)
class Attention(Primitive):
    """Queries, keys and values have the same leading axes, of which the first is the batch.

    The bias is the number 0, or has as many axes and every key. The seeds are a number, or with a `rate` of dropout a
    draw of `Uniform` for each head.
    """

    scale: float
    is_causal: bool
    rate: float = 0.0
    differentiable = slice(SEEDS)

    def axes(self, *dims: Dims) -> list[Axis]:
        own = [kept(each, operand) for operand, each in enumerate(dims)]
        steps = broadcast(own[QUERIES][-2:-1], own[BIAS][-2:-1])[0]._replace(mixes=self.is_causal)
        return [*broadcast(*(each[:-2] for each in own)), steps, own[VALUES][-1]]

    def multiply_adds(self, node: Node) -> int:
        keys, width = node.inputs[KEYS].dims[-2:]
        return known_size((*node.dims[:-1], keys, width + node.dims[-1]))

    def over_time(self, mixed: Collection[Source]) -> TimeUse:
        operands = {operand for operand, _ in mixed}
        steps = {axis for operand, axis in mixed if operand != BIAS}
        if (KEYS in operands) != (VALUES in operands) or len(steps) != 1 or (BIAS in operands and KEYS not in operands):
            return TimeUse.FIXED_LENGTH
        return TimeUse.PAST if QUERIES in operands else TimeUse.ALL_STEPS

    def in_step(self, operands: Mapping[int, Collection[int]]) -> list[list[int]]:
        groups = [each for each in operands if each == QUERIES], [each for each in operands if each in (KEYS, VALUES)]
        return [group for group in groups if group] or [list(operands)]

    def without_padding(self, inputs: Sequence[Node], padding: Padding) -> Node:
        rank, bias = len(inputs[KEYS].dims), padding.masked(BIAS)
        if rank - 2 in padding.time_axes(KEYS):
            keys = Reshape((*range(-1, 1 - rank, -1), -rank, 1 - rank))(Positions(rank - 2)(inputs[KEYS]))
            is_data = keys < padding.broadcast_lengths(KEYS)  # with the keys along the last axis
            bias = where(is_data, bias, -math.inf)
        return self(*map(padding.finite, (QUERIES, KEYS, VALUES)), bias, inputs[SEEDS])

    def decompose(self, inputs: Sequence[Node]) -> Node:
        q, k, v, bias, seeds = inputs
        scores = MatMul(swaps_right=True)(q * self.scale, k)
        if self.is_causal:
            query, key = (Positions(len(scores.dims) - back)(scores) for back in (2, 1))
            scores = where(key <= query, scores, -math.inf)
        if bias.dims:
            scores = where(equal(bias, -math.inf), -math.inf, scores + bias)
            sees_none = equal(Maximum(len(scores.dims) - 1, len(scores.dims))(scores), -math.inf)
            weights = where(sees_none, 0.0, Softmax(gives_logarithm=False)(where(sees_none, 0.0, scores)))
        else:
            weights = Softmax(gives_logarithm=False)(scores)
        return MatMul()(weights * Kept(self.rate)(seeds, scores) / (1 - self.rate) if self.rate else weights, v)

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Sequence[Node | None]:
        """The bias's gradient needs the scores, but a bias that learns is as large as they are anyway."""
        of_bias = through_decomposition(self, inputs, y, dy)[BIAS] if inputs[BIAS].dims else None
        return [*AttentionGradient(self).of(inputs, y, dy, 3), of_bias]

    def layouts(self, shapes: Sequence[Shape]) -> list[Layout]:
        """Of the queries, the keys, the values and the result."""
        result = (*shapes[QUERIES][:-1], shapes[VALUES][-1])
        return [Layout.plain(shape[1:]) for shape in (*shapes[:BIAS], result)]

    def lower(self, at: Site) -> Any:
        y, normalizers = at.empty(), at.plan.tensor((*at.shape[1:-1], 2))
        at.outputs[SAVED] = normalizers, y
        self.call(at, attention.attend, [], normalizers, y)
        return y

    def call(self, at: Site, kernel: Kernel, more_room: Sequence[tuple[int, int]], *results: Any) -> None:
        """`more_room` has the panels and the depth of each further scratch array."""
        plan, layouts, strides = at.plan, self.layouts(at.shapes), strides_of(at.shapes[BIAS])
        positions = np.indices(layouts[QUERIES].dims[:-2])
        starts = np.tensordot(strides[1:-2], positions, 1).reshape(-1) if strides else np.zeros(0)
        heads = _heads(plan, layouts, self.scale)._replace(
            is_causal=self.is_causal, bias_starts=starts.astype(np.int64),
            bias_strides=(strides[0], strides[-2]) if strides else (0, 0), threshold=int(self.rate * 2**32),
            kept_scale=1 / (1 - self.rate),
        )  # fmt: skip
        room, count = _room(plan, heads, more_room), plan.capacity * heads.each_sample
        given = (plan.float_tile.address(), heads, *at.operands[: SEEDS + 1], room, *results)
        products = count * heads.queries * heads.keys * (heads.width + heads.value_width) * (5 if more_room else 2) // 2
        if plan.capacity < plan.threads and plan.can_divide(kernel):
            plan.across(kernel, count, HERE, True, *given, multiply_adds=products)
        else:
            plan.each(kernel, HERE, False, *given, multiply_adds=products)


@dataclass(frozen=True, kw_only=True)
class AttentionInPlace(Attention):
    """It reads the heads where they lie in its operands, and gives (batch, queries, heads, features).

    If it `is_joint`, the first three operands are one value, which their heads fill. Its bias gets no gradient. Only
    `compiler.heads` makes it.
    """

    of_operands: tuple[Layout, ...]
    is_joint: bool

    def axes(self, *dims: Dims) -> list[Axis]:
        (heads, queries, _), width = self.of_operands[QUERIES].dims, self.of_operands[VALUES].dims[-1]
        return [batch_axis(*dims), *map(Axis, (queries, heads, width))]

    def multiply_adds(self, node: Node) -> int:
        keys, width = self.of_operands[KEYS].dims[-2:]
        return known_size((*node.dims[:-1], keys, width + node.dims[-1]))

    def layouts(self, shapes: Sequence[Shape]) -> list[Layout]:
        (heads, queries, _), width = self.of_operands[QUERIES].dims, self.of_operands[VALUES].dims[-1]
        starts, dims = tuple(range(0, heads * width, width)), (heads, queries, width)
        return [*self.of_operands, Layout(starts, heads * width, math.prod(dims), dims)]

    def decompose(self, inputs: Sequence[Node]) -> Node:
        raise NotImplementedError("The operands are not heads, so only the fused gradient applies.")

    def backward(self, inputs: Sequence[Node], y: Node, dy: Node) -> Sequence[Node | None]:
        gradients = AttentionGradient(self, self.is_joint).of(inputs, y, dy, 1 if self.is_joint else 3)
        return [*gradients, *[None] * (SEEDS - len(gradients))]


@dataclass(frozen=True)
class AttentionGradient(FusedGradient):
    forward: Attention
    is_joint: bool = False

    def lower(self, at: Site) -> Any:
        plan, (dy, saved), panel = at.plan, at.operands[-2:], at.plan.float_tile.panel_width
        gradients = [at.empty()] * 3 if self.is_joint else [plan.tensor(shape[1:]) for shape in at.shapes[:BIAS]]
        widths = [layout.dims[-1] for layout in self.forward.layouts(at.shapes)[KEYS:BIAS]]
        room = [(1, widths[0]), *((-(-width // panel), panel) for width in widths)]
        self.forward.call(at, attention.attend_backward, room, *saved, dy, *gradients)
        at.outputs |= {str(operand): gradients[operand] for operand in (KEYS, VALUES)}
        return gradients[QUERIES]


@dataclass(frozen=True)
class PackedAttention(Primitive):
    """Self-attention for prediction without padding, where the batch is the tokens of whole sequences in a row.

    Its operands are each token's queries, keys and values side by side, and its position in its sequence. The caller
    must cut batches between sequences.
    """

    heads: int

    def axes(self, *dims: Dims) -> list[Axis]:
        return [batch_axis(*dims), Axis(dims[0][1] // 3)]

    def lower(self, at: Site) -> Any:
        plan, y, width = at.plan, at.empty(), at.shape[1] // self.heads
        heads = _heads(plan, [Layout.plain((self.heads, 1, width))] * 4, width**-0.5)
        bands = -(-plan.capacity // (2 * _USUAL_LENGTH))
        own = plan.scratch(3 * plan.capacity * width)
        given = (plan.float_tile.address(), heads, *at.operands, own, _room(plan, heads), y)
        work = 2 * plan.capacity * min(plan.capacity, _USUAL_LENGTH) * at.shape[1]
        plan.across(attention.attend_packed, self.heads * bands, HERE, bands, *given, work=work)
        return y


@dataclass(frozen=True)
class Kept(Primitive):
    """What `Attention` does not drop with these seeds, in the shape of its second operand, the scores."""

    rate: float
    reads, differentiable = 1, slice(0)

    def axes(self, *dims: Dims) -> list[Axis]:
        return broadcast(kept(dims[0]), kept(dims[1], 1))

    def lower(self, at: Site) -> Any:
        return at.result_of(attention.kept_weights, at.operands[0], *at.shape[-2:], int(self.rate * 2**32))


@dataclass(frozen=True)
class Remembered(Primitive):
    """In a stream: its first operand, the earlier steps, once the second has been put in at the third's position."""

    differentiable = slice(0)

    def axes(self, *dims: Dims) -> list[Axis]:
        return [Axis(dims[0][0], ((0, 0), (1, 0), (2, 0))), *kept(dims[0])[1:]]

    def mixed(self, *dims: Dims) -> set[Source]:
        return set()

    def lower(self, at: Site) -> Any:
        past, new, step = at.operands
        at.call(attention.remember, new, step, *at.shape[-2:], past)
        return past
