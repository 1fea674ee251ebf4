"""Kernels for sequences that are padded to one length."""

from numpy import ndarray

from jitnet.cuda.runtime import STEP, all_threads, first_item, helper, twin_of
from jitnet.kernels import steps as cpu


@helper
def length_of(lengths: ndarray, sample: int, steps: int) -> int:
    return lengths[sample, 0] if lengths.shape[1] else steps


@twin_of(cpu.take_steps)
def take_steps(here: ndarray, source: ndarray, spans: ndarray, batch: ndarray, lengths: ndarray) -> None:
    for i in range(first_item(), batch.size, all_threads()):
        sample, j = divmod(i, batch.shape[1])
        span = here[STEP] * len(batch) + sample
        batch.flat[i] = 0
        if j < spans[span, 1] * source.shape[1]:
            batch.flat[i] = source.flat[spans[span, 0] * source.shape[1] + j]
        if j == 0:
            lengths[sample, 0] = spans[span, 1]


@twin_of(cpu.mask_steps)
def mask_steps(x: ndarray, lengths: ndarray, width: int, y: ndarray) -> None:
    real = x.dtype.type
    for i in range(first_item(), x.size, all_threads()):
        length = lengths[i // x.shape[1], 0]
        y.flat[i] = x.flat[i] if i % x.shape[1] < length * width else real(0)
