"""An activation and a residual sum on a block of a product's result, while the block is in the first-level cache."""

import functools
from typing import Any, NamedTuple

from numpy import ndarray

from jitnet.core.compile import helper, kernel
from jitnet.formulas import activations
from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.lanes import Lanes, Writer
from jitnet.kernels.routine import Routine, call_routine

ACTIVATIONS = (None, activations.gelu, activations.gelu_tanh, activations.swish)  # the tiles apply ReLU themselves


class Finishing(NamedTuple):
    routine: int  # zero if there is nothing to do
    residual: Any  # in the result's shape, if the routine adds one


class Finish(Routine):
    """Its options are the activation's position in `ACTIVATIONS`, and whether a residual is added after it."""

    pointers, integers = "ddt", 2

    def write(self, activation: int = 0, has_residual: int = 0) -> None:
        builder, formula = self.builder, ACTIVATIONS[activation]
        y, residual, y_rows, rows, width = builder.function.args

        def vector(count: Any, column: Any, row: Any, _: Any) -> None:
            place = builder.add(self.look_up(y_rows, row), column)
            value = emit.load(builder, self.at(y, place), self.vector, count)
            if formula:
                writer = Writer(builder, self.vector.element, self.lanes)
                value = writer.apply(formula.function, Lanes(writer, value)).value
            if has_residual:
                value = builder.fadd(value, emit.load(builder, self.at(residual, place), self.vector, count))
            emit.store(builder, self.at(y, place), value, count)

        def down(count: Any, column: Any, _: Any) -> None:
            self.loop(I64(0), rows, 1, [], functools.partial(vector, count, column))

        whole = builder.and_(width, I64(-self.lanes))
        self.loop(I64(0), whole, self.lanes, [], functools.partial(down, None))
        self.loop(whole, width, self.lanes, [], functools.partial(down, builder.sub(width, whole)))


@helper
def finish_block(finishing: Finishing, y: ndarray, corner: int, y_rows: ndarray, i: int, rows: int, width: int) -> None:
    """The block's rows begin at `corner + y_rows[i]` and so on."""
    if finishing.routine:
        call_routine(finishing.routine, ((y, corner), (finishing.residual, corner), (y_rows, i)), (rows, width))


@kernel
def finish(finishing: Finishing, origin: ndarray, y: ndarray) -> None:
    """For a whole result, as one row. `origin` holds a zero."""
    finish_block(finishing, y, 0, origin, 0, 1, y.size)
