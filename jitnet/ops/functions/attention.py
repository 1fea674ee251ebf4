"""Attention and rotary positions."""

import math
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ShapeError
from jitnet.ir.nodes import Node
from jitnet.ir.operators import Operators
from jitnet.ir.primitive import broadcast, kept
from jitnet.ir.sizes import BATCH, describe, follows_batch, is_known, shown
from jitnet.ops.calls import Operand, as_node, operation, shorthand
from jitnet.ops.functions.arrangement import concatenate, positions, swapaxes
from jitnet.ops.functions.elementwise import cos, if_training, sin, where
from jitnet.ops.functions.indexing import checked_indices
from jitnet.primitives.arrangement import Broadcast, with_ones
from jitnet.primitives.attention import Attention
from jitnet.primitives.sources import Leading, Uniform, number_in


@shorthand()
def attention(
    q: Any, k: Any, v: Any, causal: bool = False, mask: Any = None, *, bias: Any = None, scale: float | None = None,
    dropout: float = 0.0,
) -> Node:  # fmt: skip
    """softmax(scale × q kᵀ + bias) v, for operands of (batch, ..., steps, features). The leading axes broadcast.

    Args:
        causal: Query i sees only the keys up to i.
        mask: True, or 1, where a query may see a key. A query that sees none gives zeros. As in PyTorch, an array of
            other numbers is a bias.
        scale: By default 1 / √features.
        dropout: The share of the weights that training drops.
    """
    if mask is not None and not isinstance(mask, Operators) and not np.isin(mask, (0, 1)).all():
        mask, bias = None, mask if bias is None else as_node(bias) + mask
    elif isinstance(mask, np.ndarray) and mask.dtype.kind == "f" and not mask.any():
        raise ArgumentError("A mask of only 0.0 would hide every key. Give booleans, or pass it as bias.")
    if mask is not None:
        bias = where(
            _truth(mask) if isinstance(mask, Operators) else as_node(mask), 0.0 if bias is None else bias, -math.inf
        )
    return _attend(q, k, v, 0.0 if bias is None else bias, causal, scale, dropout)


@operation()
def _truth(x: Operand) -> Node:
    return checked_indices(x, 2, "The mask of ops.attention must hold only 0 and 1, got {found}. To add it, use bias.")


@operation()
def _attend(
    q: Operand, k: Operand, v: Operand, bias: Operand, causal: bool = False, scale: float | None = None,
    dropout: float = 0.0,
) -> Node:  # fmt: skip
    if min(len(x.dims) for x in (q, k, v)) < 2 or not is_known(q.dims[-1] * v.dims[-1]):
        raise ShapeError("queries, keys and values each need (..., steps, features).")
    if q.dims[-1] != k.dims[-1]:
        raise ShapeError(f"queries have {q.dims[-1]} features and keys {shown(k.dims[-1])}.")
    if k.dims[-2] != v.dims[-2]:
        raise ShapeError(f"there are {shown(k.dims[-2])} keys and {shown(v.dims[-2])} values.")
    scores = q.dims[-2], k.dims[-2]
    if any(own not in (1, size) for own, size in zip(bias.dims[::-1], scores[::-1], strict=False)):
        raise ShapeError(f"the mask or the bias does not broadcast to (queries, keys), {describe(scores)}.")
    scale = q.dims[-1] ** -0.5 if scale is None else checks.number("scale", scale)
    plain = Attention(scale, checks.flag("causal", causal))
    dropping = Attention(scale, causal, checks.number("dropout", dropout, minimum=0, below=1))
    leading = tuple(axis.size for axis in broadcast(*(kept(x.dims[:-2]) for x in (q, k, v, bias))))
    heads, rank = Leading()(q, k, v, bias), len(leading) + 2
    q, k, v = (x if x.dims[:-2] == leading else Broadcast()(x, heads) for x in (q, k, v))
    if number_in(bias) != 0:
        bias = with_ones(bias, *range(rank - len(bias.dims)))
        bias = bias if bias.dims[-1] == scores[1] else Broadcast()(bias, swapaxes(positions(k, -2), -1, -2))
    is_fused = leading[:1] == (BATCH,) and not any(map(follows_batch, (*leading[1:], *scores)))

    def result(primitive: Attention, seeds: Node) -> Node:
        return primitive(q, k, v, bias, seeds) if is_fused else primitive.decompose((q, k, v, bias, seeds))

    without_dropout = result(plain, as_node(0.0))
    return if_training(result(dropping, Uniform()(heads)), without_dropout) if dropout else without_dropout


@operation()
def rotary(x: Operand, base: float = 10000.0) -> Node:
    """For (..., steps, features): at step t, feature i and the one half the width on turn by t / base ** (i / half)."""
    if len(x.dims) < 2 or not is_known(x.dims[-1]) or x.dims[-1] % 2:
        raise ShapeError("it needs (..., steps, features), with an even number of features.")
    half = x.dims[-1] // 2
    angles = positions(x, -2) * checks.positive("base", base) ** -(np.arange(half) / half)
    first, second, cosine, sine = x[..., :half], x[..., half:], cos(angles), sin(angles)
    return concatenate([first * cosine - second * sine, second * cosine + first * sine], -1)
