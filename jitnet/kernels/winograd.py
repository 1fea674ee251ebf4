"""Convolution on Winograd's terms (see `kernels.terms`): one matrix product for each term, with a row for each patch.

`convolve` and its gradient take a block of patches through all the steps while it is in cache. Where a thread has too
few patches to repay reading the filters' terms, the steps are stages of their own, and threads share out the terms.
"""

from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.core.entry import Here
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tile import ACCUMULATE
from jitnet.kernels.vector import lanes


class Terms(NamedTuple):
    """A matrix for each term, cut into panels as the tile wants its right operand."""

    values: ndarray
    rows: ndarray  # their offsets
    columns: ndarray
    panel_stride: int
    term_stride: int
    how_many: int


class Patches(NamedTuple):
    """The routines that change a sample's patches to terms and back, and the offsets of their cells."""

    to_terms: int
    from_terms: int
    cells: ndarray
    panel_stride: int


@helper
def _change(
    routine: int, x: ndarray, patches: Patches, first: int, last: int, terms: Terms, row: int, bias: ndarray, flags: int
) -> None:
    """Between patches `first` to `last`, counted through the samples of x, and the terms from `row` on."""
    each, size = patches.cells.shape
    while first < last:
        sample, patch = first // each, first % each
        count = min(last - first, each - patch)
        places = ((x, sample * x.shape[1]), (patches.cells, patch * size), (terms.values, terms.rows[row]), (bias, 0))
        strides = patches.panel_stride, terms.panel_stride, terms.term_stride
        call_routine(routine, places, (count, len(terms.columns), strides[0], strides[1], strides[2], flags))
        first, row = first + count, row + count


@helper
def _multiply(
    tile: int, a: Terms, rows: ndarray, depth: ndarray, b: Terms, c: Terms, first: int, last: int, flags: int
) -> None:
    """C = A B for terms `first` to `last`. With its columns as `rows`, A is transposed."""
    step, panel_width = lanes(a.values), c.rows[1]
    width = (len(c.columns) + step - 1) // step * step
    for term in range(first, last):
        for panel in range((width + panel_width - 1) // panel_width):
            right = (b.values, term * b.term_stride + panel * b.panel_stride)
            result = (c.values, term * c.term_stride + panel * c.panel_stride)
            places = ((a.values, term * a.term_stride), (rows, 0), (depth, 0), right, right, result, (c.rows, 0))
            call_routine(tile, places, (len(rows), len(depth), min(panel_width, width - panel * panel_width), flags))


@kernel
def convolve(
    tile: int, block: int, x: ndarray, in_x: Patches, x_terms: Terms, filters: Terms, y_terms: Terms, in_y: Patches,
    bias: ndarray, flags: int, y: ndarray,
) -> None:  # fmt: skip
    total = len(x) * len(in_x.cells)
    for first in range(0, total, block):
        last = min(first + block, total)
        _change(in_x.to_terms, x, in_x, first, last, x_terms, 0, bias, 0)
        _multiply(
            tile, x_terms, x_terms.rows[: last - first], x_terms.columns, filters, y_terms, 0, filters.how_many, 0
        )
        _change(in_y.from_terms, y, in_y, first, last, y_terms, 0, bias, flags)


@kernel
def convolve_backward(
    tile: int, block: int, x: ndarray, in_x: Patches, x_terms: Terms, transposed: Terms, dy_terms: Terms, in_y: Patches,
    dy: ndarray, dw_terms: Terms, in_w: Patches, dw: ndarray, dx: ndarray,
) -> None:  # fmt: skip
    """Adds to dw and dx, unless they are empty. The terms of x are made again, since they are larger than it."""
    total = len(x) * len(in_x.cells)
    for first in range(0, total, block):
        last = min(first + block, total)
        rows = x_terms.rows[: last - first]
        _change(in_y.to_terms, dy, in_y, first, last, dy_terms, 0, dy, 0)
        if dw.size:
            _change(in_x.to_terms, x, in_x, first, last, x_terms, 0, x, 0)
        for term in range(x_terms.how_many):
            if dw.size:
                flags = ACCUMULATE if first else 0
                _multiply(tile, x_terms, x_terms.columns, rows, dy_terms, dw_terms, term, term + 1, flags)
            if dx.size:
                _multiply(tile, dy_terms, rows, dy_terms.columns, transposed, x_terms, term, term + 1, 0)
        if dx.size:
            _change(in_x.from_terms, dx, in_x, first, last, x_terms, 0, dx, ACCUMULATE)
    if dw.size:
        _change(in_w.from_terms, dw, in_w, 0, len(in_w.cells), dw_terms, 0, dw, ACCUMULATE)


@kernel
def change(
    here: Here, routine: int, x: ndarray, patches: Patches, grain: int, terms: Terms, bias: ndarray, flags: int
) -> None:
    """Groups `start` to `stop` of `grain` patches, of the whole batch or of the filters."""
    first = here.start * grain
    last = min(here.stop * grain, len(x) * len(patches.cells))
    _change(routine, x, patches, first, last, terms, first, bias, flags)


@kernel
def multiply_terms(here: Here, tile: int, patches: int, transposed: int, a: Terms, b: Terms, c: Terms) -> None:
    """Terms `start` to `stop` of C = A B or Aᵀ B, where A has a row for each of the batch's patches."""
    rows = a.rows[: here.batch * patches]
    _multiply(
        tile, a, a.columns if transposed else rows, rows if transposed else a.columns, b, c, here.start, here.stop, 0
    )
