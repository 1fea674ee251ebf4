"""The scalar formulas, the user's too, as functions of the GPU."""

import dis
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet.core.precision import narrowed
from jitnet.cuda.runtime import IS_SIMULATED, helper
from jitnet.formulas import math as own_math

# The GPU's library has these in both precisions, so the polynomials that vectorise on a CPU are not needed. In the
# simulator, Python's would raise where the GPU's give infinity or NaN.
_LIBRARY = {
    getattr(own_math, name): getattr(own_math if IS_SIMULATED else math, name)
    for name in ("asinh", "atan", "cos", "erf", "erfc", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh")
}


def _with_all_constants_listed(code: types.CodeType) -> types.CodeType:
    """From Python 3.14 on, a small integer is part of its instruction, and so is missing from `co_consts`."""
    instructions, constants = bytearray(code.co_code), list(code.co_consts)
    positions: dict[int, int] = {}
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_SMALL_INT":
            if each.argval not in positions:
                positions[each.argval] = len(constants)
                constants.append(each.argval)
            if positions[each.argval] < 256:  # or it needs a longer instruction; the number then stays wide
                instructions[each.offset : each.offset + 2] = dis.opmap["LOAD_CONST"], positions[each.argval]
    return code.replace(co_code=bytes(instructions), co_consts=tuple(constants))


@functools.cache
def on_gpu(function: Any, dtype: np.dtype) -> Callable[..., Any]:
    """A copy whose constants have the given precision, and which calls such copies of other formulas."""
    if function in _LIBRARY:
        return _LIBRARY[function]
    code = _with_all_constants_listed(function.__code__)

    def converted(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value is not function:
            return on_gpu(value, dtype)
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("math", "jitnet"):
            twin = types.ModuleType(value.__name__)
            vars(twin).update(
                {
                    name: converted(vars(value)[name])
                    for name in code.co_names
                    if vars(value).get(name, value) is not value
                }
            )
            return twin
        narrow = narrowed(value) if dtype == np.float32 else None
        return value if narrow is None else narrow

    known = {name: converted(function.__globals__[name]) for name in code.co_names if name in function.__globals__}
    closure = tuple(types.CellType(converted(cell.cell_contents)) for cell in function.__closure__ or ())
    twin = types.FunctionType(
        code.replace(co_consts=tuple(map(converted, code.co_consts))),
        function.__globals__ | known,
        function.__name__,
        function.__defaults__ and tuple(map(converted, function.__defaults__)),
        closure,
    )
    return helper(twin)
