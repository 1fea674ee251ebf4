"""The sizes of all of a value's axes, the batch's too.

Two sizes are not known while a graph is built: the batch, and the length of a sequence of any length. Huge numbers
stand in for them, so that the rules for shapes are plain arithmetic.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from jitnet.core.errors import ArgumentTypeError, ShapeError

Dims = tuple[int, ...]
BATCH, OPEN = 720720 << 100, 720720 << 30  # with many factors, so that a size of -1 can be worked out


def is_known(size: int) -> bool:
    return size < 1 << 40


def follows_batch(size: int) -> bool:
    """Such as the batch less one, or twice the batch."""
    return size > 1 << 95


def is_per_sample(dims: Dims) -> bool:
    return dims[:1] == (BATCH,) and not any(map(follows_batch, dims[1:]))


def known_size(dims: Dims) -> int:
    return math.prod(filter(is_known, dims))


def shown(size: int) -> Any:
    return size if is_known(size) else "batch" if follows_batch(size) else None


def describe(dims: Dims) -> str:
    return str(tuple(map(shown, dims))).replace("'", "")


def axis_of(axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise ArgumentTypeError(f"an axis must be a whole number, got {axis!r}.")
    if not -rank <= int(axis) < rank:
        raise ShapeError(f"there is no axis {axis}.")
    return int(axis) % rank


def axes_of(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """In the order given. None means all."""
    given = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    axes = [axis_of(each, rank) for each in given]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"an axis comes twice in {axis}.")
    return axes


def strides_of(dims: Dims) -> list[int]:
    """Of a plain array, in cells. Zero along an axis of one, which broadcasts."""
    return [math.prod(dims[axis + 1 :]) * (size > 1) for axis, size in enumerate(dims)]
