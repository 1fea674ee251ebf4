"""The sizes for which an exported graph may not hold.

Where Python decides by a size, export follows the example and notes the condition as a guard. It also takes for granted
that no size is one. Many guards change nothing in the result, so the network is compared with the module at such sizes.
"""

from collections.abc import Sequence
from typing import Any

import sympy

from jitnet.interop.pytorch.reading import Reading
from jitnet.interop.pytorch.sizes import expression

_USUAL_SIZES = (*range(2, 10), *(2**power + 1 for power in range(4, 13)))
_LARGEST_SIZE = 1 << 20  # larger numbers in guards are the limits of PyTorch's own kernels


def excluded_sizes(
    readings: Sequence[Reading], free_axes: Sequence[Sequence[int]], batch: int, steps: int
) -> tuple[list[int], list[int]]:
    """Batch sizes and lengths that break a guard. The readings were made with this `batch` and these `steps`."""
    found: tuple[set[int], set[int]] = {1}, {1} if any(len(axes) > 1 for axes in free_axes) else set()
    for reading in readings:
        kinds = {  # for each symbol, 0 if it is the batch and 1 if it is a length
            symbol: kind
            for node, axes in zip(reading.inputs, free_axes, strict=True)
            for kind, axis in enumerate(axes)
            for symbol in expression(node.meta["val"].shape[axis]).free_symbols
        }
        environment = reading.inputs[0].meta["val"].fake_mode.shape_env
        for guard in {environment.replace(each.expr) for each in environment.guards}:
            if guard.free_symbols <= kinds.keys():
                for kind in {kinds[symbol] for symbol in guard.free_symbols}:
                    found[kind].update(_breaking(guard, kinds, kind, (batch, steps)))
    return sorted(found[0]), sorted(found[1])


def _breaking(guard: Any, kinds: dict[Any, int], varied: int, sizes: tuple[int, int]) -> list[int]:
    """The nearest size at which the guard is false, and one well beyond it, where a crop shows more clearly."""
    numbers = [abs(int(each)) for each in guard.atoms(sympy.Integer)]
    near_numbers = (size for number in numbers for size in (number - 1, number, number + 1, 2 * number + 1))
    candidates = {size for size in (*_USUAL_SIZES, *near_numbers) if 1 < size <= _LARGEST_SIZE}

    def holds(size: int) -> bool:
        values = {symbol: sympy.Integer(size if kind == varied else sizes[kind]) for symbol, kind in kinds.items()}
        try:
            return bool(guard.xreplace(values))
        except (ZeroDivisionError, AssertionError):  # an earlier guard has excluded this size
            return True

    broken = sorted((size for size in candidates if not holds(size)), key=lambda size: abs(size - sizes[varied]))
    return [*broken[:1], *[size for size in broken if size >= 1.5 * broken[0]][:1]]
