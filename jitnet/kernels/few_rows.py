"""Products of a few rows with a matrix that is read where it lies: packing it would cost more than the product."""

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.vector import lanes, load, load_first, splat, store, store_first, total

COLUMNS = 16  # in one item of `multiply`


@helper
def _add_four_rows(x: ndarray, at: int, weight: ndarray, k: int, y: ndarray, out: int, first: int, last: int) -> None:
    """Four at once, so that y is read and written a quarter as often."""
    a = splat(x, x.flat[at])
    b = splat(x, x.flat[at + 1])
    c = splat(x, x.flat[at + 2])
    d = splat(x, x.flat[at + 3])
    width, whole = weight.shape[1], last - (last - first) % lanes(x)
    for j in range(first, whole, lanes(x)):
        i = k * width + j
        upper = load(y, out + j) + a * load(weight, i) + b * load(weight, i + width)
        store(y, out + j, upper + (c * load(weight, i + 2 * width) + d * load(weight, i + 3 * width)))
    for j in range(whole, last):
        i = k * width + j
        upper_one = x.flat[at] * weight.flat[i] + x.flat[at + 1] * weight.flat[i + width]
        y.flat[out + j] += (
            upper_one + x.flat[at + 2] * weight.flat[i + 2 * width] + x.flat[at + 3] * weight.flat[i + 3 * width]
        )


@kernel
def multiply(here: Here, x: ndarray, weight: ndarray, bias: ndarray, floor: float, y: ndarray) -> None:
    """Blocks `start` to `stop` of the columns of y = max(x W + bias, floor). `bias` may be empty."""
    depth, width = weight.shape
    rows = x.size // depth
    first = here.start * COLUMNS
    last = min(here.stop * COLUMNS, width)
    for row in range(rows):
        for j in range(first, last, lanes(x)):
            store_first(y, row * width + j, load_first(bias, j, len(bias) - j), last - j)
    for k in range(0, depth - 3, 4):
        for row in range(rows):
            _add_four_rows(x, row * depth + k, weight, k, y, row * width, first, last)
    for row in range(rows):
        for k in range(depth - depth % 4, depth):
            for j in range(first, last):
                y.flat[row * width + j] += x.flat[row * depth + k] * weight.flat[k * width + j]
        for j in range(row * width + first, row * width + last):
            y.flat[j] = floor if y.flat[j] < floor else y.flat[j]


@kernel
def multiply_transposed(here: Here, y: ndarray, weight: ndarray, bias: ndarray, floor: float, x: ndarray) -> None:
    """Columns `start` to `stop` of x = max(y Wᵀ + bias, floor). `bias` may be empty."""
    depth, width = weight.shape
    step = lanes(x)
    whole = width - width % (2 * step)
    for k in range(here.start, here.stop):
        for row in range(y.size // width):
            even = odd = splat(x, 0)
            for j in range(0, whole, 2 * step):
                even += load(y, row * width + j) * load(weight, k * width + j)
                odd += load(y, row * width + j + step) * load(weight, k * width + j + step)
            for j in range(whole, width, step):
                even += load_first(y, row * width + j, width - j) * load_first(weight, k * width + j, width - j)
            value = total(even + odd) + bias[k] if len(bias) else total(even + odd)
            x.flat[row * depth + k] = floor if value < floor else value
