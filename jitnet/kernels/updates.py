"""An optimizer's step as one pass over the flat buffers.

A row of `segments` is (first line, last line, offset, size, is a weight). Lines are runs of `LINE` values, counted
through all the segments; they are the items that shards share out. A sparse table is a segment by itself, and comes
with its `used` rows (see `kernels.embedding`); for the others that array is empty.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.unsafe.ndarray import to_fixed_tuple
from numpy import float64, ndarray

from jitnet.core.compile import helper, kernel, kernel_family
from jitnet.core.entry import Here
from jitnet.formulas.math import clip, sign
from jitnet.kernels.driver import HALT, NOT_FINITE
from jitnet.kernels.sums import largest_magnitude, row_dot
from jitnet.kernels.vector import claim_line, element_pointer

LINE = 16
_BLOCK = 256
# Columns of the table of settings, which has a row for each step. The rule's coefficients follow them.
APPLY, CARRY, SHARE, SCALE, CLIP_NORM, CLIP_VALUE, L1, L2, SHRINK, DECAY_BIASES, COEFFICIENTS = range(11)


@intrinsic
def _load_each(_: Any, arrays: Any, index: Any) -> Any:
    kind = types.Tuple([array.dtype for array in arrays])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        members = zip(arrays, cgutils.unpack_tuple(builder, values[0], len(arrays)), strict=True)
        loaded = [builder.load(element_pointer(context, builder, *member, values[1])) for member in members]
        return context.make_tuple(builder, kind, loaded)

    return kind(arrays, types.int64), generate


@intrinsic
def _store_each(_: Any, arrays: Any, index: Any, results: Any) -> Any:
    """Store a tuple's members, or a lone number, one in each array."""
    is_tuple = isinstance(results, types.BaseTuple)
    kinds = list(results) if is_tuple else [results]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        numbers = cgutils.unpack_tuple(builder, values[2], len(kinds)) if is_tuple else [values[2]]
        for position, (array, kind, number) in enumerate(zip(arrays, kinds, numbers, strict=True)):
            pointer = element_pointer(context, builder, array, builder.extract_value(values[0], position), values[1])
            builder.store(context.cast(builder, number, kind, array.dtype), pointer)

    return (types.void(arrays, types.int64, results), generate) if len(kinds) == len(arrays) else None


@helper
def _own_part(here: Here, segment: ndarray) -> tuple[int, int]:
    first = max(here.start, segment[0]) - segment[0]
    last = min(here.stop, segment[1]) - segment[0]
    return segment[2] + first * LINE, segment[2] + min(last * LINE, segment[3])


@helper
def _own_runs(here: Here, segments: ndarray, used: ndarray) -> tuple[int, int]:
    """Those of the segments, or this shard's share of the used rows."""
    if len(used):
        return used[0, 0] * here.start // segments[0, 1], used[0, 0] * here.stop // segments[0, 1]
    return 0, len(segments)


@helper
def _run_at(here: Here, segments: ndarray, used: ndarray, index: int) -> tuple[int, int]:
    if len(used):
        width = segments[0, 3] // (used.shape[1] - 1)
        first = segments[0, 2] + used[0, 1 + index] * width
        return first, first + width
    return _own_part(here, segments[index])


@kernel_family
def update(rule: Callable[..., Any], coefficient_count: int) -> Callable[..., None]:
    def update(
        here: Here, segments: ndarray, used: ndarray, table: ndarray, squares: ndarray, gradients: ndarray,
        arrays: tuple,
    ) -> None:  # fmt: skip
        """`arrays` holds the values and then the rule's state. `squares` has each shard's part of the squared norm."""
        settings, real = table[here.step], gradients.dtype.type
        if not settings[APPLY]:
            return
        coefficients = to_fixed_tuple(settings[COEFFICIENTS:], coefficient_count)
        norm = 0.0
        for shard in range(len(squares)):
            norm += squares[shard, 0]
        scale = settings[SCALE] * real(min(1.0, settings[CLIP_NORM] / (settings[SCALE] * math.sqrt(norm) + 1e-6)))
        limit = settings[CLIP_VALUE]
        for index in range(*_own_runs(here, segments, used)):
            decays = segments[0 if len(used) else index, 4] or settings[DECAY_BIASES]
            l1, l2, shrink = (settings[L1], settings[L2], settings[SHRINK]) if decays else (real(0), real(0), real(0))
            is_plain = scale == 1 and limit == math.inf and l1 == 0 and l2 == 0
            first, last = _run_at(here, segments, used, index)
            for start in range(first, last, _BLOCK):
                stop = min(start + _BLOCK, last)
                for ahead in range(start + 2 * _BLOCK, min(start + 3 * _BLOCK, last), LINE):
                    claim_line(arrays[0], ahead)  # every core has read the weights
                if is_plain:
                    for i in range(start, stop):
                        old = _load_each(arrays, i)
                        value = old[0] - shrink * old[0]
                        _store_each(arrays, i, rule(value, gradients.flat[i], *(old[1:] + coefficients)))
                else:
                    for i in range(start, stop):
                        old = _load_each(arrays, i)
                        gradient = clip(scale * gradients.flat[i], -limit, limit) + l2 * old[0] + l1 * sign(old[0])
                        _store_each(arrays, i, rule(old[0] - shrink * old[0], gradient, *(old[1:] + coefficients)))

    return update


@kernel
def halt_unless_finite(
    here: Here, segments: ndarray, used: ndarray, gradients: ndarray, halted: ndarray, counters: ndarray
) -> None:
    """Halt the replay if a gradient is NaN or infinite, and put the number of its step into `halted`."""
    for index in range(*_own_runs(here, segments, used)):
        start, stop = _run_at(here, segments, used, index)
        if start < stop and not math.isfinite(largest_magnitude(gradients, start, stop - start)):
            halted[0], counters[HALT] = here.step, NOT_FINITE


@kernel
def accumulate(here: Here, segments: ndarray, table: ndarray, gradients: ndarray, sums: ndarray) -> None:
    carry, share = table[here.step, CARRY], table[here.step, SHARE]
    for index in range(len(segments)):
        start, stop = _own_part(here, segments[index])
        for i in range(start, stop):
            sums.flat[i] = share * gradients.flat[i] + (sums.flat[i] if carry else carry)


@kernel
def add_squares(here: Here, segments: ndarray, used: ndarray, gradients: ndarray, running: ndarray) -> None:
    for index in range(*_own_runs(here, segments, used)):
        start, stop = _run_at(here, segments, used, index)
        for block in range(start, stop, _BLOCK):
            part = row_dot(gradients, block, gradients, block, min(_BLOCK, stop - block))
            if math.isinf(part):  # exploding gradients, whose squares fit float64 only
                for i in range(block, min(block + _BLOCK, stop)):
                    running[0] += float64(gradients[i]) ** 2
            else:
                running[0] += part
