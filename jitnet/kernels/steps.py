"""Kernels for sequences that are padded to one length. `lengths` has a column with each sample's own."""

from numpy import ndarray

from jitnet.core.compile import helper, portable_kernel
from jitnet.core.entry import Here
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.portable import clear_from, own_samples, own_values, place_in_replay


@helper
def length_of(lengths: ndarray, sample: int, steps: int) -> int:
    """`lengths` has no columns if nothing is padded."""
    return lengths[sample, 0] if lengths.shape[1] else steps


@helper
def longest_of(lengths: ndarray, steps: int) -> int:
    longest = 0
    for sample in range(len(lengths)):
        longest = max(longest, length_of(lengths, sample, steps))
    return longest


@portable_kernel
def take_steps(here: Here, source: ndarray, spans: ndarray, batch: ndarray, lengths: ndarray) -> None:
    """Fill each sample with the rows of the source in its span (first, count) for this step, and then with zeros."""
    for sample in own_samples(len(batch)):
        span = spans[place_in_replay(here, sample, len(batch))]
        first, count = span[0] * source.shape[1], span[1] * source.shape[1]
        for i in own_values(count):
            batch.flat[sample * batch.shape[1] + i] = source.flat[first + i]
        clear_from(batch, sample, count)
        lengths[sample, 0] = span[1]


@portable_kernel
def mask_steps(x: ndarray, lengths: ndarray, width: int, y: ndarray) -> None:
    """y = x, with zeros for padding. A step has `width` values."""
    for sample in own_samples(len(x)):
        first = sample * x.shape[1]
        copy_cells(x, first, y, first, lengths[sample, 0] * width)
        clear_from(y, sample, lengths[sample, 0] * width)
