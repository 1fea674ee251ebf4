"""Formulas on a `Vector`, kept apart so that editing a formula recompiles only the kernels that use one."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from jitnet.formulas.math import exp_up_to_zero
from jitnet.kernels.lanes import Lanes, Writer


@intrinsic
def exp_of_lanes(_: Any, vector: Any) -> Any:
    """For values up to zero, as softmax has."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        writer = Writer(builder, values[0].type.element, vector.lanes)
        return writer.apply(exp_up_to_zero, Lanes(writer, values[0])).value

    return vector(vector), generate
