"""The loops over time. A thread takes its own samples through all the steps, so there is no barrier between steps."""

import functools
from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import Kernel, helper, kernel_of
from jitnet.kernels.cells import Cell
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.product import WIDTH, Y_OFFSET
from jitnet.kernels.routine import call_routine
from jitnet.kernels.tile import ACCUMULATE, ADD_BIAS


class StepProduct(NamedTuple):
    """Packed weights, and the tile's tables for one row of each sample."""

    packed: ndarray
    panels: ndarray
    bias: ndarray
    x_rows: ndarray
    x_depth: ndarray
    y_rows: ndarray


@helper
def _multiply(tile: int, x: ndarray, start: int, product: StepProduct, y: ndarray, flags: int) -> None:
    packed, panels, bias, x_rows, x_depth, y_rows = product
    for panel in range(len(panels)):
        weights, column = (packed, panel * packed.shape[1] * packed.shape[2]), panels[panel, Y_OFFSET]
        places = ((x, start), (x_rows, 0), (x_depth, 0), weights, (bias, column), (y, column), (y_rows, 0))
        call_routine(tile, places, (len(x), len(x_depth), panels[panel, WIDTH], flags))


@functools.cache
def time_loops(cell: Cell) -> tuple[Kernel, Kernel]:
    """The forward and the backward kernel. `y` and `dy` have no columns if only the last output is wanted."""
    step_forward, step_backward, gates, kept_per_unit = cell.forward, cell.backward, cell.gates, cell.kept

    @kernel_of(step_forward)
    def recur(
        tile: int, x: ndarray, from_input: StepProduct, from_state: StepProduct, reverse: int, given: ndarray,
        fed_back: ndarray, h: ndarray, c: ndarray, before: ndarray, kept: ndarray, y: ndarray,
    ) -> None:  # fmt: skip
        """`h` and `c` go in as the first state and come out as the last. `before` gets h before each step."""
        units, features = h.shape[1], len(from_input.x_depth)
        steps = x.shape[1] // features
        for turn in range(steps):
            step = steps - 1 - turn if reverse else turn
            _multiply(tile, x, step * features, from_input, given, ADD_BIAS)
            _multiply(tile, h, 0, from_state, fed_back, ADD_BIAS)
            for sample in range(len(x)):
                place = (sample * steps + step) * units
                copy_cells(h, sample * units, before, place, units)
                own = kept[sample, step * kept_per_unit * units :]
                step_forward(given[sample], fed_back[sample], h[sample], c[sample], own)
                if y.shape[1]:
                    copy_cells(h, sample * units, y, place, units)

    @kernel_of(step_backward)
    def recur_backward(
        tile: int, dy: ndarray, to_state: StepProduct, reverse: int, before: ndarray, kept: ndarray, dh: ndarray,
        dc: ndarray, d_given: ndarray, d_fed_back: ndarray,
    ) -> None:  # fmt: skip
        """`dh` and `dc` go in as the last state's gradients and come out as the first's."""
        units = dh.shape[1]
        steps = before.shape[1] // units
        for turn in range(steps):
            step = turn if reverse else steps - 1 - turn
            for sample in range(len(dh)):
                if dy.shape[1]:
                    for i in range(units):
                        dh.flat[sample * units + i] += dy.flat[(sample * steps + step) * units + i]
                step_backward(
                    kept[sample, step * kept_per_unit * units :],
                    before[sample, step * units :],
                    dh[sample],
                    dc[sample],
                    d_given[sample, step * gates * units :],
                    d_fed_back[sample, step * gates * units :],
                )
            _multiply(tile, d_fed_back, step * gates * units, to_state, dh, ACCUMULATE)

    return recur, recur_backward
