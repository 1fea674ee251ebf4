"""What a kernel is, and what it knows of its place in the grid.

Kernels reach `cuda` only through these helpers, because its simulator looks for it in the launched function's module.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import config, cuda, float32, from_dtype, int64

from jitnet.kernels.driver import FINISHED, HALT

IS_SIMULATED = bool(config.ENABLE_CUDASIM)
# A block is SIDE × SIDE threads. The simulator runs each as a Python thread, so it gets few.
SIDE, MOST_BLOCKS = (2, 2) if IS_SIMULATED else (16, 1024)
THREADS = SIDE * SIDE
CELLS = 4  # along each side of one thread's part of a product
TILE = CELLS * SIDE
_PADDED_TILE = TILE + CELLS  # so that a column's cells lie in different banks of shared memory, and rows stay aligned
_ALIGNMENT = None if IS_SIMULATED else 16  # for vector loads
# Given to each launch, for `across_team`. A static array would be defined once for each helper that calls that.
SHARED_BYTES = 8 * THREADS
STEP = FINISHED  # the place in a plan's counters, which are a kernel's `here`, of the step under way

helper: Callable[[Any], Any] = cuda.jit(device=True)
# A thread's own arrays stay in registers only if no call takes their address.
inlined: Callable[[Any], Any] = helper if IS_SIMULATED else cuda.jit(device=True, forceinline=True)


@helper
def first_item() -> int:
    """Kernels go through `range(first_item(), count, all_threads())`, so any grid does all the work."""
    return cuda.grid(1)


@helper
def all_threads() -> int:
    return cuda.gridsize(1)


@helper
def thread() -> int:
    return int64(cuda.threadIdx.x)


@helper
def block() -> int:
    return int64(cuda.blockIdx.x)


@helper
def all_blocks() -> int:
    return int64(cuda.gridDim.x)


@helper
def barrier() -> None:
    cuda.syncthreads()


@helper
def add_at(array: Any, index: Any, value: Any) -> Any:
    """Returns what was there."""
    return cuda.atomic.add(array, index, value)


@helper
def add_flat(matrix: Any, offset: int, value: Any) -> None:
    cuda.atomic.add(matrix, (offset // matrix.shape[1], offset % matrix.shape[1]), value)


@helper
def across_team(value: Any, like: Any, size: int, takes_largest: bool) -> Any:
    """The sum or the maximum over each `size` neighbouring threads, a power of two. The whole block must call it."""
    shared, own = cuda.shared.array(0, like.dtype), thread()
    shared[own], gap = value, size // 2
    barrier()
    while gap:
        if own % size < gap:
            mine, other = shared[own], shared[own + gap]
            shared[own] = (other if other > mine or other != other else mine) if takes_largest else mine + other
        gap //= 2
        barrier()
    result = shared[own - own % size]
    barrier()
    return result


class Kernel:
    """A function that every thread of a grid runs, unless the replay has been halted.

    One whose first argument is `shared` is given the memory for `cuda.tiles`: the block's slices, and a thread's sums,
    starts and fetched values. `with_scores` adds attention's scores, figures for their rows, and a thread's weights.
    With `scratch_for_each_block`, scratch arrays get a first axis for the blocks.
    """

    def __init__(
        self, body: Callable[..., None], dtype: Any = np.float32, scratch_for_each_block: bool = False
    ) -> None:
        self.body, self._dtype, self.scratch_for_each_block = body, np.dtype(dtype), scratch_for_each_block
        self.first_parameter = next(iter(inspect.signature(body).parameters))

    @functools.cached_property
    def entry(self) -> Callable[..., None]:
        body, real = inlined(self.body), from_dtype(self._dtype)
        # In float64, a square of scores would not fit the 48 KB that every card gives a block.
        score_pitch = 1 + (TILE if real == float32 else TILE // 4)

        def plain(given: tuple) -> None:
            here, arguments = given
            if here[HALT] == 0:
                body(*arguments)

        def with_here(given: tuple) -> None:
            here, arguments = given
            if here[HALT] == 0:
                body(here, *arguments)

        def with_shared(given: tuple) -> None:
            here, arguments = given
            slices = cuda.shared.array((2, 2, SIDE, _PADDED_TILE), real, alignment=_ALIGNMENT)
            sums, fetched = cuda.local.array((CELLS, CELLS), real), cuda.local.array((2, CELLS), real)
            if here[HALT] == 0:
                body((slices, sums, cuda.local.array((2, CELLS), int64), fetched), *arguments)

        def with_scores(given: tuple) -> None:
            here, arguments = given
            slices = cuda.shared.array((2, 2, SIDE, _PADDED_TILE), real, alignment=_ALIGNMENT)
            scores = cuda.shared.array((TILE, score_pitch), real)
            columns = cuda.shared.array((3, TILE), real)
            sums, fetched = cuda.local.array((CELLS, CELLS), real), cuda.local.array((2, CELLS), real)
            starts, weights = cuda.local.array((2, CELLS), int64), cuda.local.array((CELLS, CELLS), real)
            if here[HALT] == 0:
                body((slices, sums, starts, fetched, scores, columns, weights), here, *arguments)

        return {"here": with_here, "shared": with_shared, "with_scores": with_scores}.get(self.first_parameter, plain)

    @functools.cached_property
    def dispatcher(self) -> Any:
        return cuda.jit(self.entry)


TWINS: dict[Any, tuple[Callable[..., Any], bool]] = {}


def twin_of(cpu_kernel: Any, *, scratch_for_each_block: bool = False) -> Callable[[Any], Any]:
    """Declare a function as the GPU's body for a CPU kernel, whose arguments it takes.

    For a family, the function is given the dtype and the family's arguments, and returns the body.
    """

    def declare(twin: Any) -> Any:
        TWINS[cpu_kernel] = twin, scratch_for_each_block
        return twin

    return declare


@Kernel
def count_step(here: Any, _: int) -> None:
    if first_item() == 0:
        here[STEP] += 1


@Kernel
def append_digit(here: Any, digit: int) -> None:
    """Its result shows in which order the launches ran, and with which arguments."""
    if first_item() == 0:
        here[STEP] = 10 * here[STEP] + digit
