"""Kernels that prepare inputs: codes to indicator columns, and random changes to images."""

from numpy import ndarray

from jitnet.core.compile import kernel
from jitnet.core.entry import Here
from jitnet.formulas.random import draw, stream_key
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.portable import clear_from


@kernel
def expand_codes(x: ndarray, plain: int, starts: ndarray, y: ndarray) -> None:
    """A row of x is `plain` values and then codes. Those of code i get the columns from `starts[i]` to the next."""
    width, columns = plain + len(starts) - 1, starts[-1]
    for i in range(y.size):
        y.flat[i] = 0
    for row in range(x.size // width):
        copy_cells(x, row * width, y, row * columns, plain)
        for i in range(len(starts) - 1):
            code = x.flat[row * width + plain + i]
            if 0 <= code < starts[i + 1] - starts[i]:
                y.flat[row * columns + starts[i] + int(code)] = 1


@kernel
def augment(
    here: Here, state: ndarray, stream: int, shape: tuple, options: tuple, adjoint: int, x: ndarray, y: ndarray
) -> None:
    """Mirror, shift and cut a square out of each image. Cells that come from nowhere are zero."""
    (height, width, channels), (flip, shift, cutout) = shape, options
    for sample in range(len(x)):
        key = stream_key(state[0] + here.step, stream, here.start + sample)
        first = sample * x.shape[1]
        is_mirrored = flip * draw(key, 0, 2)
        down = draw(key, 1, 2 * shift + 1) - shift
        right = draw(key, 2, 2 * shift + 1) - shift
        top = draw(key, 3, height) - cutout // 2
        left = draw(key, 4, width) - cutout // 2
        clear_from(y, sample, 0)
        for row in range(max(0, down), min(height, height + down)):
            for column in range(max(0, right), min(width, width + right)):
                if not (top <= row < top + cutout and left <= column < left + cutout):
                    origin = width - 1 - (column - right) if is_mirrored else column - right
                    old = first + ((row - down) * width + origin) * channels
                    new = first + (row * width + column) * channels
                    source, target = (new, old) if adjoint else (old, new)
                    copy_cells(x, source, y, target, channels)
