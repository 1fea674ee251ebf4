"""tanh and the sigmoid on vectors. A cell's rows are short, so a plain loop would leave much to its scalar tail."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from jitnet.core.compile import FLAGS
from jitnet.formulas.math import clip, tanh
from jitnet.kernels import emit
from jitnet.kernels.vector import Vector

_INLINED = {**FLAGS, "forceinline": True}


@intrinsic
def _clip_lanes(_: Any, vector: Any, low: Any, high: Any) -> Any:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, values: Any) -> ir.Value:
        result = values[0]
        for test, bound in zip("<>", values[1:], strict=True):
            bound = emit.splat(builder, bound, vector.lanes)
            result = builder.select(builder.fcmp_ordered(test, result, bound), bound, result)
        return result

    return vector(vector, vector.dtype, vector.dtype), generate


@intrinsic
def _system_tanh(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, values: emit.call_for_each_lane(builder, "tanh", values[0])


@overload(clip, jit_options=_INLINED, strict=False)
def _clip_vector(x: Any, low: Any, high: Any) -> Any:
    return (lambda x, low, high: _clip_lanes(x, low, high)) if isinstance(x, Vector) else None


@overload(tanh, jit_options=_INLINED, strict=False)
def _tanh_of_vector(x: Any) -> Any:
    if isinstance(x, Vector):
        return tanh.__wrapped__ if x.dtype == types.float32 else lambda x: _system_tanh(x)
    return None
