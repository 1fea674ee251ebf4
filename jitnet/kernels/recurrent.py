"""The loops over time. A thread takes its own samples through all the steps, so there is no barrier between steps."""

from collections.abc import Callable
from typing import NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel_family, portable_family
from jitnet.kernels.copies import copy_cells
from jitnet.kernels.portable import clear_from, own_samples, own_units
from jitnet.kernels.product import WIDTH, Y_OFFSET
from jitnet.kernels.routine import call_routine
from jitnet.kernels.steps import length_of, longest_of
from jitnet.kernels.tiles.base import ACCUMULATE, ADD_BIAS, Routines, left_operand
from jitnet.kernels.vector import fetch_line


class StepProduct(NamedTuple):
    """Packed weights, and the tile's tables for one row of each sample."""

    packed: ndarray
    panels: ndarray
    bias: ndarray
    x_rows: ndarray
    x_depth: ndarray
    y_rows: ndarray


@helper
def _multiply(
    tile: Routines, x: ndarray, start: int, product: StepProduct, y: ndarray, flags: int, is_zero: bool
) -> None:
    packed, panels, bias, x_rows, x_depth, y_rows = product
    depth = 0 if is_zero else len(x_depth)
    left = left_operand(tile, ((x, start), (x_rows, 0), (x_depth, 0)), len(x), depth, True)
    for panel in range(len(panels)):
        weights, column = (packed, panel * packed.shape[1] * packed.shape[2]), panels[panel, Y_OFFSET]
        places = *left, weights, (bias, column), (y, column), (y_rows, 0)
        call_routine(tile.multiply, places, (len(x), depth, panels[panel, WIDTH], flags))


@kernel_family
def recur(step_forward: Callable[..., None], kept_per_unit: int) -> Callable[..., None]:
    """`y` has no columns if only the last output is wanted. Padding leaves a sample's state as it is."""

    def recur(
        tile: Routines, x: ndarray, lengths: ndarray, from_input: StepProduct, from_state: StepProduct, reverse: int,
        is_carried: int, input_sums: ndarray, hidden_sums: ndarray, h: ndarray, c: ndarray, before: ndarray,
        kept: ndarray, y: ndarray,
    ) -> None:  # fmt: skip
        """`h` and `c` go in as the first state and come out as the last. `before` gets h before each step.

        Where no backward pass follows, `before` has no columns and `kept` has room for one step.
        `input_sums` is room for one step's; or it has those of all the steps already.
        """
        units, features, width = h.shape[1], len(from_input.x_depth), hidden_sums.shape[1]
        has_sums = input_sums.shape[1] > width
        steps = x.shape[1] // features
        for sample in range(len(x)):
            clear_from(before, sample, length_of(lengths, sample, steps) * units)
            clear_from(y, sample, length_of(lengths, sample, steps) * units)
        longest = longest_of(lengths, steps)
        for turn in range(longest):
            step = longest - 1 - turn if reverse else turn
            if not has_sums:
                _multiply(tile, x, step * features, from_input, input_sums, ADD_BIAS, False)
            _multiply(tile, h, 0, from_state, hidden_sums, ADD_BIAS, turn == 0 and not is_carried)
            for sample in range(len(x)):
                if step < length_of(lengths, sample, steps):
                    place = (sample * steps + step) * units
                    if before.shape[1]:
                        copy_cells(h, sample * units, before, place, units)
                    own = kept[sample, step * kept_per_unit * units if before.shape[1] else 0 :]
                    sums = input_sums[sample, step * width * has_sums :]
                    step_forward(sums, hidden_sums[sample], h[sample], c[sample], own)
                    if y.shape[1]:
                        copy_cells(h, sample * units, y, place, units)

    return recur


@helper
def _fetch_step(x: ndarray, sample: int, step: int, width: int) -> None:
    """The samples go through time side by side, in more streams than the processor follows by itself."""
    for i in range(0, width, 16):
        fetch_line(x, sample * x.shape[1] + step * width + i)


@kernel_family
def recur_backward(step_backward: Callable[..., None], gates: int, kept_per_unit: int) -> Callable[..., None]:
    def recur_backward(
        tile: Routines, dy: ndarray, lengths: ndarray, to_state: StepProduct, reverse: int, is_carried: int,
        before: ndarray, kept: ndarray, dh: ndarray, dc: ndarray, d_input_sums: ndarray, d_hidden_sums: ndarray,
    ) -> None:  # fmt: skip
        """`dh` and `dc` go in as the last state's gradients and, if the state `is_carried`, come out as the first's."""
        units = dh.shape[1]
        steps = before.shape[1] // units
        for sample in range(len(dh)):
            clear_from(d_input_sums, sample, length_of(lengths, sample, steps) * gates * units)
            clear_from(d_hidden_sums, sample, length_of(lengths, sample, steps) * gates * units)
        longest = longest_of(lengths, steps)
        for turn in range(longest):
            step = turn if reverse else longest - 1 - turn
            for sample in range(len(dh)):
                if step >= length_of(lengths, sample, steps):
                    continue
                coming = step + 1 if reverse else step - 1
                _fetch_step(kept, sample, coming, kept_per_unit * units)
                _fetch_step(d_input_sums, sample, coming, gates * units)
                if d_hidden_sums.ctypes.data != d_input_sums.ctypes.data:
                    _fetch_step(before, sample, coming, units)
                    _fetch_step(d_hidden_sums, sample, coming, gates * units)
                if dy.shape[1]:
                    for i in range(units):
                        dh.flat[sample * units + i] += dy.flat[(sample * steps + step) * units + i]
                step_backward(
                    kept[sample, step * kept_per_unit * units :],
                    before[sample, step * units :],
                    dh[sample],
                    dc[sample],
                    d_input_sums[sample, step * gates * units :],
                    d_hidden_sums[sample, step * gates * units :],
                )
            if turn < longest - 1 or is_carried:
                _multiply(tile, d_hidden_sums, step * gates * units, to_state, dh, ACCUMULATE, False)

    return recur_backward


@portable_family
def step_jacobians(step_backward: Callable[..., None], gates: int) -> Callable[..., None]:
    def step_jacobians(
        before: ndarray, kept: ndarray, within_unit: ndarray, by_input_sums: ndarray, by_hidden_sums: ndarray
    ) -> None:
        """Units do not meet in a cell, so a backward step from ones gives the derivatives of a whole part."""
        units = before.shape[1]
        parts = by_input_sums.shape[1] // (gates * units)
        for sample in own_samples(len(before)):
            for part in range(parts):
                seeds, row = within_unit[sample, part * parts * units :], part * gates * units
                for i in own_units(units, 1):
                    for other in range(parts):
                        seeds[other * units + i] = other == part
                by_sums = by_input_sums[sample, row:], by_hidden_sums[sample, row:]
                step_backward(kept[sample], before[sample], seeds[:units], seeds[units:], by_sums[0], by_sums[1])

    return step_jacobians
