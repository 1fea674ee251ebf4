"""What stands in on a GPU for the loops and vectors of a portable kernel (see `kernels.portable`).

A block takes a sample, and its threads the units.
"""

from typing import Any

from numpy import ndarray

from jitnet.cuda.runtime import STEP, THREADS, add_at, all_blocks, all_threads, block, first_item, helper, thread
from jitnet.kernels import copies, portable, vector


@helper
def own_units(count: int, step: int) -> range:
    return range(thread(), count, THREADS)


@helper
def clear_from(x: ndarray, sample: int, first: int) -> None:
    for i in range(first + thread(), x.shape[1], THREADS):
        x[sample, i] = 0


@helper
def _copy_cells(source: ndarray, start: int, target: ndarray, to: int, length: int) -> None:
    for i in range(thread(), length, THREADS):
        target.flat[to + i] = source.flat[start + i]


@helper
def _store_first(array: ndarray, offset: int, value: float, count: int) -> None:
    array.flat[offset] = value


STAND_INS: dict[Any, Any] = {
    portable.own_cells: helper(lambda count: range(first_item(), count, all_threads())),
    portable.own_blocks: helper(lambda here, block, count: range(first_item(), count, all_threads())),
    portable.step_of: helper(lambda here: here[STEP]),
    portable.first_sample: helper(lambda here: 0),
    portable.place_in_replay: helper(lambda here, sample, samples: here[STEP] * samples + sample),
    portable.own_samples: helper(lambda count: range(block(), count, all_blocks())),
    portable.own_units: own_units,
    portable.own_values: helper(lambda count: range(thread(), count, THREADS)),
    copies.copy_cells: _copy_cells,
    portable.clear_from: clear_from,
    portable.add_first: helper(lambda sums, at, value, count: add_at(sums, at, value)),
    vector.lanes: helper(lambda array: 1),
    vector.splat: helper(lambda array, value: array.dtype.type(value)),
    vector.load_first: helper(lambda array, offset, count: array.flat[offset]),
    vector.store_first: _store_first,
}
