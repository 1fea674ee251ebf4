"""Loops for a *portable* kernel, whose one body serves both devices.

On the CPU they go through everything. On a GPU, `cuda/portable.py` gives each thread its own part, and a vector is one
value. A thread there may read only what it has written itself, so two loops that share cells must be alike.
"""

from numpy import ndarray

from jitnet.core.compile import helper
from jitnet.core.entry import Here
from jitnet.kernels.vector import load_first, store_first


@helper
def own_cells(count: int) -> range:
    """For a kernel that is one such loop."""
    return range(count)


@helper
def own_blocks(here: Here, block: int, count: int) -> range:
    """The same for a kernel whose cells are divided among the shards in blocks."""
    return range(here.start * block, min(here.stop * block, count))


@helper
def step_of(here: Here) -> int:
    return here.step


@helper
def first_sample(here: Here) -> int:
    """Where in the batch the kernel's own samples begin."""
    return here.start


@helper
def place_in_replay(here: Here, sample: int, samples: int) -> int:
    """Of one of the kernel's `samples`, among those of all the replay's steps."""
    return here.step * here.batch + here.start + sample


@helper
def own_samples(count: int) -> range:
    return range(count)


@helper
def own_units(count: int, step: int) -> range:
    """Within `own_samples`. `step` is 1 or a vector's lanes."""
    return range(0, count, step)


@helper
def own_values(count: int) -> range:
    """The same with a step of 1, which the compiler can vectorize."""
    return range(count)


@helper
def add_first(sums: ndarray, at: int, vector: object, count: int) -> None:
    """Add up to `count` lanes to sums that all the samples share."""
    store_first(sums, at, load_first(sums, at, count) + vector, count)


@helper
def clear_from(x: ndarray, sample: int, first: int) -> None:
    for i in range(sample * x.shape[1] + first, (sample + 1) * x.shape[1]):
        x.flat[i] = 0
