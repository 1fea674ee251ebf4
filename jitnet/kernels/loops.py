"""The kernel that repeats a loop's calls, and those that keep its books.

Each sample has a *clock*, which is the position of its present step in the sequences. A sample that has finished stays
in the calls with a clock beyond its length, and `active` tells the others to ignore it.
"""

from numpy import ndarray

from jitnet.core.compile import kernel, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.machine import call_entry
from jitnet.kernels.portable import clear_from, own_cells, own_samples, own_values
from jitnet.kernels.steps import length_of


@kernel
def repeat(here: Here, calls: ndarray, head: int, steps: int, active: ndarray) -> None:
    """`calls` has the entry and the record of each (see `engine.schedule.LoopCall`)."""
    for _ in range(steps):
        for call in range(len(calls)):
            if call_entry(
                calls[call, 0], calls[call, 1], here.start, here.stop, here.shard, here.thread, here.batch, here.step
            ):
                raise RuntimeError
            if call + 1 == head:
                has_ended = True
                for sample in range(len(active)):
                    has_ended &= active[sample, 0] == 0
                if has_ended:
                    return


@portable_kernel
def begin_step(lengths: ndarray, steps: int, reverse: int, turns: ndarray, clocks: ndarray, active: ndarray) -> None:
    """`turns` counts the steps so far."""
    for sample in own_cells(len(turns)):
        turn, length = turns[sample, 0], length_of(lengths, sample, steps)
        turns[sample, 0], active[sample, 0] = turn + 1, turn < length
        clocks[sample, 0] = length - 1 - turn if reverse and turn < length else turn


@portable_kernel
def begin_step_if(
    condition: ndarray, lengths: ndarray, steps: int, counts: ndarray, turns: ndarray, clocks: ndarray, active: ndarray
) -> None:
    """`counts` has the steps that each sample has taken. One that has stopped never starts again."""
    for sample in own_cells(len(turns)):
        turn = turns[sample, 0]
        goes_on = (condition[sample, 0] != 0) & (counts[sample, 0] == turn) & (turn < length_of(lengths, sample, steps))
        turns[sample, 0], clocks[sample, 0], active[sample, 0] = turn + 1, turn, goes_on
        counts[sample, 0] += goes_on


@portable_kernel
def read_step(sequence: ndarray, clocks: ndarray, y: ndarray) -> None:
    for sample in own_samples(len(y)):
        for i in own_values(y.shape[1]):
            y[sample, i] = sequence[sample, clocks[sample, 0] * y.shape[1] + i]


@portable_kernel
def write_step(x: ndarray, clocks: ndarray, sequence: ndarray) -> None:
    for sample in own_samples(len(x)):
        for i in own_values(x.shape[1]):
            sequence[sample, clocks[sample, 0] * x.shape[1] + i] = x[sample, i]


@portable_kernel
def clear_padding(lengths: ndarray, width: int, sequence: ndarray) -> None:
    """A step has `width` values."""
    for sample in own_samples(len(sequence)):
        clear_from(sequence, sample, lengths[sample, 0] * width)
