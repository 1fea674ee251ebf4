"""Winograd's convolution: a matrix product for each point of the transform, with a row for each patch.

`winograd_transforms.py` has the method. `convolve` and its gradient take a block of patches through all the steps while
it is in cache. Where a block is too little to repay reading the transformed filters, the steps are stages of their
own, and threads share out the points. `x_hat` is the transform of x.
"""

from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tiles.base import ACCUMULATE
from jitnet.kernels.tiles.float import pack_floats
from jitnet.kernels.vector import lanes, load, splat, store, store_first
from jitnet.kernels.winograd_transforms import OUTSIDE


class Transformed(NamedTuple):
    """A matrix for each point, cut into panels as the tile wants its right operand."""

    values: ndarray
    rows: ndarray  # their offsets
    columns: ndarray
    panel_stride: int
    point_stride: int
    how_many: int


class Patches(NamedTuple):
    """The routines that transform a sample's patches and do the inverse, and the offsets of their cells."""

    forward: int
    inverse: int
    cells: ndarray
    panel_stride: int
    skipped: ndarray  # marks samples that read as zero and are not written (see `outliers.py`); empty for filters
    nowhere: ndarray  # the cells of a patch of such a sample, which are all OUTSIDE


@helper
def _transform(
    routine: int,
    x: ndarray,
    patches: Patches,
    first: int,
    last: int,
    transformed: Transformed,
    row: int,
    bias: ndarray,
    flags: int,
) -> None:
    """Between patches `first` to `last`, counted through the samples of x, and their transforms from `row` on."""
    each, size = patches.cells.shape
    while first < last:
        sample, patch = first // each, first % each
        is_skipped = len(patches.skipped) > 0 and patches.skipped[sample, 0] != 0
        count = 1 if is_skipped else min(last - first, each - patch)
        places = (
            (x, sample * x.shape[1]),
            (patches.nowhere, 0) if is_skipped else (patches.cells, patch * size),
            (transformed.values, transformed.rows[row]),
            (bias, 0),
        )
        strides = patches.panel_stride, transformed.panel_stride, transformed.point_stride
        call_routine(routine, places, (count, len(transformed.columns), strides[0], strides[1], strides[2], flags))
        first, row = first + count, row + count


@helper
def _multiply(
    tile: int,
    a: Transformed,
    rows: ndarray,
    depth: ndarray,
    b: Transformed,
    c: Transformed,
    first: int,
    last: int,
    flags: int,
) -> None:
    """C = A B for points `first` to `last`. With its columns as `rows`, A is transposed."""
    step, panel_width = lanes(a.values), c.rows[1]
    width = (len(c.columns) + step - 1) // step * step
    for point in range(first, last):
        for panel in range((width + panel_width - 1) // panel_width):
            right = (b.values, point * b.point_stride + panel * b.panel_stride)
            result = (c.values, point * c.point_stride + panel * c.panel_stride)
            places = ((a.values, point * a.point_stride), (rows, 0), (depth, 0), right, right, result, (c.rows, 0))
            call_routine(tile, places, (len(rows), len(depth), min(panel_width, width - panel * panel_width), flags))


@kernel
def convolve(
    tile: int, block: int, x: ndarray, in_x: Patches, x_hat: Transformed, filters: Transformed, y_hat: Transformed,
    in_y: Patches, bias: ndarray, flags: int, y: ndarray,
) -> None:  # fmt: skip
    total = len(x) * len(in_x.cells)
    for first in range(0, total, block):
        last = min(first + block, total)
        _transform(in_x.forward, x, in_x, first, last, x_hat, 0, bias, 0)
        _multiply(
            tile,
            x_hat,
            x_hat.rows[: last - first],
            x_hat.columns,
            filters,
            y_hat,
            0,
            filters.how_many,
            0,
        )
        _transform(in_y.inverse, y, in_y, first, last, y_hat, 0, bias, flags)


@kernel
def convolve_backward(
    tile: int, block: int, x: ndarray, in_x: Patches, x_hat: Transformed, transposed: Transformed, dy_hat: Transformed,
    in_y: Patches, dy: ndarray, dw_hat: Transformed, in_w: Patches, dw: ndarray, dx: ndarray,
) -> None:  # fmt: skip
    """Adds to dw and dx, unless they are empty. x is transformed again, since its transform is larger than it."""
    total = len(x) * len(in_x.cells)
    for first in range(0, total, block):
        last = min(first + block, total)
        rows = x_hat.rows[: last - first]
        _transform(in_y.forward, dy, in_y, first, last, dy_hat, 0, dy, 0)
        if dw.size:
            _transform(in_x.forward, x, in_x, first, last, x_hat, 0, x, 0)
        for point in range(x_hat.how_many):
            if dw.size:
                flags = ACCUMULATE if first else 0
                _multiply(
                    tile,
                    x_hat,
                    x_hat.columns,
                    rows,
                    dy_hat,
                    dw_hat,
                    point,
                    point + 1,
                    flags,
                )
            if dx.size:
                _multiply(tile, dy_hat, rows, dy_hat.columns, transposed, x_hat, point, point + 1, 0)
        if dx.size:
            _transform(in_x.inverse, dx, in_x, first, last, x_hat, 0, dx, ACCUMULATE)
    if dw.size:
        _transform(in_w.inverse, dw, in_w, 0, len(in_w.cells), dw_hat, 0, dw, ACCUMULATE)


@kernel
def transform(
    here: Here,
    routine: int,
    x: ndarray,
    patches: Patches,
    grain: int,
    transformed: Transformed,
    bias: ndarray,
    flags: int,
) -> None:
    """Groups `start` to `stop` of `grain` patches, of the whole batch or of the filters."""
    first = here.start * grain
    last = min(here.stop * grain, len(x) * len(patches.cells))
    _transform(routine, x, patches, first, last, transformed, first, bias, flags)


@kernel
def multiply_points(
    here: Here, tile: int, patches: int, transposed: int, a: Transformed, b: Transformed, c: Transformed
) -> None:
    """Points `start` to `stop` of C = A B or Aᵀ B, where A has a row for each of the batch's patches."""
    rows = a.rows[: here.batch * patches]
    _multiply(
        tile, a, a.columns if transposed else rows, rows if transposed else a.columns, b, c, here.start, here.stop, 0
    )


@kernel
def transpose_points(here: Here, source: Transformed, target: Transformed, panels: ndarray) -> None:
    """Points `start` to `stop`. `panels` is the target's values, with a last axis as wide as a panel."""
    width, rows, columns = panels.shape[2], len(target.columns), len(source.columns)
    for point in range(here.start, here.stop):
        for column in range(0, columns, width):
            for row in range(0, rows, width):
                start = point * source.point_stride + source.columns[column] + source.rows[row]
                to = point * target.point_stride + target.columns[row] + target.rows[column]
                depth = min(width, columns - column)
                pack_floats(source.values, start, (1, width), depth, min(width, rows - row), panels, to)


@kernel
def stack_planes(x: ndarray, sources: ndarray, channels: int, stacked: ndarray) -> None:
    """See `products.planes`. `sources` (planes, taps) has the plane of x that each tap reads, or OUTSIDE."""
    planes, taps = sources.shape
    size = stacked.shape[1] // sources.size
    for index in range(len(x) * planes):
        for tap in range(taps):
            source = sources[index % planes, tap]
            start, to = index // planes * x.shape[1] + source * size, index * taps * size + tap * channels
            for cell in range(0, size, channels):
                if source != OUTSIDE:
                    copy_cells(x, start + cell, stacked, to + cell * taps, channels)
                else:
                    for c in range(0, channels, lanes(x)):
                        store_first(stacked, to + cell * taps + c, splat(x, 0), channels - c)


@kernel
def add_to_planes(stacked: ndarray, sources: ndarray, channels: int, x: ndarray) -> None:
    """The adjoint of `stack_planes`."""
    planes, taps = sources.shape
    size, whole = stacked.shape[1] // sources.size, channels - channels % lanes(x)
    for index in range(len(x) * planes):
        for tap in range(taps):
            source = sources[index % planes, tap]
            to, start = index // planes * x.shape[1] + source * size, index * taps * size + tap * channels
            for cell in range(0, size if source != OUTSIDE else 0, channels):
                for c in range(0, whole, lanes(x)):
                    store(x, to + cell + c, load(x, to + cell + c) + load(stacked, start + cell * taps + c))
                for c in range(whole, channels):
                    x.flat[to + cell + c] += stacked.flat[start + cell * taps + c]
