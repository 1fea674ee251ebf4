"""Kernels that prepare inputs."""

import numpy as np
from numpy import ndarray

from jitnet.cuda.formulas import on_gpu
from jitnet.cuda.runtime import STEP, all_threads, first_item, twin_of
from jitnet.formulas import random
from jitnet.kernels import preparing as cpu

_draw, stream_key = (on_gpu(each, np.dtype(np.int64)) for each in (random.draw, random.stream_key))


@twin_of(cpu.expand_codes)
def expand_codes(x: ndarray, plain: int, starts: ndarray, y: ndarray) -> None:
    width = plain + len(starts) - 1
    for i in range(first_item(), x.size, all_threads()):
        row, j = divmod(i, width)
        first = row * starts[len(starts) - 1]
        if j < plain:
            y.flat[first + j] = x.flat[i]
            continue
        for value in range(starts[j - plain + 1] - starts[j - plain]):
            y.flat[first + starts[j - plain] + value] = x.dtype.type(value) <= x.flat[i] < x.dtype.type(value + 1)


@twin_of(cpu.augment)
def augment(
    here: ndarray, state: ndarray, stream: int, shape: tuple, options: tuple, adjoint: int, x: ndarray, y: ndarray
) -> None:
    (height, width, channels), (flip, shift, cutout) = shape, options
    for i in range(first_item(), y.size, all_threads()):
        sample = i // y.shape[1]
        row, column = divmod(i % y.shape[1] // channels, width)
        key = stream_key(state[0] + here[STEP], stream, sample)
        is_mirrored = flip * _draw(key, 0, 2)
        down = _draw(key, 1, 2 * shift + 1) - shift
        right = _draw(key, 2, 2 * shift + 1) - shift
        top = _draw(key, 3, height) - cutout // 2
        left = _draw(key, 4, width) - cutout // 2
        if adjoint:
            from_row = row + down
            from_column = (width - 1 - column if is_mirrored else column) + right
            row, column = from_row, from_column
        else:
            from_row = row - down
            from_column = width - 1 - (column - right) if is_mirrored else column - right
        y.flat[i] = 0
        if (
            0 <= from_row < height
            and 0 <= from_column < width
            and not (top <= row < top + cutout and left <= column < left + cutout)
        ):
            y.flat[i] = x[sample, (from_row * width + from_column) * channels + i % channels]
